"""A robust problem, and a policy's worst case in it."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from stanchion._arrays import Floats, as_finite
from stanchion._options import check_integer, check_number
from stanchion.control._mdp import MDP, SUM_TOLERANCE
from stanchion.control.robust_mdp._model import Model, by_state
from stanchion.control.robust_mdp._sets import Uncertainty


@dataclass(frozen=True, eq=False)
class Evaluation:
    """A policy in its worst model. Tables are (states, actions), and NaN where there is no row."""

    value: float  # from the start
    values: Floats
    q: Floats
    gradient: Floats  # of `value` in that model
    model: MDP


@dataclass(frozen=True, eq=False)
class Solution:
    """`value` is the policy's worst case, and no stationary policy's is above `upper`."""

    policy: Floats  # (states, actions)
    value: float
    upper: float
    steps: int  # sweeps, or boxes


class Case(NamedTuple):
    value: float
    values: Floats
    model: Model


class Problem:
    """Maximise the least discounted reward over the `models`, among stationary random policies.

    Args:
        start: A state's number, or a probability for each state. By default all are equally likely,
            but for the `end` of a Gymnasium table.
    """

    def __init__(self, models: Uncertainty, *, discount: float, start: Any = None) -> None:
        if not isinstance(models, Uncertainty):
            kind = type(models).__name__
            raise TypeError(f"models must be Finite, Rectangular or L1Ball, got {kind}")
        self.models, self.discount = models, check_number("discount", discount, "[0, 1)")
        self._layout, self.shape = models._layout, models._layout.shape
        size = self.shape[0]
        if isinstance(start, int | np.integer):
            start = np.arange(size) == check_integer("start", start, 0, size - 1)
        own = size - (self._layout.end is not None)
        chances = np.full(own, 1 / own) if start is None else as_finite("start", start)
        if chances.shape not in ((own,), (size,)):
            raise ValueError(f"start must have {own} probabilities, got shape {chances.shape}")
        chances = np.pad(chances, (0, size - len(chances)))
        if chances.min() < 0 or abs(chances.sum() - 1) > SUM_TOLERANCE:
            got = f"a sum of {chances.sum():g} and a least of {chances.min():g}"
            raise ValueError(f"start must be probabilities that add up to 1, got {got}")
        self.start: Floats = chances / chances.sum()

    def _cases(self, policy: Floats) -> list[Case]:
        pairs = self.models._candidates(policy, self.discount)
        return [Case(float(self.start @ values), values, model) for model, values in pairs]

    def _worst(self, policy: Floats) -> Case:
        return min(self._cases(policy), key=lambda case: case.value)

    def _gradient(self, policy: Floats, case: Case) -> Floats:
        visits = case.model.visits(policy, self.discount, self.start)
        return visits[self._layout.states] * case.model.q(case.values, self.discount)

    def _random_policy(self, rng: np.random.Generator, concentration: float = 1) -> Floats:
        return self._normalised(rng.gamma(concentration, size=len(self._layout.rewards)))

    def _normalised(self, weights: Floats) -> Floats:
        return weights / by_state(self._layout, weights)[self._layout.states]

    def _table(self, by_row: Floats, missing: float = 0) -> Floats:
        table = np.full(self.shape, missing, np.float64)
        table[self._layout.states, self._layout.actions] = by_row
        return table

    def _rows(self, policy: Any) -> Floats:
        """The user's policy, checked."""
        layout, table = self._layout, as_finite("policy", policy)
        if table.shape == self.shape[:1]:
            table = np.equal.outer(table, range(self.shape[1])).astype(np.float64)
        if table.shape != self.shape:
            shapes = f"{self.shape}, or an action for each state"
            raise ValueError(f"policy must have shape {shapes}, got {table.shape}")
        chances = table[layout.states, layout.actions]
        totals = np.array([by_state(layout, chances), abs(table).sum(1)])
        if (is_wrong := (abs(totals - 1) > SUM_TOLERANCE).any(0)).any():
            raise ValueError(
                "policy must be probabilities of each state's own actions, got "
                f"{np.asarray(policy)[is_wrong.argmax()]} in state {is_wrong.argmax()}"
            )
        return self._normalised(chances.clip(0))

    def _evaluation(self, policy: Floats, case: Case) -> Evaluation:
        q = self._table(case.model.q(case.values, self.discount), np.nan)
        gradient = self._table(self._gradient(policy, case), np.nan)
        return Evaluation(case.value, case.values, q, gradient, case.model.to_mdp())


def require_problem(problem: object) -> None:
    if not isinstance(problem, Problem):
        raise TypeError(f"problem must be a Problem, got {type(problem).__name__}")


def evaluate(problem: Problem, policy: Any) -> Evaluation:
    """`policy` is a (states, actions) table of probabilities, or an action for each state."""
    require_problem(problem)
    chances = problem._rows(policy)
    return problem._evaluation(chances, problem._worst(chances))
