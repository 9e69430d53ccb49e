"""Other merges of the tasks' changes to one matrix."""

from collections.abc import Callable

import torch
from torch import Tensor

Changes = dict[str, Tensor]


def _magmax(changes: Tensor) -> Tensor:
    return changes.gather(0, changes.abs().argmax(0, keepdim=True))[0]


def _iso_c(changes: Tensor) -> Tensor:
    left, values, right = torch.linalg.svd(changes.sum(0), full_matrices=False)
    return torch.matmul(left * values.mean(), right)


# Each takes the stacked changes, and does not depend on their order.
AT_ONCE: dict[str, Callable[[Tensor], Tensor]] = {
    "task arithmetic": lambda changes: changes.sum(0),
    "MagMax": _magmax,
    "Iso-C": _iso_c,
}


def pairwise_tsv(tasks: list[Changes]) -> list[Changes]:
    """The update after each task. All earlier tasks count as one."""
    updates = tasks[:1]
    for task in tasks[1:]:
        updates.append({key: _tsv(updates[-1][key], task[key]) for key in task})
    return updates


def _tsv(old: Tensor, new: Tensor) -> Tensor:
    left, values, right = torch.linalg.svd(torch.stack([old, new]), full_matrices=False)
    half = values.shape[1] // 2
    sides = (rows[:, :half].flatten(0, 1) for rows in (left.mT, right))
    q, z = (u @ vt for u, _, vt in (torch.linalg.svd(side, full_matrices=False) for side in sides))
    return torch.matmul(q.T * values[:, :half].ravel(), z)


def opcm(tasks: list[Changes]) -> list[Changes]:
    """The update after each task."""
    total, updates, norms = tasks[0], tasks[:1], [_norm(tasks[0])]
    for task in tasks[1:]:
        total = {key: total[key] + _projected(total[key], task[key]) for key in task}
        norms.append(_norm(task))
        factor = sum(norms) / len(norms) / _norm(total)
        updates.append({key: factor * change for key, change in total.items()})
    return updates


def _projected(merged: Tensor, change: Tensor) -> Tensor:
    left, values, right = torch.linalg.svd(merged, full_matrices=False)
    inside = left.T @ change @ right.T
    leading = int((values.cumsum(0) <= values.sum() / 2).sum())
    removed = inside.diagonal().diag()
    removed[:leading, :leading] = inside[:leading, :leading]
    return torch.sub(change, left @ removed @ right)


def _norm(changes: Changes) -> float:
    return float(torch.nn.utils.get_total_norm(changes.values()))
