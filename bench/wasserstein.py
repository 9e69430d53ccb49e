"""`ops.wasserstein_matrices` against a loop of POT's `dist` and `emd2`."""

from argparse import Namespace
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import combinations

import numpy as np

from bench import measure
from bench.contest import Contest, Outputs, Result, hold
from stanchion import ops

PACKAGES = ("numpy", "POT")
CLOUDS = 10
# Mean tokens, width, and prompts per call.
CASES = [(8, 128, 128), (32, 128, 48), (128, 128, 8), (512, 128, 2), (32, 4096, 12), (128, 4096, 4)]
TARGETS: dict[tuple[int, int], dict[str, float]] = {
    (8, 128): {"POT": 50},
    (32, 128): {"POT": 35},
    (128, 128): {"POT": 16},
    (128, 4096): {"POT in threads": 4},
}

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


def pot_in_threads(groups: Groups) -> list[np.ndarray]:
    """POT's solver releases the GIL, so prompts can share the cores."""
    with ThreadPoolExecutor(ops.get_num_threads()) as pool, measure.threads(1):
        return list(pool.map(pot_matrix, groups))


def run(_: Namespace) -> Iterator[Result]:
    return (hold(partial(contest, *case)) for case in CASES)


def contest(tokens: int, width: int, prompts: int) -> Contest:
    fresh, pairs = partial(make_groups, tokens, width, prompts), prompts * CLOUDS * (CLOUDS - 1) / 2

    def errors(outputs: Outputs) -> dict[str, float]:
        exact = pot_matrix([cloud.astype(np.float64) for cloud in fresh(0)[0]])
        scale = np.where(exact, exact, 1)
        return {name: np.max(abs(found[0][0] - exact) / scale) for name, found in outputs.items()}

    return Contest(
        job="Wasserstein",
        size=f"{tokens} points, width {width:,}",
        make_input=fresh,
        ours=ops.wasserstein_matrices,
        peers={"POT": pot_loop, "POT in threads": pot_in_threads},
        rounds=5,
        unit="a pair",
        per=pairs,
        operations=lambda _: pairs * 2 * tokens**2 * width,  # the costs, and no solver at all
        errors=errors,
        targets=TARGETS.get((tokens, width), {}),
    )
