"""`ops.wasserstein_matrices` against a loop of POT's `dist` and `emd2`."""

from argparse import Namespace
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import combinations
from typing import Any

import numpy as np

from bench import measure
from stanchion import ops

PACKAGES = ("numpy", "POT")
CLOUDS = 10
ROUNDS = 5
# Mean tokens, width, and prompts per call.
CASES = [(8, 128, 128), (32, 128, 48), (128, 128, 8), (512, 128, 2), (32, 4096, 12), (128, 4096, 4)]

Groups = list[list[np.ndarray]]


def make_groups(tokens: int, width: int, prompts: int, seed: int) -> Groups:
    rng = np.random.default_rng(seed)
    lengths = rng.integers(tokens * 3 // 4, tokens * 5 // 4, (prompts, CLOUDS), endpoint=True)
    return [[rng.standard_normal((n, width), np.float32) for n in row] for row in lengths]


def pot_matrix(clouds: list[np.ndarray]) -> np.ndarray:
    import ot  # here, since GPU hosts use this module without POT

    weights = [ot.unif(len(cloud)) for cloud in clouds]
    matrix = np.zeros((len(clouds), len(clouds)))
    for i, j in combinations(range(len(clouds)), 2):
        costs = ot.dist(clouds[i], clouds[j])
        matrix[i, j] = matrix[j, i] = ot.emd2(
            weights[i],
            weights[j],
            costs,
            numItermax=10**7,
            center_dual=False,
            check_marginals=False,
        )
    return np.sqrt(matrix)


def pot_loop(groups: Groups) -> list[np.ndarray]:
    return [pot_matrix(clouds) for clouds in groups]


def pot_in_threads(count: int, groups: Groups) -> list[np.ndarray]:
    """POT's solver releases the GIL, so prompts can share the cores."""
    with measure.threads(1), ThreadPoolExecutor(count) as pool:
        return list(pool.map(pot_matrix, groups))


def prepare_call(tokens: int, width: int, prompts: int) -> Callable[[], Any]:
    return partial(ops.wasserstein_matrices, make_groups(tokens, width, prompts, 0))


def run(_: Namespace) -> Iterator[dict[str, Any]]:
    for count in sorted({1, ops.get_num_threads()}):
        with measure.threads(count):
            flops = measure.peak_flops(np.float32)
            for case in CASES:
                yield _run_case(*case, count, flops)


def _run_case(tokens: int, width: int, prompts: int, count: int, flops: float) -> dict[str, Any]:
    contenders: dict[str, Callable[[Groups], Any]] = {
        "ours": ops.wasserstein_matrices,
        "loop": pot_loop,
    }
    if count > 1:
        contenders["threaded"] = partial(pot_in_threads, count)
    seconds, results = measure.race(
        contenders, partial(make_groups, tokens, width, prompts), ROUNDS
    )
    pairs = prompts * CLOUDS * (CLOUDS - 1) / 2
    ours = np.median(seconds["ours"]) / pairs
    exact = pot_matrix([c.astype(np.float64) for c in make_groups(tokens, width, prompts, 0)[0]])
    return {
        "tokens": tokens,
        "width": width,
        "threads": count,
        "µs_per_pair": float(ours * 1e6),
        "POT_µs": float(np.median(seconds["loop"]) / pairs * 1e6),
        "speed-up": float(np.median(seconds["loop"] / seconds["ours"])),
        "over_threaded_POT": float(
            np.median(seconds.get("threaded", seconds["loop"]) / seconds["ours"])
        ),
        "error": float((np.abs(results["ours"][0][0] - exact) / np.where(exact, exact, 1)).max()),
        "peak_MB": measure.peak_megabytes(prepare_call, tokens, width, prompts),
        # The floor: the costs' multiply-adds at a matrix product's speed, and no solver at all.
        "times_the_floor": float(ours / (2 * tokens**2 * width / flops)),
        "quartiles_of_seconds": measure.quartiles(seconds),
    }
