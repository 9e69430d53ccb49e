"""`ops.EditSolver` against an in-place Woodbury update in torch, and MEMIT's dense solve."""

from argparse import Namespace
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any

import torch

from bench.contest import Contest, Result, hold
from stanchion import ops

PACKAGES = ("numpy", "torch")

Calls = list[tuple[torch.Tensor, torch.Tensor]]


def make_regularizer(width: int) -> torch.Tensor:
    """Dense, and with an inverse that is cheap to write down: d·I + u uᵀ."""
    u = torch.linspace(0.5, 1.5, width, dtype=torch.float64)
    matrix = torch.outer(u, u)
    matrix.diagonal().add_(width)
    return matrix


class Woodbury:
    def __init__(self, width: int, outputs: int, dtype: torch.dtype) -> None:
        u = torch.linspace(0.5, 1.5, width, dtype=torch.float64)
        self.inverse = torch.outer(u, -u / (width * (width + u @ u))).to(dtype)
        self.inverse.diagonal().add_(1 / width)
        self.delta = torch.zeros(outputs, width, dtype=dtype)

    def add(self, keys: torch.Tensor, targets: torch.Tensor) -> None:
        if len(keys) == 1:
            g = self.inverse @ keys[0]
            h = g / (1 + keys[0] @ g)
            miss = targets[0] - self.delta @ keys[0]
            # A rank-one addmm_ runs in BLAS, and was faster than addr_.
            self.delta.addmm_(miss[:, None], h[None])
            self.inverse.addmm_(g[:, None], h[None], alpha=-1)
            return
        g = keys @ self.inverse
        h = torch.linalg.solve(torch.eye(len(keys), dtype=g.dtype) + g @ keys.T, g)
        self.delta.addmm_(targets.T - self.delta @ keys.T, h)
        self.inverse.addmm_(g.T, h, alpha=-1)


def make_calls(
    width: int, outputs: int, dtype: torch.dtype, keys: int, calls: int, seed: int
) -> Calls:
    normal = partial(torch.randn, dtype=dtype, generator=torch.Generator().manual_seed(seed))
    return [(normal(keys, width), normal(keys, outputs)) for _ in range(calls)]


def run(_: Namespace) -> Iterator[Result]:
    usual = partial(contest, 3072, 768)
    yield hold(partial(usual, "float64", 1, 20, targets={"torch": 3}))
    yield hold(partial(usual, "float32", 1, 20))
    yield hold(partial(usual, "float64", 1, 20, reads=True))
    for reads in (False, True):
        yield hold(partial(against_dense_solve, 3072, 768, reads))
    yield hold(partial(usual, "float64", 100, 3, floor=False, targets={"torch": 1.5}))
    yield hold(partial(contest, 14336, 4096, "float64", 1, 4))


def contest(
    width: int,
    outputs: int,
    dtype: str,
    keys: int,
    calls: int,
    *,
    reads: bool = False,
    floor: bool = True,
    targets: dict[str, float] | None = None,
) -> Contest:
    """Unless it `reads` Δ, each of our calls ends the work of the last, also across rounds."""
    kind = getattr(torch, dtype)
    solver = ops.EditSolver(make_regularizer(width), outputs, dtype=dtype)
    peer, seeds = Woodbury(width, outputs, kind), count()
    same_bytes = torch.ones(width * (width + 1) // 2 + width * outputs, dtype=kind)

    def add_and_read(*call: torch.Tensor) -> Any:
        solver.add(*call)
        return solver.delta

    return Contest(
        job="Edit, and read Δ" if reads else "Edit" + f", {keys} a call" * (keys > 1),
        size=f"{width} → {outputs}, {dtype}",
        make_input=lambda _: make_calls(width, outputs, kind, keys, calls, next(seeds)),
        ours=partial(_each_call, add_and_read if reads else solver.add),
        peers={"torch": partial(_each_call, peer.add)},
        unit="an edit",
        per=calls * keys,
        floor=partial(_each_call, lambda *_: same_bytes.mul_(-1)) if floor else None,
        errors=lambda _: {"ours": (solver.delta - peer.delta).norm() / peer.delta.norm()},
        targets=targets or {},
    )


def against_dense_solve(width: int, outputs: int, reads: bool, calls: int = 10) -> Contest:
    """MEMIT's way, which starts from the regularizer in every call."""
    regularizer = make_regularizer(width)

    def solve(key: torch.Tensor, target: torch.Tensor) -> None:
        torch.mm(target.T, torch.linalg.solve(torch.addmm(regularizer, key.T, key), key.T).T)

    return replace(
        contest(width, outputs, "float64", 1, calls, reads=reads),
        peers={"a dense solve": partial(_each_call, solve)},
        errors=lambda _: {},
        targets={"a dense solve": 100},
    )


def _each_call(add: Callable[..., Any], calls: Calls) -> None:
    for call in calls:
        add(*call)
