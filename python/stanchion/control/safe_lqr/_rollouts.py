"""Runs of a policy on the user's step function, or on Gymnasium environments."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from stanchion._arrays import Floats, as_array, as_finite
from stanchion.control.safe_lqr._policy import Policy
from stanchion.control.safe_lqr._sets import Box


@dataclass(frozen=True)
class System:
    """Runs many rollouts at once, with a row for each.

    Args:
        reset: (count, rng) → first states, of shape (count, state's size).
        step: (states, actions, rng) → the next states, and a cost for each row.
    """

    reset: Callable[[int, np.random.Generator], Any]
    step: Callable[[Floats, Floats, np.random.Generator], tuple[Any, Any]]


class Rollouts(NamedTuple):
    """Indexed by step and rollout. All are 0 after an episode's end."""

    states: Floats
    scores: Floats
    costs: Floats
    is_running: Any


class Runner:
    """Gymnasium is not imported: an environment is known by its methods."""

    def __init__(self, system: Any, seed: int) -> None:
        # The policy's streams are its own, one a step, so that all policies meet the same luck.
        self._rng, self._policy_rng = np.random.default_rng(seed).spawn(2)
        self._system, self._envs = system, system if isinstance(system, list | tuple) else [system]
        if isinstance(system, System):
            self._envs = []
        elif hasattr(system, "num_envs"):
            raise TypeError("system must not be a vector environment; pass a list of its envs")
        elif not self._envs or not all(hasattr(env, "action_space") for env in self._envs):
            kind = type(system).__name__
            raise TypeError(f"system must be a System or Gymnasium environments, got {kind}")
        elif len({*map(id, self._envs)}) < len(self._envs):
            raise ValueError("system must list each environment once")
        elif not all(hasattr(env.action_space, "low") for env in self._envs):
            raise TypeError(f"actions must be continuous, got {self._envs[0].action_space}")

    def own_actions(self) -> Box | None:
        space = self._envs[0].action_space if self._envs else None
        return None if space is None else Box(space.low.ravel(), space.high.ravel())

    def first_states(self, count: int) -> Floats:
        if self._envs:
            seeds = self._rng.integers(2**63, size=count).tolist()
            found = [np.ravel(e.reset(seed=s)[0]) for e, s in zip(self._envs, seeds, strict=False)]
        else:
            found = self._system.reset(count, self._rng)
        states = as_finite("the first states", found)
        if states.ndim != 2 or len(states) != count:
            raise ValueError(f"reset must give shape ({count}, state's size), got {states.shape}")
        return states.copy()

    def run(self, policy: Policy, count: int, horizon: int) -> Rollouts:
        inputs, size = policy.gain.shape
        found = Rollouts(
            np.zeros((horizon, count, size)),
            np.zeros((horizon, count, inputs)),
            np.zeros((horizon, count)),
            np.zeros((horizon, count), bool),
        )
        width = len(self._envs) or count
        for first in range(0, count, width):
            rows = np.arange(min(width, count - first))
            states = policy._rows(self.first_states(len(rows)))
            for t in range(horizon):
                place = t, first + rows
                actions, found.scores[place] = policy._draw(states, *self._policy_rng.spawn(1))
                found.states[place], found.is_running[place] = states, True
                states, found.costs[place], goes_on = self._step(
                    policy, rows, states, actions, horizon - t
                )
                if not len(rows := rows[goes_on]):
                    break
                states = states[goes_on]
        return found

    def _step(
        self, policy: Policy, rows: Any, states: Floats, actions: Floats, steps_left: int
    ) -> tuple[Floats, Floats, Any]:
        if self._envs:
            given = zip(rows, self._for_envs(policy, states, actions), strict=True)
            observed, rewards, ended, cut, _ = zip(
                *(self._envs[k].step(u) for k, u in given), strict=True
            )
            found = [*map(np.ravel, observed)], [-np.squeeze(reward) for reward in rewards]
            goes_on = ~np.logical_or(ended, cut)
            if steps_left > 1 and np.greater(cut, ended).any():
                message = (
                    "the time limit ends episodes before the horizon, so later costs count as 0"
                )
                warnings.warn(f"{message}; raise it, or set horizon to it", stacklevel=4)
        else:
            found = self._system.step(states.copy(), actions, self._rng)
            goes_on = np.ones(len(rows), bool)
        following = as_array("the next states", found[0], states.shape)
        costs = as_array("the costs", found[1], rows.shape)
        if not (is_finite := np.isfinite(following).all(1) & np.isfinite(costs)).all():
            state = states[is_finite.argmin()].tolist()
            raise FloatingPointError(f"the step from state {state} is not finite")
        return following, costs, goes_on

    def _for_envs(self, policy: Policy, states: Floats, actions: Floats) -> list[Any]:
        """In the action space's type, unless that rounding would make one unsafe."""
        space = self._envs[0].action_space
        if not (is_inside := Box(space.low.ravel(), space.high.ravel()).contains(actions)).all():
            raise ValueError(
                f"the policy's actions must lie in {space}, got {actions[~is_inside][0]}"
            )
        rounded = actions.astype(space.dtype)
        choices = zip(rounded, actions, policy._at(states)[1].contains(rounded), strict=True)
        return [
            (near if is_safe else exact).reshape(space.shape) for near, exact, is_safe in choices
        ]
