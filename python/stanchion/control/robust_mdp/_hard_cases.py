"""Problems that descent cannot solve. Their costs are negative rewards."""

from collections.abc import Sequence
from itertools import product
from typing import Any, Literal

import numpy as np
from scipy import sparse

from stanchion._options import check_choice, check_integer, check_number
from stanchion.control._mdp import MDP
from stanchion.control.robust_mdp._problem import Problem
from stanchion.control.robust_mdp._sets import Finite


def counterexample() -> Problem:
    """Always taking action 1 is a strict local optimum worth −0.505. Action 0 is worth −0.1."""
    states, actions = np.indices((3, 2)).reshape(2, -1)
    models = (
        _deterministic(states, actions, successors, states == 2)
        for successors in ([1, 0, 0, 2, 0, 0], [1, 2, 0, 1, 1, 1])
    )
    return Problem(Finite(models), discount=0.9, start=[0.45, 0.45, 0.1])


def from_3sat(
    clauses: Sequence[Sequence[int]],
    *,
    reduction: Literal["transitions", "rewards"] = "transitions",
    discount: float = 0.9,
) -> Problem:
    """A problem whose optimum is 0 if the formula can be satisfied, and far lower if not.

    State i − 1 is variable i, and its action 1 makes it true. Then come the clauses, and the start.

    Args:
        clauses: Three literals each, of different variables: 2 is variable 2, and −2 its negation.
        reduction: "transitions" has a model for each clause, and an optimum of 0 or −γ³/(2(1−γ)).
            "rewards" pairs sa-rectangular transitions with a reward for each clause: 0 or
            −γ²/(2(1−γ)).
    """
    check_choice("reduction", reduction, ("transitions", "rewards"))
    check_integer("the number of clauses", len(clauses), 1)
    for clause in clauses:
        variables = {
            abs(check_integer("a literal", literal, -(2**20), 2**20)) for literal in clause
        }
        if len(clause) != 3 or len(variables - {0}) != 3:
            raise ValueError(f"a clause must name three variables, counted from 1, got {clause}")
    literals, gamma = np.array(clauses), check_number("discount", discount, "(0, 1)")
    first_clause = int(abs(literals).max())
    start = first_clause + len(literals)
    good, bad, has_ends = start + 1, start + 2, reduction == "transitions"
    sizes = [2] * first_clause + [3] * len(literals) + [1] * (1 + 2 * has_ends)
    states = np.repeat(range(len(sizes)), sizes)
    actions = np.concatenate([np.arange(size) for size in sizes])
    is_clause = (first_clause <= states) & (states < start)

    def model(visited: int, judged: int) -> MDP:
        successors, is_false = states.copy(), np.zeros(len(states), bool)
        successors[is_clause] = abs(literals).ravel() - 1
        successors[states == start] = first_clause + visited
        is_false[2 * abs(literals[judged]) - 2 + (literals[judged] < 0)] = True
        if has_ends:
            successors[states < first_clause], successors[is_false] = good, bad
            return _deterministic(states, actions, successors, states == bad)
        refund = gamma / (1 - gamma) * (is_clause & (states != first_clause + judged))
        return _deterministic(states, actions, successors, is_false - refund)

    pairs = product(range(len(literals)), repeat=2)
    models = (model(i, j) for i, j in pairs if i == j or not has_ends)
    return Problem(Finite(models), discount=gamma, start=start)


def _deterministic(states: Any, actions: Any, successors: Any, costs: Any) -> MDP:
    transitions = sparse.eye_array(states[-1] + 1, format="csr")[successors]
    return MDP(transitions, 0.0 - costs, states=states, actions=actions)
