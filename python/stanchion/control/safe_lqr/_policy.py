"""A Gaussian around −Kx, cut down to the actions that are safe in x."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from stanchion._arrays import Floats, as_finite
from stanchion.control.safe_lqr import _polytopes
from stanchion.control.safe_lqr._normal import Truncated
from stanchion.control.safe_lqr._sets import Actions, Box, Region, sets_at


@dataclass(frozen=True, eq=False)
class Policy:
    """Its methods take one state, or a row for each of many, and answer in kind.

    Args:
        gain: K, of shape (inputs, state's size).
        std: The exploration's deviation: one for all inputs, or one each.
        actions: A set, or a function from rows of states to a set with a row for each.
    """

    gain: Any
    std: Any
    actions: Actions

    def __post_init__(self) -> None:
        gain, std = as_finite("gain", self.gain).copy(), as_finite("std", self.std)
        if gain.ndim != 2 or not gain.size:
            raise ValueError(f"gain must have shape (inputs, state's size), got {gain.shape}")
        if std.shape not in ((), (1,), (len(gain),)) or std.min() <= 0:
            raise ValueError(f"std must be 1 or {len(gain)} positive numbers, got {std}")
        object.__setattr__(self, "gain", gain)
        object.__setattr__(self, "std", std * np.ones(len(gain)))

    def sample(self, states: Any, rng: np.random.Generator) -> Floats:
        return self._draw(self._rows(states), rng)[0].reshape(*np.shape(states)[:-1], -1)

    def mode(self, states: Any) -> Floats:
        """The likeliest action: the safe one that is nearest to −Kx, in units of `std`."""
        centres, sets = self._at(rows := self._rows(states))
        if isinstance(sets, Box):
            points = centres.clip(sets.low, sets.high)
        else:
            points = _polytopes.nearest(sets, centres, self.std, rows)
        return points.reshape(*np.shape(states)[:-1], -1)

    def log_density(self, states: Any, actions: Any) -> Floats:
        """For boxes, since a polytope's mass has no closed form."""
        centres, sets = self._at(self._rows(states))
        if not isinstance(sets, Box):
            raise ValueError("log_density needs action sets that are boxes")
        points = as_finite("actions", actions).reshape(centres.shape)
        logs = self._truncated(centres, sets).log_density((points - centres) / self.std)
        logs -= np.log(self.std) * (sets.low < sets.high)
        return np.where(sets.contains(points), logs.sum(1), -np.inf).reshape(np.shape(states)[:-1])

    def _draw(self, states: Floats, rng: np.random.Generator) -> tuple[Floats, Floats]:
        """Actions u, and the slopes of their log density in the centre: (u − ū)/σ²."""
        centres, sets = self._at(states)
        if isinstance(sets, Box):
            normal = self._truncated(centres, sets)
            noise = normal.sample(rng)
            actions = (centres + self.std * noise).clip(sets.low, sets.high)
            return actions, (noise - normal.mean()) / self.std
        actions, means = _polytopes.sample(sets, centres, self.std, states, rng)
        return actions, (actions - means) / self.std**2

    def _rows(self, states: Any) -> Floats:
        rows = np.atleast_2d(as_finite("states", states))
        if rows.shape[1:] != self.gain.shape[1:]:
            raise ValueError(
                f"a state must have {self.gain.shape[1]} entries, got {rows.shape[1:]}"
            )
        return rows

    def _at(self, states: Floats) -> tuple[Floats, Region]:
        return -states @ self.gain.T, sets_at(self.actions, states, len(self.gain))

    def _truncated(self, centres: Floats, box: Box) -> Truncated:
        return Truncated((box.low - centres) / self.std, (box.high - centres) / self.std)
