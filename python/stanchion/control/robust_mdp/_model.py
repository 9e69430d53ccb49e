"""One member of an uncertainty set, and a policy's worth in it.

Here a policy is a probability for each row of the MDP.
"""

from typing import Any, NamedTuple, Self

import numpy as np
from scipy import sparse
from scipy.sparse import linalg

from stanchion._arrays import Floats
from stanchion.control._mdp import MDP, Indices

_LARGEST_DENSE = 150  # states; below it, a policy's chain is solved faster as a full matrix


class Model(NamedTuple):
    """Plain arrays, since thousands are made, and building a sparse matrix takes far longer."""

    layout: MDP  # for its states and actions
    rows: Any
    successors: Any
    probabilities: Floats
    rewards: Floats

    @classmethod
    def of(cls, mdp: MDP) -> Self:
        entries = mdp.transitions.tocoo()
        rows, successors = (ends.astype(np.intp) for ends in entries.coords)
        return cls(mdp, rows, successors, entries.data, mdp.rewards)

    def expected(self, values: Floats) -> Floats:
        return sums(self.rows, self.probabilities * values[self.successors], len(self.rewards))

    def q(self, values: Floats, discount: float) -> Floats:
        return self.rewards + discount * self.expected(values)

    def values(self, policy: Floats, discount: float) -> Floats:
        return _solve(self._system(policy, discount), by_state(self.layout, policy * self.rewards))

    def visits(self, policy: Floats, discount: float, start: Floats) -> Floats:
        return _solve(self._system(policy, discount).T, start)

    def to_mdp(self) -> MDP:
        shape = self.layout.transitions.shape
        matrix = sparse.coo_array((self.probabilities, (self.rows, self.successors)), shape)
        mdp = MDP(matrix, self.rewards, states=self.layout.states, actions=self.layout.actions)
        mdp.end = self.layout.end
        return mdp

    def _system(self, policy: Floats, discount: float) -> Any:
        size, sources = self.layout.transitions.shape[1], self.layout.states[self.rows]
        chances = discount * policy[self.rows] * self.probabilities
        if size <= _LARGEST_DENSE:
            chain = sums(sources * size + self.successors, chances, size * size)
            return np.eye(size) - chain.reshape(size, size)
        chain = sparse.csr_array((chances, (sources, self.successors)), (size, size))
        return sparse.eye_array(size, format="csr") - chain


def sums(places: Any, terms: Floats, count: int) -> Floats:
    return np.asarray(np.bincount(places, terms, count), np.float64)


def by_state(layout: MDP, terms: Floats, combine: np.ufunc = np.add) -> Floats:
    """Combines each state's rows, along the last axis."""
    return np.asarray(combine.reduceat(terms, layout._offsets[:-1], -1))


def best_rows(layout: MDP, scores: Floats) -> Indices:
    """The first row with each state's highest score."""
    rows = np.flatnonzero(scores == by_state(layout, scores, np.maximum)[layout.states])
    return np.asarray(rows[rows.searchsorted(layout._offsets[:-1])].astype(np.int32))


def before(groups: Any, terms: Floats) -> Floats:
    """The sum of the earlier terms in the same group. The groups are in rising order."""
    totals = terms.cumsum() - terms
    return np.asarray(totals - totals[groups.searchsorted(groups)])


def _solve(system: Any, right: Floats) -> Floats:
    if not sparse.issparse(system):
        return np.asarray(np.linalg.solve(system, right))
    # A chain that mixes fast fills its factors in, but then a Krylov method converges.
    found, _ = linalg.gmres(system, right, rtol=1e-13, restart=50, maxiter=6)
    if abs(system @ found - right).max() <= 1e-12 * abs(found).max():
        return np.asarray(found)
    return np.asarray(linalg.spsolve(system.tocsc(), right))
