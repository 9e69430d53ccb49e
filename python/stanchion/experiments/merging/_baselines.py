"""Merges that the library does not offer."""

import torch
from torch import Tensor

Changes = dict[str, Tensor]


def magmax(tasks: list[Changes]) -> Changes:
    stacks = {key: torch.stack([task[key] for task in tasks]) for key in tasks[0]}
    return {key: s.gather(0, s.abs().argmax(0, keepdim=True))[0] for key, s in stacks.items()}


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
