"""Projected subgradient descent on the worst-case cost, which is minus the value."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy import optimize, sparse

from stanchion._arrays import Floats
from stanchion._options import check_integer, check_number
from stanchion.common.progress import track
from stanchion.control._mdp import MDP
from stanchion.control.robust_mdp._model import before, by_state
from stanchion.control.robust_mdp._problem import Problem, require_problem


@dataclass(frozen=True, eq=False)
class Descent:
    """The best policy that was met. `diagnose` says whether to trust it."""

    policy: Floats
    value: float
    history: Floats = field(repr=False)  # (runs, steps + 1) worst-case values


def descend(
    problem: Problem,
    *,
    policy: Any = None,
    steps: int = 600,
    rate: float | None = None,
    restarts: int = 0,
    seed: int = 0,
    progress: bool = False,
) -> Descent:
    """Runs from `policy`, which by default is uniform, and from `restarts` random ones.

    Args:
        rate: The step is this times the gradient. By default, step t moves the policy by
            1/(2√t) before projection, whatever the rewards' unit.
    """
    require_problem(problem)
    layout, rng = problem._layout, np.random.default_rng(check_integer("seed", seed, 0))
    if rate is not None:
        check_number("rate", rate, "(0, inf)")
    uniform = problem._normalised(np.ones(len(layout.rewards)))
    best = current = uniform if policy is None else problem._rows(policy)
    shape = check_integer("restarts", restarts, 0) + 1, check_integer("steps", steps, 1) + 1
    history, highest = np.empty(shape), -np.inf
    for run, step in track(
        np.ndindex(shape), "Descent", total=history.size, unit="step", progress=progress
    ):
        if run and not step:
            current = problem._random_policy(rng)
        case = problem._worst(current)
        history[run, step] = case.value
        if case.value > highest:
            best, highest = current, case.value
        slope = problem._gradient(current, case)
        # Shifting a state's entries changes no projection, and leaves those that do move it.
        slope -= by_state(layout, slope, np.maximum)[layout.states]
        size = rate or 0.5 / np.sqrt(step + 1) / (np.max(-slope, where=current > 0, initial=0) or 1)
        current = project(layout, current + size * slope)
    return Descent(problem._table(best), highest, history)


def project(layout: MDP, points: Floats) -> Floats:
    """Onto each state's simplex."""
    states = layout.states
    points = (points - by_state(layout, points, np.maximum)[states]).clip(-1)  # lower ones get 0
    ranked = points[np.lexsort((-points, states))]
    counts = np.arange(1, len(states) + 1) - layout._offsets[states]
    level = by_state(layout, (before(states, ranked) + ranked - 1) / counts, np.maximum)
    chances = (points - level[states]).clip(0)
    return np.asarray(chances / by_state(layout, chances)[states])


def stationarity_gap(problem: Problem, policy: Any, *, tol: float = 1e-9) -> float:
    """The least first-order gain, over mixtures of the models within `tol` of the worst.

    It is 0 at a stationary policy. `tol` is relative to the values. Of a set that is not `Finite`,
    one worst model is used.
    """
    require_problem(problem)
    chances, layout = problem._rows(policy), problem._layout
    cases, size = problem._cases(chances), problem.shape[0]
    worst = min(cases, key=lambda case: case.value)
    limit = worst.value + check_number("tol", tol, "[0, inf)") * abs(worst.values).max()
    slopes = np.array([problem._gradient(chances, case) for case in cases if case.value <= limit])
    slopes -= by_state(layout, chances * slopes)[:, layout.states]
    unit = abs(slopes).max() or 1
    # The unknowns are the mixture, and each state's highest slope.
    found = optimize.linprog(
        np.repeat([0, 1], [len(slopes), size]),
        sparse.hstack([slopes.T / unit, -sparse.eye_array(size, format="csr")[layout.states]]),
        np.zeros(len(chances)),
        np.repeat([[1, 0]], [len(slopes), size], 1),
        [1],
    )
    return float(unit * found.fun)
