"""What value iteration returns."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from stanchion._arrays import Floats
from stanchion.control._mdp import MDP, Indices
from stanchion.control.value_iteration import _chain


class Origin(NamedTuple):
    """What the figures that are computed on request need."""

    mdp: MDP
    rows: Indices
    discount: float
    tol: float
    damped_from: int  # the sweep


@dataclass(frozen=True, eq=False)
class _Result:
    values: Floats
    policy: Indices  # an action for each state; with a horizon, a row of them for each step
    spans: Floats = field(repr=False)  # of Tv − v, at each sweep
    damping: float  # at the end
    skipped: float  # the share of the actions' evaluations that elimination saved
    _origin: Origin = field(repr=False)

    @property
    def steps(self) -> int:
        return len(self.spans)

    @property
    def observed_rate(self) -> float:
        """The factor by which a late sweep shrank the span. NaN if there was only one."""
        late = self.spans[(self._origin.damped_from + self.steps - 1) // 2 :]
        return float((late[-1] / late[0]) ** (1 / (len(late) - 1))) if len(late) > 1 else np.nan

    @cached_property
    def predicted_rate(self) -> float:
        """That factor, from the policy's chain. NaN if Arnoldi's method does not converge."""
        mdp, rows, discount, *_ = self._origin
        return _chain.predicted_rate(mdp.transitions[rows], discount, self.damping)

    @cached_property
    def assumption(self) -> _chain.Assumption:
        mdp, rows, discount, tol, _ = self._origin
        # Under average reward the values have no certificate, so their error is extrapolated.
        rate = discount if discount < 1 else min(np.nan_to_num(self.observed_rate), 1 - 1e-6)
        resolution = max(tol, self.spans[-1] * rate / (1 - rate))
        return _chain.check_assumption(mdp, rows, self.values, discount, resolution)


@dataclass(frozen=True, eq=False)
class Solution(_Result):
    """lower ≤ the policy's values ≤ the optimal values ≤ upper, and `values` lies halfway."""

    lower: Floats
    upper: Floats


@dataclass(frozen=True, eq=False)
class AverageSolution(_Result):
    """lower ≤ the policy's gain ≤ the optimal gain ≤ upper. `values` are relative to state 0."""

    gain: float  # the reward per step
    lower: float
    upper: float
