"""Whether the conditions under which descent finds the optimum hold."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from stanchion._arrays import Floats
from stanchion._options import check_integer
from stanchion.control.robust_mdp._problem import Case, Evaluation, Problem, require_problem
from stanchion.control.robust_mdp._sets import Finite, L1Ball, Uncertainty

_TIE, _DIFFERENCE = 1e-9, 1e-6  # relative to the values


@dataclass(frozen=True, eq=False)
class Diagnosis:
    """Refuted means that the guarantee does not apply, not that descent must fail."""

    verdict: Literal["guaranteed", "refuted", "unknown"]
    reason: str
    dominance: float | None = None  # if guaranteed: the optimum is within this × stationarity_gap
    witness: Floats | None = None  # if refuted: a policy
    worst_cases: tuple[Evaluation, ...] = ()  # two, whose transitions and Q both differ


def diagnose(problem: Problem, *, trials: int = 50, seed: int = 0) -> Diagnosis:
    """A guarantee comes from the set's structure alone. Each trial looks for a witness."""
    require_problem(problem)
    rng = np.random.default_rng(check_integer("seed", seed, 0))
    check_integer("trials", trials, 0)
    if structure := _structure(problem.models):
        # A state with one action needs no visits, since nothing can be learnt there.
        starts = np.where(np.diff(problem._layout._offsets) > 1, problem.start, 1)
        if starts.min() == 0:
            return Diagnosis(
                "unknown", f"{structure}, but state {starts.argmin()} is never the start"
            )
        return Diagnosis("guaranteed", structure, float(1 / (1 - problem.discount) / starts.min()))
    probe = rng.normal(size=problem.shape[0])  # different rows give it different means
    for _ in range(trials):
        ends = [problem._random_policy(rng, 0.3) for _ in range(2)]
        policy, cases = _bisect(problem, ends, probe)
        first, second = (case.model.q(case.values, problem.discount) for case in cases)
        unit = max(abs(first).max(), abs(second).max())
        if (
            abs(cases[0].value - cases[1].value) <= _TIE * unit
            and abs(first - second).max() > _DIFFERENCE * unit
            and not _has_same_kernel(cases[0], cases[1], probe)
        ):
            return Diagnosis(
                "refuted",
                "the witness has two worst models, whose transitions and Q functions both differ",
                witness=problem._table(policy),
                worst_cases=tuple(problem._evaluation(policy, case) for case in cases),
            )
    return Diagnosis("unknown", f"no structure gives a guarantee, and {trials} trials no witness")


def _structure(models: Uncertainty) -> str | None:
    rectangular = "the set is sa-rectangular, so each policy has one worst Q function"
    if isinstance(models, L1Ball):
        return rectangular
    listed = models if isinstance(models, Finite) else Finite(m.layout for m in models._models)
    if listed._has_one_kernel:
        return "all models have the same transitions"
    is_rectangular = models._is_rectangular if isinstance(models, Finite) else models._by == "pair"
    return rectangular if is_rectangular else None


def _has_same_kernel(first: Case, second: Case, probe: Floats) -> bool:
    return bool(abs(first.model.expected(probe) - second.model.expected(probe)).max() < _DIFFERENCE)


def _bisect(problem: Problem, ends: list[Floats], probe: Floats) -> tuple[Floats, list[Case]]:
    """A policy at which the worst transitions change, and its worth in the models on both sides."""
    cases = [problem._worst(policy) for policy in ends]
    for _ in range(0 if _has_same_kernel(cases[0], cases[1], probe) else 50):
        case = problem._worst(middle := (ends[0] + ends[1]) / 2)
        side = 0 if _has_same_kernel(cases[0], case, probe) else 1
        ends[side], cases[side] = middle, case
    values = cases[1].model.values(ends[0], problem.discount)
    return ends[0], [cases[0], Case(float(problem.start @ values), values, cases[1].model)]
