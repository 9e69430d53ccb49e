"""Damped relative value iteration, stopped by the span of Tv − v."""

from functools import cached_property
from typing import Any

import numpy as np

from stanchion import _cpu
from stanchion._arrays import Floats
from stanchion._options import check_integer, check_number
from stanchion.control._errors import NotConvergedError
from stanchion.control._mdp import MDP, Indices
from stanchion.control._precision import ROUNDING, require_reachable
from stanchion.control.value_iteration._chain import class_extremes, closed_classes, traps
from stanchion.control.value_iteration._episodic import backward_induction, policy_iteration
from stanchion.control.value_iteration._solution import AverageSolution, Origin, Solution

_SWEEPS_BETWEEN_CHECKS = 32
_MOST_DECISIONS = 2**28  # a horizon times the states


def solve(
    mdp: MDP,
    *,
    discount: float | None = None,
    horizon: int | None = None,
    tol: float = 1e-6,
    damping: float | None = None,
    max_steps: int = 1_000_000,
) -> Solution:
    """Maximises the discounted reward, until the bounds are closer than `tol` in every state.

    >>> mdp = MDP.from_toolbox([[[0.9, 0.1], [0.2, 0.8]]], [1, 0])
    >>> (37 * solve(mdp, discount=0.9).values).round(3)
    array([280., 180.])

    Args:
        discount: With 1, the total reward of episodes, which must be able to end.
        horizon: A number of steps, after which all ends. `policy` then has a row for each step,
            and the discount is 1 by default.
        damping: The share of each update that is taken. By default 1, or ½ once values oscillate.
        max_steps: The sweeps after which it raises `NotConvergedError`.
    """
    if not isinstance(mdp, MDP):
        raise TypeError(f"mdp must be an MDP, got {type(mdp).__name__}")
    if discount is None and horizon is None:
        raise TypeError("solve needs a discount or a horizon")
    discount = check_number("discount", 1 if discount is None else discount, "[0, 1]")
    if horizon is not None or discount == 1:
        return _solve_total(mdp, discount, horizon, check_number("tol", tol, "(0, inf)"), max_steps)
    run = _Run(mdp, discount, tol, damping)
    failure = run.converge(max_steps)
    lower, upper = (run.backups + run.horizon * end for end in run.ends)
    solution = Solution((lower + upper) / 2, **run.summary(), lower=lower, upper=upper)
    if failure:
        raise NotConvergedError(failure, solution)
    return solution


def _solve_total(
    mdp: MDP, discount: float, horizon: int | None, tol: float, max_steps: int
) -> Solution:
    if horizon is None:
        found = policy_iteration(mdp, check_integer("max_steps", max_steps, 1))
    else:
        longest = min(max_steps, _MOST_DECISIONS // mdp.shape[0])
        found = backward_induction(mdp, discount, check_integer("horizon", horizon, 1, longest))
    values, errors, rows = found[:3]
    solution = Solution(
        values,
        mdp.actions[rows],
        np.array(found.spans),
        damping=1.0,
        skipped=0.0,
        _origin=Origin(mdp, np.atleast_2d(rows)[0], discount, tol, 0),
        lower=values - errors,
        upper=values + (errors if found.is_optimal else np.inf),
    )
    if not found.is_optimal:
        message = f"after {max_steps:,} rounds the policy still improves; raise max_steps"
        raise NotConvergedError(message, solution)
    require_reachable(tol, float(errors.max()))
    return solution


def solve_average(
    mdp: MDP, *, tol: float = 1e-6, damping: float = 0.5, max_steps: int = 1_000_000
) -> AverageSolution:
    """Maximises the reward per step. If its best value depends on the start, this raises."""
    run = _Run(mdp, 1.0, tol, damping)
    failure = run.converge(max_steps)
    low, high = run.ends
    solution = AverageSolution(
        run.values, **run.summary(), gain=(low + high) / 2, lower=low, upper=high
    )
    if failure:
        raise NotConvergedError(failure, solution)
    return solution


class _Run:
    """`backups` and `ends` always belong to `values`, so the bounds hold whenever it stops."""

    def __init__(self, mdp: MDP, discount: float, tol: float, damping: float | None) -> None:
        if not isinstance(mdp, MDP):
            raise TypeError(f"mdp must be an MDP, got {type(mdp).__name__}")
        self._mdp, self._discount, self._tol = mdp, discount, check_number("tol", tol, "(0, inf)")
        self._may_damp, self._damped_from = damping is None, 0
        self._damping = 1.0 if damping is None else check_number("damping", damping, "(0, 1]")
        self.horizon = discount / (1 - discount) if discount < 1 else 1.0
        matrix, size = mdp.transitions, mdp.transitions.shape[1]
        (self.values, self.backups), self._rows = np.zeros((2, size)), np.zeros(size, np.int32)
        model = matrix.indptr, matrix.indices, matrix.data, mdp.rewards, mdp._offsets
        self._sweeper = _cpu.BellmanSweeper(*model, discount, self.backups, self._rows)
        self._rise, self._evaluated, self._spans = 0.0, len(mdp.rewards), list[float]()

    def converge(self, max_steps: int) -> str | None:
        """Why it failed, if it did."""
        changes = self._changes()
        for done in range(1, check_integer("max_steps", max_steps, 1) + 1):
            span = self._spans[-1]
            noise = ROUNDING * max(self.backups.max(), -self.backups.min())
            if not np.isfinite(span):
                raise FloatingPointError("the values overflowed; scale the rewards down")
            if self.horizon * (span + noise) < self._tol:
                return None
            if span < 4 * noise:
                require_reachable(self._tol, self.horizon * noise)
            if done == max_steps:
                break
            self.values += self._damping * (changes - changes[0])
            self._rise += self._discount * self._damping * (self.ends[1] - changes[0])
            self._rise += noise + ROUNDING * self._rise
            self._evaluated += self._sweeper.sweep(self.values, self._rise)
            earlier, changes = changes, self._changes()
            if done % _SWEEPS_BETWEEN_CHECKS == 0:
                if self._may_damp and self._is_oscillating(earlier, changes):
                    self._may_damp, self._damping, self._damped_from = False, 0.5, done
                if (
                    self._discount == 1
                    and done.bit_count() == 1
                    and (cause := self._split(changes))
                ):
                    return cause
        is_undamped = self._damping == 1 and not self._may_damp
        advice = "raise max_steps" + ", or lower damping" * is_undamped
        width = self.horizon * self._spans[-1]
        return f"after {max_steps:,} sweeps the bounds are still {width:.3g} apart; {advice}"

    def summary(self) -> dict[str, Any]:
        mdp, rows = self._mdp, self._rows
        return {
            "policy": mdp.actions[rows],
            "spans": np.array(self._spans),
            "damping": self._damping,
            "skipped": 1 - self._evaluated / len(self._spans) / len(mdp.rewards),
            "_origin": Origin(mdp, rows, self._discount, self._tol, self._damped_from),
        }

    def _changes(self) -> Floats:
        changes: Floats = self.backups - self.values
        self.ends = float(changes.min()), float(changes.max())
        self._spans.append(self.ends[1] - self.ends[0])
        return changes

    def _is_oscillating(self, earlier: Floats, changes: Floats) -> bool:
        """The span falls little faster than the discount, and half a step would cut it more."""
        slowest = self._spans[-1 - _SWEEPS_BETWEEN_CHECKS] * self._discount**_SWEEPS_BETWEEN_CHECKS
        return bool(self._spans[-1] > max(slowest / 2, 1.0001 * np.ptp(earlier + changes) / 2))

    def _split(self, changes: Floats) -> str | None:
        """The bounds on the gain also hold within each closed class, where they may not overlap."""
        classes = closed_classes(self._mdp.transitions[self._rows])
        best = class_extremes(np.minimum, classes, changes).max()
        if best - self.ends[0] < self._tol:
            return None
        worst = class_extremes(np.maximum, self._traps, changes).min()
        if best - worst < self._tol:
            return None
        return (
            f"the best reward per step depends on the start: at least {best:.6g} from some states, "
            f"and at most {worst:.6g} from others; use solve, with a discount"
        )

    @cached_property
    def _traps(self) -> Indices:
        return traps(self._mdp)
