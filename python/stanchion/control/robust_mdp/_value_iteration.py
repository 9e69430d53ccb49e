"""Robust value iteration, which is exact for rectangular sets."""

import numpy as np
from scipy import optimize, sparse

from stanchion._arrays import Floats
from stanchion._options import check_integer, check_number
from stanchion.control._errors import NotConvergedError
from stanchion.control._mdp import MDP
from stanchion.control._precision import PRECISE, ROUNDING, require_reachable
from stanchion.control.robust_mdp._model import best_rows, by_state
from stanchion.control.robust_mdp._problem import Problem, Solution, require_problem
from stanchion.control.robust_mdp._sets import Finite, Rectangular


def value_iteration(problem: Problem, *, tol: float = 1e-6, max_steps: int = 100_000) -> Solution:
    """A policy whose worst case is within `tol` of the best, from every state."""
    require_problem(problem)
    models, layout, discount = problem.models, problem._layout, problem.discount
    if isinstance(models, Finite):
        if not models._is_rectangular:
            raise ValueError(
                "value iteration needs a rectangular set, and these models are not one; use "
                "branch_and_bound, or Rectangular(models) for a more pessimistic problem"
            )
        models = Rectangular(model.layout for model in models._models)
    check_number("tol", tol, "(0, inf)")
    horizon, values = discount / (1 - discount), np.zeros(problem.shape[0])
    policy, width, steps = np.zeros(len(layout.rewards)), np.inf, 0
    while not width < tol and steps < check_integer("max_steps", max_steps, 1):
        if isinstance(models, Rectangular) and models._by == "state":
            policy, low, high = _play(layout, models._qs(values, discount))
        else:
            q = models._response(values, policy, discount).q(values, discount)
            rows, policy = best_rows(layout, q), np.zeros(len(q))
            policy[rows], low, high = 1, q[rows], q[rows]
        require_reachable(tol, (1 + horizon) * ROUNDING * abs(low).max())
        lower, upper = low + horizon * (low - values).min(), high + horizon * (high - values).max()
        width, steps, values = (upper - lower).max(), steps + 1, low - low[0]
    ends = float(problem.start @ lower), float(problem.start @ upper)
    value = float(np.clip(problem._worst(policy).value, *ends))
    solution = Solution(problem._table(policy), value, ends[1], steps)
    if not width < tol:
        message = f"after {steps:,} sweeps the bounds are still {width:.3g} apart"
        raise NotConvergedError(f"{message}; raise max_steps or tol", solution)
    return solution


def _play(layout: MDP, qs: Floats) -> tuple[Floats, Floats, Floats]:
    """Each state's matrix game of actions against models, all in one linear program.

    Gives the policy, and what each side's strategy secures; so the solver's error shows in these.
    """
    (count, rows), states, size = qs.shape, layout.states, layout.transitions.shape[1]
    payoffs = qs - by_state(layout, qs.min(0), np.maximum)[states]
    units = by_state(layout, abs(payoffs).max(0), np.maximum)
    payoffs /= np.where(units > 0, units, 1)[states]
    totals = sparse.eye_array(size, format="csr")[states].T
    found = optimize.linprog(
        np.repeat([0, -1], [rows, size]),
        sparse.block_array([[-totals * payoff, sparse.eye_array(size)] for payoff in payoffs]),
        np.zeros(count * size),
        sparse.hstack([totals, sparse.csr_array((size, size))]),
        np.ones(size),
        np.repeat([[0, np.inf], [-np.inf, np.inf]], [rows, size], 0),
        options=PRECISE,
    )
    if not found.success:
        raise FloatingPointError(f"the matrix games were not solved: {found.message}")
    policy, mixture = found.x[:rows].clip(0), abs(found.ineqlin.marginals).reshape(count, size)
    policy /= by_state(layout, policy)[states]
    replies = (qs * (mixture / mixture.sum(0))[:, states]).sum(0)
    return policy, by_state(layout, policy * qs).min(0), by_state(layout, replies, np.maximum)
