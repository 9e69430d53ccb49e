"""A finite Markov decision process, as one sparse row for each state and action."""

from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from stanchion._arrays import Floats, as_array
from stanchion.control import _layouts

Indices = NDArray[np.int32]

SUM_TOLERANCE = 1e-6  # float32's rounding passes, and the rows are then scaled to 1
_MOST_ENTRIES = 2**31 - 1
_BLOCK_ROWS = 65_536


class MDP:
    """Row i says what happens on taking `actions[i]` in `states[i]`. Rewards are maximised.

    It holds a read-only copy, whose rows are in the order of state and action.

    Args:
        transitions: (rows, states), sparse or dense. Repeated entries are added.
        rewards: The expected reward of each row. −inf marks an action as unavailable.
    """

    transitions: Any  # a CSR array
    rewards: Floats
    states: Indices
    actions: Indices
    end: int | None = None  # the state that `from_gymnasium` adds for finished episodes

    def __init__(self, transitions: Any, rewards: Any, *, states: Any, actions: Any) -> None:
        matrix = _layouts.as_rows("transitions", transitions)
        count, size = matrix.shape
        if matrix.nnz > _MOST_ENTRIES:
            raise ValueError(f"transitions must have under 2³¹ entries, got {matrix.nnz:,}")
        gains = as_array("rewards", rewards, (count,))
        places, moves = _numbers("states", states, count, size), _numbers("actions", actions, count)
        rows = np.lexsort((moves, places))
        rows = rows[gains[rows] != -np.inf]
        self.rewards, self.states, self.actions = gains[rows], places[rows], moves[rows]
        self.transitions = matrix = matrix[rows]
        matrix.indices = matrix.indices.astype(np.int32, copy=False)
        matrix.indptr = matrix.indptr.astype(np.int32, copy=False)
        self._offsets = self.states.searchsorted(np.arange(size + 1)).astype(np.int32)
        self._check_rows()
        self._normalise()
        held = matrix.data, matrix.indices, matrix.indptr, self._offsets
        for array in (*held, self.rewards, self.states, self.actions):
            array.flags.writeable = False

    @classmethod
    def from_toolbox(cls, transitions: Any, rewards: Any) -> Self:
        """The toolboxes' layout: (A, S, S) or A sparse matrices; and (S, A), (S,) or (A, S, S)."""
        return cls(**_layouts.from_toolbox(transitions, rewards))

    @classmethod
    def from_quantecon(
        cls, transitions: Any, rewards: Any, *, s_indices: Any = None, a_indices: Any = None
    ) -> Self:
        """QuantEcon's Q and R: (S, A, S) and (S, A); or with both indices, a row for each pair."""
        if s_indices is None and a_indices is None:
            return cls(**_layouts.from_product(transitions, rewards))
        if s_indices is None or a_indices is None:
            raise ValueError("s_indices and a_indices must be given together")
        return cls(transitions, rewards, states=s_indices, actions=a_indices)

    @classmethod
    def from_gymnasium(cls, table: Any) -> Self:
        """From `env.unwrapped.P`. States keep their numbers.

        If a step can terminate, it leads to one more state, `end`, which pays nothing for ever.
        """
        mdp = cls(**_layouts.from_gymnasium(table))
        mdp.end = len(table) if mdp.shape[0] > len(table) else None
        return mdp

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of states and of actions."""
        return self.transitions.shape[1], int(self.actions.max()) + 1

    def __repr__(self) -> str:
        return "<MDP of {:,} states and {:,} actions>".format(*self.shape)

    def _check_rows(self) -> None:
        if len(stuck := np.flatnonzero(np.diff(self._offsets) == 0)):
            raise ValueError(f"every state must have an action, but state {stuck[0]} has none")
        is_repeated = (np.diff(self.states) == 0) & (np.diff(self.actions) == 0)
        if is_repeated.any():
            raise ValueError(f"{self._name(is_repeated.argmax())} is given twice")
        if not np.isfinite(self.rewards).all():
            row = np.isfinite(self.rewards).argmin()
            raise ValueError(
                f"rewards must be finite, got {self.rewards[row]} at {self._name(row)}"
            )

    def _normalise(self) -> None:
        matrix = self.transitions
        if matrix.nnz and not matrix.data.min() >= 0:
            entry = (matrix.data >= 0).argmin()
            row = matrix.indptr.searchsorted(entry, "right") - 1
            raise ValueError(
                f"probabilities must be 0 or more, got {matrix.data[entry]} from "
                f"{self._name(row)} to state {matrix.indices[entry]}"
            )
        matrix.sum_duplicates()
        matrix.eliminate_zeros()
        sums = matrix @ np.ones(matrix.shape[1])
        if (is_wrong := abs(sums - 1) > SUM_TOLERANCE).any():
            row = is_wrong.argmax()
            raise ValueError(
                f"probabilities must add up to 1, got {sums[row]:.9g} at {self._name(row)}"
            )
        for first in range(0, len(sums), _BLOCK_ROWS):
            starts = matrix.indptr[first : first + _BLOCK_ROWS + 1]
            divisors = sums[first : first + _BLOCK_ROWS].repeat(np.diff(starts))
            matrix.data[starts[0] : starts[-1]] /= divisors

    def _name(self, row: Any) -> str:
        return f"state {self.states[row]}, action {self.actions[row]}"


def _numbers(name: str, values: Any, count: int, limit: int = _MOST_ENTRIES) -> Indices:
    array = np.asarray(values)
    if array.shape != (count,) or array.dtype.kind not in "iu":
        raise ValueError(f"{name} must be {count} integers, got {array.dtype} of {array.shape}")
    if (is_outside := (array < 0) | (array >= limit)).any():
        raise ValueError(f"{name} must be from 0 to {limit - 1}, got {array[is_outside][0]}")
    return array.astype(np.int32, copy=False)
