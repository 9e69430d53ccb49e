"""Other libraries' layouts of an MDP, turned into a row for each state and action."""

from collections.abc import Iterable, Mapping
from operator import index
from typing import Any

import numpy as np
from scipy import sparse

from stanchion._arrays import as_array

Rows = dict[str, Any]  # the arguments of MDP


def as_rows(name: str, matrix: Any) -> Any:
    """A CSR array, which may share the caller's memory."""
    matrix = matrix if sparse.issparse(matrix) else as_array(name, matrix)
    if matrix.ndim != 2 or 0 in matrix.shape:
        raise ValueError(f"{name} must be a matrix, got shape {matrix.shape}")
    rows = sparse.csr_array(matrix, dtype=np.float64)
    rows.check_format()
    return rows


def from_toolbox(transitions: Any, rewards: Any) -> Rows:
    matrix = _stacked("transitions", transitions)
    size, count = matrix.shape[1], len(transitions)
    if (
        np.iterable(rewards)
        and not sparse.issparse(rewards)
        and np.ndim(next(iter(rewards), 0)) == 2
    ):
        paid = _stacked("rewards", rewards)
        if paid.shape != matrix.shape:
            raise ValueError(f"rewards must be {count} matrices of {size} × {size}, as transitions")
        steps = sparse.coo_array(matrix.multiply(matrix != 0))  # 0 × inf must not count
        expected: Any = np.bincount(steps.row, steps.data * paid[steps.coords], matrix.shape[0])
    else:
        table = as_array("rewards", rewards.toarray() if sparse.issparse(rewards) else rewards)
        if table.shape not in ((size, count), (size,)):
            shapes = f"{(size, count)}, {(size,)} or {(count, size, size)}"
            raise ValueError(f"rewards must have shape {shapes}, got {table.shape}")
        expected = np.broadcast_to(table.T, (count, size)).ravel()
    actions, states = np.indices((count, size), np.int32).reshape(2, -1)
    return {"transitions": matrix, "rewards": expected, "states": states, "actions": actions}


def _stacked(name: str, matrices: Any) -> Any:
    if sparse.issparse(matrices) or not len(matrices):
        raise ValueError(f"{name} must be a list of matrices, one for each action")
    parts = [as_rows(f"{name}[{action}]", matrix) for action, matrix in enumerate(matrices)]
    for action, part in enumerate(parts):
        if part.shape != (square := (parts[0].shape[1],) * 2):
            raise ValueError(
                f"{name}[{action}] must have shape {square}, got {part.shape}; the toolbox's "
                "layout is (A, S, S), and from_quantecon takes (S, A, S)"
            )
    return sparse.vstack(parts, "csr")


def from_product(transitions: Any, rewards: Any) -> Rows:
    cube = transitions if sparse.issparse(transitions) else as_array("transitions", transitions)
    if cube.ndim != 3 or cube.shape[0] != cube.shape[2]:
        raise ValueError(
            "transitions must have shape (S, A, S), or come with s_indices and a_indices; got "
            f"{cube.shape}"
        )
    states, actions = np.indices(cube.shape[:2], np.int32).reshape(2, -1)
    return {
        "transitions": cube.reshape((len(states), cube.shape[2])),
        "rewards": as_array("rewards", rewards, cube.shape[:2]).ravel(),
        "states": states,
        "actions": actions,
    }


def from_gymnasium(table: Any) -> Rows:
    if not isinstance(table, Mapping | list | tuple):
        raise TypeError(f"table must be an environment's unwrapped.P, got {type(table).__name__}")
    end, pairs, steps = len(table), list[Any](), list[Any]()
    for state, choices in _numbered(table):
        if state not in range(end):
            raise ValueError(f"table's states must be numbered from 0 to {end - 1}, got {state!r}")
        for action, outcomes in _numbered(choices):
            try:
                steps += [(len(pairs), *_step(outcome, end)) for outcome in outcomes]
            except (TypeError, ValueError) as error:
                raise ValueError(f"table[{state}][{action}]: {error}") from None
            pairs.append((state, action))
    if not steps:
        raise ValueError("table must have a state with an action")
    if has_end := any(step[1] == end for step in steps):
        steps.append((len(pairs), end, 1.0, 0.0))
        pairs.append((end, 0))
    rows, successors, chances, paid = map(np.array, zip(*steps, strict=True))
    states, actions = np.array(pairs).T
    return {
        "transitions": sparse.coo_array((chances, (rows, successors)), (len(pairs), end + has_end)),
        "rewards": np.bincount(rows, chances * paid, len(pairs)),
        "states": states,
        "actions": actions,
    }


def _numbered(items: Any) -> Iterable[tuple[Any, Any]]:
    return items.items() if isinstance(items, Mapping) else enumerate(items)


def _step(outcome: Any, end: int) -> tuple[int, float, float]:
    if len(outcome) != 4:
        raise ValueError(f"expected (probability, next state, reward, terminated), got {outcome}")
    chance, successor, reward, terminated = outcome
    if not 0 <= index(successor) < end:
        raise ValueError(f"the next state must be from 0 to {end - 1}, got {successor}")
    if not float(chance) >= 0:
        raise ValueError(f"probabilities must be 0 or more, got {chance}")
    if terminated not in (True, False):
        raise ValueError(f"terminated must be True or False, got {terminated!r}")
    return end if terminated else index(successor), float(chance), float(reward)
