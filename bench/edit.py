"""`ops.EditSolver` against an in-place Woodbury update in torch, and MEMIT's dense solve."""

from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

from bench import measure
from stanchion import ops

PACKAGES = ("numpy", "torch")
ROUNDS = 7
# In features, out features, type, keys per call, and calls per round.
CASES = [
    (3072, 768, "float64", 1, 40),
    (3072, 768, "float32", 1, 40),
    (3072, 768, "float64", 100, 2),
    (14336, 4096, "float64", 1, 4),
]
LARGEST_DENSE_SOLVE = 4096  # beyond this, each takes half a minute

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


def prepare_edits(width: int, outputs: int, dtype: str, keys: int) -> Callable[[], None]:
    regularizer = make_regularizer(width)
    (call,) = make_calls(width, outputs, torch.float64, keys, 1, 0)
    return lambda: ops.EditSolver(regularizer, outputs, dtype=dtype).add(*call)


def run(_: Namespace) -> Iterator[dict[str, Any]]:
    for case in CASES:
        yield from _run_case(*case)


def _run_case(
    width: int, outputs: int, dtype: str, keys: int, calls: int
) -> Iterator[dict[str, Any]]:
    peak = measure.peak_megabytes(prepare_edits, width, outputs, dtype, keys)
    kind, regularizer = getattr(torch, dtype), make_regularizer(width)
    ours, peer = ops.EditSolver(regularizer, outputs, dtype=dtype), Woodbury(width, outputs, kind)
    same_bytes = torch.ones(width * (width + 1) // 2 + width * outputs, dtype=kind)

    def each_call(add: Callable[..., Any]) -> Callable[[Calls], None]:
        def run_round(batch: Calls) -> None:
            for call in batch:
                add(*call)

        return run_round

    def dense_solve(batch: Calls) -> None:
        key, target = (tensor.double() for tensor in batch[0])
        solved = torch.linalg.solve(torch.addmm(regularizer, key.T, key), key.T)
        torch.mm(target.T, solved.T)

    contenders = {
        "ours": each_call(ours.add),
        "torch": each_call(peer.add),
        "floor": each_call(lambda *_: same_bytes.mul_(-1)),
        "read": lambda _: ours.delta.shape,
    }
    if width <= LARGEST_DENSE_SOLVE:
        contenders["dense"] = dense_solve
    for count in sorted({1, ops.get_num_threads()}):
        with measure.threads(count):

            def fresh(number: int, count: int = count) -> Calls:
                return make_calls(width, outputs, kind, keys, calls, count * ROUNDS + number)

            seconds, _ = measure.race(contenders, fresh, ROUNDS)
        yield {
            "size": f"{width}→{outputs}",
            "type": dtype,
            "keys_per_call": keys,
            "threads": count,
            "ms_per_edit": float(np.median(seconds["ours"]) / (calls * keys) * 1e3),
            "torch_ms": float(np.median(seconds["torch"]) / (calls * keys) * 1e3),
            "speed-up": float(np.median(seconds["torch"] / seconds["ours"])),
            "over_dense_solve": (
                float(np.median(seconds["dense"] * calls / seconds["ours"]))
                if "dense" in seconds
                else ""
            ),
            # The floor: one pass that scales as many bytes as the state has, per call.
            "times_the_floor": float(np.median(seconds["ours"] / seconds["floor"])),
            "ms_to_read_delta": float(np.median(seconds["read"]) * 1e3),
            "error": float((ours.delta - peer.delta).norm() / peer.delta.norm()),
            "peak_MB": peak,
            "quartiles_of_seconds": measure.quartiles(seconds),
        }
