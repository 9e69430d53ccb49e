"""The GPU kernels against torch on the same GPU, and transport against POT's loop on one core.

GPU hosts often lack POT. The CPU kernel is timed in any case.
"""

from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch

from bench import edit, measure, wasserstein
from bench.contest import Result, speed_ups
from stanchion import ops

_HAS_POT = find_spec("ot") is not None
PACKAGES = ("torch", "triton", *(["POT"] if _HAS_POT else []))
ROUNDS = 5
TARGETS: dict[str, dict[str, float]] = {  # on an H100
    "Wasserstein": {"POT": 1000},
    "Procrustes": {"torch": 5},
    "Aggregation": {"torch": 5},
    "Edit": {"torch": 2},
}
HOST_PROMPTS = 32  # the CPU's contenders solve only these, and their time is scaled up


def run(_: Namespace) -> Iterator[Result]:
    gpu = torch.device("cuda", torch.cuda.current_device())
    cases = [
        partial(transport, 1024, 32, 128),
        partial(transport, 64, 128, 128),
        *(partial(procrustes, 100_000, width) for width in (3, 8, 16)),
        partial(gittins, 100_000, 64),
        partial(aggregate, 16, 100_000_000),
        *(partial(edits, 14336, 4096, dtype) for dtype in ("float64", "float32")),
    ]
    for case in cases:
        result = case(gpu)
        yield replace(result, job=f"{result.job} on {torch.cuda.get_device_name(gpu)}")
        torch.cuda.empty_cache()


def transport(prompts: int, tokens: int, width: int, gpu: torch.device) -> Result:
    share = min(prompts, HOST_PROMPTS)

    def fresh(seed: int) -> Any:
        groups = wasserstein.make_groups(tokens, width, prompts, seed)
        return groups[:share], [[torch.from_numpy(c).to(gpu) for c in group] for group in groups]

    def on_one_core(solve: Callable[[Any], Any], data: Any) -> Any:
        return solve(data[0])[0]

    contenders: dict[str, Callable[[Any], Any]] = {
        "ours": lambda data: ops.wasserstein_matrices(data[1], backend="cuda")[0],
        "our CPU kernel": partial(on_one_core, ops.wasserstein_matrices),
    }
    if _HAS_POT:
        contenders["POT"] = partial(on_one_core, wasserstein.pot_loop)
    with measure.threads(1):
        seconds, results = _race(contenders, fresh, gpu)
    seconds = {name: s * (1 if name == "ours" else prompts / share) for name, s in seconds.items()}
    return _row("Wasserstein", f"{prompts:,} prompts of {tokens} tokens", seconds, results)


def procrustes(count: int, width: int, gpu: torch.device) -> Result:
    def fresh(seed: int) -> Any:
        source, noise = _normal((2, count, 4 * width, width), seed, gpu)
        return source, source.flip(2) + noise / 2

    def with_svd(pair: Any) -> torch.Tensor:
        u, _, vt = torch.linalg.svd(pair[0].mT @ pair[1])
        return torch.matmul(u, vt)

    contenders = {"ours": lambda pair: ops.procrustes(*pair, backend="cuda"), "torch": with_svd}
    return _row("Procrustes", f"{count:,} of width {width}", *_race(contenders, fresh, gpu))


def gittins(requests: int, samples: int, gpu: torch.device) -> Result:
    def fresh(seed: int) -> Any:
        values = _normal((requests, samples + 1), seed, gpu).double().exp()
        return values[:, 1:].contiguous(), values[:, :1] / 4

    def with_torch(data: Any) -> torch.Tensor:
        left = (data[0].sort().values - data[1]).clamp(min=0)
        work = left.cumsum(1) + left * torch.arange(samples - 1, -1, -1, device=gpu)
        least = (work / (left > 0).cumsum(1)).nan_to_num(torch.inf).amin(1, keepdim=True)
        return torch.where(left[:, -1:] > 0, least, data[1])

    contenders = {"ours": lambda d: ops.gittins_index(*d, backend="cuda"), "torch": with_torch}
    return _row("Gittins index", f"{requests:,}×{samples}", *_race(contenders, fresh, gpu))


def aggregate(count: int, columns: int, gpu: torch.device) -> Result:
    faulty = (count - 1) // 3
    kept = count - faulty

    def fresh(seed: int) -> torch.Tensor:
        scales = torch.linspace(1, 2, count, device=gpu)  # or all would be equally far apart
        return _normal((count, columns), seed, gpu).mul_(scales[:, None])

    def with_torch(rows: torch.Tensor) -> torch.Tensor:
        gram = rows @ rows.T
        nearest = (gram.diagonal() - 2 * gram).topk(kept, largest=False).indices
        mixed = torch.zeros_like(gram).scatter_(1, nearest, 1 / kept) @ rows
        parts = mixed.split(2**24, dim=1)  # sorting needs 64-bit indices of its input's size
        return torch.cat([part.sort(0).values[faulty:kept].mean(0) for part in parts])

    ours = partial(ops.robust_aggregate, faulty=faulty, backend="triton")
    seconds, results = _race({"ours": ours, "torch": with_torch}, fresh, gpu)
    row = _row("Aggregation", f"{count}×{columns:,}", seconds, results)
    return _with_floor(row, 4 * (2 * count + 1) * columns, gpu)


def edits(width: int, outputs: int, dtype: str, gpu: torch.device, calls: int = 10) -> Result:
    kind, regularizer = getattr(torch, dtype), edit.make_regularizer(width).to(gpu)
    ours = ops.EditSolver(regularizer, outputs, dtype=dtype, backend="triton")
    peer = edit.Woodbury(width, outputs, kind)
    peer.inverse, peer.delta = peer.inverse.to(gpu), peer.delta.to(gpu)

    def fresh(seed: int) -> torch.Tensor:
        return _normal((calls, 1, width + outputs), seed, gpu).to(kind)

    def one_by_one(add: Callable[..., None], rows: torch.Tensor) -> None:
        for row in rows:
            add(row[:, :width], row[:, width:])

    contenders = {"ours": partial(one_by_one, ours.add), "torch": partial(one_by_one, peer.add)}
    seconds = {name: s / calls for name, s in _race(contenders, fresh, gpu)[0].items()}
    row = _row(
        "Edit",
        f"{width} → {outputs}, {dtype}",
        seconds,
        {"ours": ours.delta, "torch": peer.delta},
    )
    moved = 2 * kind.itemsize * (width * (width + 1) // 2 + width * outputs)
    return _with_floor(row, moved, gpu)


def _normal(shape: tuple[int, ...], seed: int, gpu: torch.device) -> torch.Tensor:
    torch.manual_seed(seed)
    return torch.randn(shape, device=gpu)


def _race(
    contenders: Mapping[str, Callable[[Any], Any]], fresh: Callable[[int], Any], gpu: torch.device
) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    return measure.race_on_gpu(contenders, fresh, ROUNDS, gpu)


def _row(job: str, size: str, seconds: dict[str, np.ndarray], results: dict[str, Any]) -> Result:
    """The error is the difference from the last contender."""
    ours, theirs = (torch.as_tensor(results[name]).cpu() for name in ("ours", list(seconds)[-1]))
    return Result(
        job=job,
        size=size,
        seconds=measure.quartiles(seconds),
        speed_ups=speed_ups(seconds),
        targets={peer: factor for peer, factor in TARGETS.get(job, {}).items() if peer in seconds},
        errors={"ours": float((ours - theirs).abs().max() / theirs.abs().max())},
    )


def _with_floor(row: Result, moved: int, gpu: torch.device) -> Result:
    """Which is a copy that reads and writes as many bytes."""
    source, target = torch.empty(2, moved // 2, dtype=torch.uint8, device=gpu)
    copies, _ = _race({"copy": target.copy_}, lambda _: source, gpu)
    return replace(row, times_the_floor=row.seconds["ours"][1] / float(np.median(copies["copy"])))
