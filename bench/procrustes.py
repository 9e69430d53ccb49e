"""`ops.procrustes` against NumPy's and torch's batched SVD, and SciPy for large problems."""

from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from scipy.linalg import orthogonal_procrustes

from bench import measure
from stanchion import ops

PACKAGES = ("numpy", "scipy", "torch")
ROUNDS = 7
# Problems, rows, columns, and columns that are zero, which make the problem singular.
CASES = [(10_000, 4 * d, d, 0) for d in (3, 8, 16)] + [(1, 100_000, 512, 0), (1, 100_000, 512, 2)]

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


def prepare(*case: int) -> Callable[[], Any]:
    return partial(ops.procrustes, *make_pair(*case, seed=0))  # type: ignore[misc]


def run(_: Namespace) -> Iterator[dict[str, Any]]:
    for case in CASES:
        count, rows, width, zeros = case
        peers: dict[str, Callable[[Pair], Any]] = {
            "numpy": partial(with_svd, np),
            "torch": partial(with_svd, torch),
        }
        if count == 1:
            peers = {"scipy": lambda pair: orthogonal_procrustes(pair[0][0], pair[1][0])[0][None]}
        contenders = {
            "ours": lambda pair: ops.procrustes(*pair),
            **peers,
            "floor": lambda pair: pair[0].mT @ pair[1],
        }
        fresh, peak = partial(make_pair, *case), measure.peak_megabytes(prepare, *case)
        exact = ops.procrustes(*fresh(0), backend="reference")
        for threads in sorted({1, ops.get_num_threads()}):
            with measure.threads(threads):
                seconds, results = measure.race(contenders, fresh, ROUNDS)
            peer = min(peers, key=lambda name: np.median(seconds[name]))
            errors = {name: np.abs(results[name][0] - exact)[:, zeros:].max() for name in seconds}
            yield {
                "size": f"{count:,}×{rows:,}×{width}" + (", singular" if zeros else ""),
                "threads": threads,
                "ms": float(np.median(seconds["ours"]) * 1e3),
                "peer": peer,
                "peer_ms": float(np.median(seconds[peer]) * 1e3),
                "speed-up": float(np.median(seconds[peer] / seconds["ours"])),
                # The floor: NumPy's cross-covariance alone.
                "times_the_floor": float(np.median(seconds["ours"] / seconds["floor"])),
                "error": float(errors["ours"]),
                "peer_error": float(errors[peer]),
                "peak_MB": peak,
                "quartiles_of_seconds": measure.quartiles(seconds),
            }
