"""The structure of a policy's Markov chain, which decides how fast value iteration converges."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph, linalg

from stanchion._arrays import Floats
from stanchion.control._mdp import MDP, Indices

_LARGEST_DENSE = 300  # states


@dataclass(frozen=True, eq=False)
class Assumption:
    """Whether the optimal policy is unique and unichain, which makes convergence geometric."""

    tied_states: Indices  # where another action is as good, within the solution's accuracy
    recurrent_classes: int
    is_periodic: bool  # then average reward needs damping

    @property
    def holds(self) -> bool:
        return not len(self.tied_states) and self.recurrent_classes == 1


def check_assumption(
    mdp: MDP, rows: Indices, values: Floats, discount: float, resolution: float
) -> Assumption:
    q = mdp.rewards + discount * (mdp.transitions @ values)
    is_rival = q >= q[rows][mdp.states] - resolution
    is_rival[rows] = False
    chain = mdp.transitions[rows]
    classes = closed_classes(chain)
    labels, roots = np.unique(classes, return_index=True)
    roots = roots[labels >= 0]
    # A class's period divides the length by which any edge misses the shortest paths.
    levels = csgraph.dijkstra(chain, indices=roots, unweighted=True, min_only=True)
    sources, targets = (ends[classes[chain.tocoo().row] >= 0] for ends in chain.tocoo().coords)
    periods = np.zeros(len(classes), np.int64)
    np.gcd.at(periods, classes[sources], (levels[sources] + 1 - levels[targets]).astype(np.int64))
    return Assumption(np.unique(mdp.states[is_rival]), len(roots), bool(periods.max() > 1))


def closed_classes(graph: Any) -> Indices:
    """For each state, a label of the class that it can never leave; or −1 if it is in none."""
    count, labels = csgraph.connected_components(graph, connection="strong")
    sources, targets = (labels[ends] for ends in graph.tocoo(copy=False).coords)
    is_open = np.zeros(count, bool)
    is_open[sources[sources != targets]] = True
    return np.where(is_open[labels], -1, labels).astype(np.int32)


def traps(mdp: MDP) -> Indices:
    """The classes that no action leaves."""
    matrix, size = mdp.transitions, mdp.shape[0]
    edges = np.ones(matrix.nnz, bool), matrix.indices.copy(), matrix.indptr[mdp._offsets]
    graph = sparse.csr_array(edges, (size, size))
    graph.sum_duplicates()
    return closed_classes(graph)


def class_extremes(extreme: np.ufunc, classes: Indices, values: Floats) -> Floats:
    """The least or the largest value of each class."""
    members = np.flatnonzero(classes >= 0)
    members = members[classes[members].argsort()]
    starts = np.flatnonzero(np.diff(classes[members], prepend=-1))
    return np.asarray(extreme.reduceat(values[members], starts))


def predicted_rate(chain: Any, discount: float, damping: float) -> float:
    """max |1 − τ + τγλ|, over the chain's eigenvalues less one eigenvalue 1."""
    size = chain.shape[0]
    if size <= _LARGEST_DENSE:
        roots = np.linalg.eigvals(chain.toarray())
        roots = np.delete(roots, abs(roots - 1).argmin())
        return float(abs(1 - damping + damping * discount * roots).max(initial=0))

    def step(vector: Floats) -> Floats:
        moved = (1 - damping) * vector + damping * discount * (chain @ vector)
        return np.asarray(moved - moved.mean())  # which removes that eigenvalue, and no other

    start = np.random.default_rng(0).normal(size=size)
    if abs(step(start)).max() < 1e-12:  # Arnoldi would have nothing to build on
        return 0.0
    operator = linalg.LinearOperator(chain.shape, step, dtype=np.float64)
    try:
        roots = linalg.eigs(operator, 4, v0=start, ncv=40, maxiter=100, tol=1e-3)[0]
    except linalg.ArpackNoConvergence:
        return np.nan
    return float(abs(roots).max())
