"""The global optimum over a finite set of models, with a certificate."""

import heapq
from itertools import count

import numpy as np
from scipy import optimize, sparse

from stanchion._arrays import Floats
from stanchion._options import check_integer, check_number
from stanchion.control._errors import NotConvergedError
from stanchion.control.robust_mdp._model import Model, before, by_state
from stanchion.control.robust_mdp._problem import Problem, Solution, require_problem
from stanchion.control.robust_mdp._sets import Finite

_MOST_ROUNDS = 100  # of policy iteration; if they run out, the bound is only looser
_GRAIN = 1000  # distinct bounds within the tolerance


def branch_and_bound(problem: Problem, *, tol: float = 1e-3, max_steps: int = 20_000) -> Solution:
    """Splits boxes of policies until the best one found is within `tol` of the optimum.

    The problem is NP-hard, so this suits a few states. If all models have the same transitions,
    a linear program solves it at any size.
    """
    require_problem(problem)
    if not isinstance(models := problem.models, Finite):
        raise ValueError("branch_and_bound needs a Finite set; value_iteration solves this one")
    check_number("tol", tol, "(0, inf)")
    check_integer("max_steps", max_steps, 1)
    solution = (
        _by_occupancy(problem, models._models)
        if models._has_one_kernel
        else _by_boxes(problem, models._models, tol, max_steps)
    )
    if solution.upper - solution.value > tol:
        raise NotConvergedError(
            f"after {solution.steps:,} boxes the optimum lies from {solution.value:.6g} to "
            f"{solution.upper:.6g}; raise max_steps or tol",
            solution,
        )
    return solution


def _by_boxes(problem: Problem, models: list[Model], tol: float, max_steps: int) -> Solution:
    layout, serial = problem._layout, count()
    best, value = np.zeros(len(layout.rewards)), -np.inf

    def opened(low: Floats, high: Floats) -> tuple[float, int, int, Floats, Floats]:
        nonlocal best, value
        spare_low, spare_high = ((1 - by_state(layout, end))[layout.states] for end in (low, high))
        low, high = np.maximum(low, high + spare_high), np.minimum(high, low + spare_low)
        bounds, policies = zip(*(_best_in_box(problem, m, low, high) for m in models), strict=True)
        for policy in (policies[np.argmin(bounds)], np.mean(policies, 0)):
            if (found := problem._worst(policy).value) > value:
                best, value = policy, found
        # Where all models want the same, a split cannot lower the bound.
        row = int(((high - low) * (np.ptp(policies, axis=0) > 1e-12)).argmax())
        # Rounded up, so that the newest of equally good boxes is next, which dives to a policy.
        return -np.ceil(min(bounds) / tol * _GRAIN) * tol / _GRAIN, -next(serial), row, low, high

    boxes, steps = [opened(np.zeros_like(best), np.ones_like(best))], 1
    while -boxes[0][0] > value + tol and steps + 2 <= max_steps:
        *_, row, low, high = heapq.heappop(boxes)
        is_split, middle = np.arange(len(low)) == row, (low + high) / 2
        heapq.heappush(boxes, opened(low, np.where(is_split, middle, high)))
        heapq.heappush(boxes, opened(np.where(is_split, middle, low), high))
        steps += 2
    return Solution(problem._table(best), value, max(value, -boxes[0][0]), steps)


def _best_in_box(problem: Problem, model: Model, low: Floats, high: Floats) -> tuple[float, Floats]:
    """An upper bound on one model's value inside the box, and the policy that reaches it."""
    layout, discount, states = problem._layout, problem.discount, problem._layout.states
    room, spare = high - low, (1 - by_state(layout, low))[states]

    def greedy(q: Floats) -> Floats:
        order, policy = np.lexsort((-q, states)), low.copy()
        policy[order] += np.clip(spare - before(states, room[order]), 0, room[order])
        return policy

    policy = greedy(model.rewards)
    for _ in range(_MOST_ROUNDS):
        values = model.values(policy, discount)
        q = model.q(values, discount)
        better = greedy(q)
        gains = by_state(layout, better * q) - values
        if not (is_gain := gains > 1e-11 * abs(values).max()).any():
            break
        policy = np.where(is_gain[states], better, policy)
    return float(problem.start @ values + max(gains.max(), 0) / (1 - discount)), policy


def _by_occupancy(problem: Problem, models: list[Model]) -> Solution:
    """The unknowns are each row's discounted visits, and the worst reward."""
    layout, size = problem._layout, problem.shape[0]
    rewards, rows = np.array([model.rewards for model in models]), len(layout.rewards)
    flows = sparse.eye_array(size, format="csr")[layout.states]
    flows = (flows - problem.discount * layout.transitions).T
    found = optimize.linprog(
        np.repeat([0, -1], [rows, 1]),
        np.column_stack([-rewards / (abs(rewards).max() or 1), np.ones(len(models))]),
        np.zeros(len(models)),
        sparse.hstack([flows, sparse.csr_array((size, 1))]),
        size * problem.start,  # so that visits are not lost in the solver's tolerance
        np.repeat([[0, np.inf], [-np.inf, np.inf]], [rows, 1], 0),
    )
    if not found.success:
        raise FloatingPointError(f"the linear program was not solved: {found.message}")
    policy = problem._normalised(found.x[:rows].clip(1e-300))
    mixture = abs(found.ineqlin.marginals)
    mixed = models[0]._replace(rewards=mixture @ rewards / mixture.sum())
    upper, _ = _best_in_box(problem, mixed, np.zeros(rows), np.ones(rows))
    value = problem._worst(policy).value
    return Solution(problem._table(policy), value, max(value, upper), 1)
