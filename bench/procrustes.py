"""`ops.procrustes` against NumPy's and torch's batched SVD, and SciPy for large problems."""

from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from scipy.linalg import orthogonal_procrustes

from bench.contest import FASTEST, Contest, Outputs, Result, hold
from stanchion import ops

PACKAGES = ("numpy", "scipy", "torch")
# Problems, rows, columns, columns that are zero and so make it singular, and the target.
CASES = [
    (10_000, 12, 3, 0, 10),
    (10_000, 32, 8, 0, 6),
    (10_000, 64, 16, 0, 4),
    (1, 100_000, 512, 0, 1.1),
    (1, 100_000, 512, 2, 0),
]

Pair = tuple[Any, Any]


def make_pair(count: int, rows: int, width: int, zeros: int, seed: int) -> Pair:
    rng = np.random.default_rng(seed)
    source = rng.standard_normal((count, rows, width), np.float32)
    source[..., :zeros] = 0
    turns = np.linalg.qr(rng.standard_normal((count, width, width), np.float32))[0]
    return source, source @ turns + rng.standard_normal(source.shape, np.float32) / 2


def with_svd(library: Any, pair: Pair) -> Any:
    u, _, vt = library.linalg.svd(library.asarray(pair[0]).mT @ library.asarray(pair[1]))
    return np.asarray(u @ vt)


def run(_: Namespace) -> Iterator[Result]:
    return (hold(partial(contest, *case)) for case in CASES)


def contest(count: int, rows: int, width: int, zeros: int = 0, target: float = 0) -> Contest:
    fresh = partial(make_pair, count, rows, width, zeros)
    peers: dict[str, Callable[[Pair], Any]] = {
        "NumPy": partial(with_svd, np),
        "torch": partial(with_svd, torch),
    }
    if count == 1:
        peers["SciPy"] = lambda pair: orthogonal_procrustes(pair[0][0], pair[1][0])[0][None]

    def errors(outputs: Outputs) -> dict[str, float]:
        exact = ops.procrustes(*fresh(0), backend="reference")
        return {name: abs(found[0] - exact)[:, zeros:].max() for name, found in outputs.items()}

    return Contest(
        job="Procrustes",
        size=f"{count:,}×{rows:,}×{width}" + ", singular" * bool(zeros),
        make_input=fresh,
        ours=lambda pair: ops.procrustes(*pair),
        peers=peers,
        floor=lambda pair: pair[0].mT @ pair[1],
        errors=errors,
        targets={FASTEST: target} if target else {},
    )
