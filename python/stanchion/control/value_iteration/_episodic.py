"""The total reward of episodes, and of a fixed number of steps.

Without a discount the span of Tv − v proves nothing, so episodes are solved by policy iteration,
from a policy that is sure to end. An episode may also end in a loop that pays nothing.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph, linalg

from stanchion._arrays import Floats, Labels
from stanchion.control._mdp import MDP, Indices
from stanchion.control._precision import ROUNDING

_LARGEST_FACTORED = 2000  # states; beyond, a factor may fill in, so iteration is tried first
_SWEEPS_BETWEEN_SOLVES = 30


class Totals(NamedTuple):
    values: Floats
    errors: Floats
    rows: Indices
    spans: list[float]  # the largest gain that an action still had, at each round
    is_optimal: bool = True


def backward_induction(mdp: MDP, discount: float, horizon: int) -> Totals:
    """`rows` is (steps, states)."""
    values, error, spans = np.zeros(mdp.shape[0]), 0.0, []
    rows = np.empty((horizon, len(values)), np.int32)
    for step in reversed(range(horizon)):
        best, rows[step] = _greedy(mdp, mdp.rewards + discount * (mdp.transitions @ values))
        spans.append(float(np.ptp(best - values)))
        values, error = best, discount * error + ROUNDING * abs(best).max()
    return Totals(values, np.full(len(values), error), rows, spans)


def policy_iteration(mdp: MDP, max_steps: int) -> Totals:
    """A state whose row is −1 rests in its loop."""
    is_idle = _idle_rows(mdp)
    can_rest, resting = _greedy(mdp, is_idle.astype(float))
    rows, spans = _way_out(mdp, can_rest > 0), list[float]()
    while True:
        values, lengths, residual = _evaluate(mdp, rows)
        noise = residual + 4 * ROUNDING * max(abs(values).max(), abs(mdp.rewards).max())
        best, greedy = _greedy(mdp, mdp.rewards + mdp.transitions @ values)
        spans.append(float((best - values).max()))
        if (is_optimal := spans[-1] <= 2 * noise) or len(spans) == max_steps:
            return Totals(
                values, 2 * noise * lengths, np.where(rows < 0, resting, rows), spans, is_optimal
            )
        # Only a clear gain changes an action, so no tie leads into a loop that never ends.
        for _ in range(_SWEEPS_BETWEEN_SOLVES):
            if not (is_better := best > values + 2 * noise).any():
                break
            rows[is_better], values[is_better] = greedy[is_better], best[is_better]
            best, greedy = _greedy(mdp, mdp.rewards + mdp.transitions @ values)


def _greedy(mdp: MDP, q: Floats) -> tuple[Floats, Indices]:
    """Each state's best value, and the first row that has it."""
    best = np.maximum.reduceat(q, mdp._offsets[:-1])
    if not np.isfinite(best).all():
        raise FloatingPointError("the values overflowed; scale the rewards down")
    winners = np.flatnonzero(q == best[mdp.states])
    return best, winners[winners.searchsorted(mdp._offsets[:-1])].astype(np.int32)


def _idle_rows(mdp: MDP) -> Labels:
    """Those after which nothing need ever be paid or earned again."""
    is_idle, entering = mdp.rewards == 0, mdp.transitions.tocsc()
    counts = np.bincount(mdp.states[is_idle], minlength=mdp.shape[0])
    lost = np.flatnonzero(counts == 0)
    while len(lost) and is_idle.any():
        rows = np.unique(entering[:, lost].indices)
        rows = rows[is_idle[rows]]
        is_idle[rows] = False
        np.subtract.at(counts, mdp.states[rows], 1)
        lost = np.unique(mdp.states[rows][counts[mdp.states[rows]] == 0])
    return np.asarray(is_idle)


def _way_out(mdp: MDP, can_rest: Labels) -> Indices:
    """For each state, the row that is likeliest to come nearer to a rest."""
    steps, size = mdp.transitions.tocoo(), len(can_rest)
    sources = mdp.states[steps.row]
    distances = _distances(
        sparse.csr_array((steps.data, (sources, steps.col)), (size, size)), can_rest
    )
    if np.isinf(distances).any():
        raise ValueError(
            "with discount=1 every episode must be able to end, and from state "
            f"{distances.argmax()} none can; pass a lower discount or a horizon, or use "
            "solve_average"
        )
    nearer: Any = np.bincount(steps.row, steps.data * (distances[steps.col] < distances[sources]))
    return np.where(can_rest, -1, _greedy(mdp, nearer)[1]).astype(np.int32)


def _distances(graph: Any, is_goal: Labels) -> Floats:
    if not is_goal.any():
        return np.full(len(is_goal), np.inf)
    goals = np.flatnonzero(is_goal)
    return np.asarray(csgraph.dijkstra(graph.T, indices=goals, unweighted=True, min_only=True))


def _evaluate(mdp: MDP, rows: Indices) -> tuple[Floats, Floats, float]:
    """A policy's values, its episodes' mean lengths, and how far its equations are missed."""
    moves = rows >= 0
    chain = sparse.diags_array(moves.astype(float)) @ mdp.transitions[rows]
    chain.eliminate_zeros()
    if np.isinf(distances := _distances(chain, ~moves)).any():
        raise ValueError(
            f"the total reward has no bound: from state {distances.argmax()}, a loop earns for "
            "ever; pass a lower discount or a horizon, or use solve_average"
        )
    system = sparse.eye_array(len(rows), format="csr") - chain
    wanted = np.array([moves * mdp.rewards[rows], moves])
    found = _iterated(system, wanted) if len(rows) > _LARGEST_FACTORED else None
    values, lengths = linalg.splu(system.tocsc()).solve(wanted.T).T if found is None else found
    return values * moves, abs(lengths) * moves, float(abs(system @ values - wanted[0]).max())


def _iterated(system: Any, wanted: Floats) -> Floats | None:
    found = np.zeros(wanted.shape)
    for goal, x in zip(wanted, found, strict=True):
        for _ in range(2):  # the second round refines the first
            rest = goal - system @ x
            scale = abs(rest).max() or 1
            step, failure = linalg.bicgstab(system, rest / scale, rtol=1e-9, maxiter=150)
            if failure:
                return None
            x += scale * step
    return found
