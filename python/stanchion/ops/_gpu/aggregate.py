"""Robust aggregation in Triton. The CPU's code decides, between the passes, who mixes whom."""

from typing import Any

import numpy as np
import torch
import triton

from stanchion import _cpu
from stanchion._triton.aggregate import squared_distances, trimmed_means, weighted_means
from stanchion.ops._gpu.devices import launch_triton, upload

_COLUMN_BYTES = 256  # that fit a thread's registers; a group with more rows is the CPU's
_DEPTH, _LEAST_PIECE, _MOST_PIECES = 32, 4096, 1024
_SUMS_AT_ONCE = 2**23


def aggregate(
    vectors: torch.Tensor, members: Any, faulty: int, rule: str
) -> tuple[torch.Tensor, bool]:
    count, width = members.shape[1], vectors.shape[1]
    if count * vectors.element_size() > _COLUMN_BYTES:
        found, is_finite = _cpu.aggregate(vectors.numpy(force=True), members, faulty, rule)
        return upload(found, vectors.device), is_finite
    results, is_finite = vectors.new_empty(len(members), width), True
    # Nothing but the width decides the pieces, so a group has the same bits in any round.
    piece_width = max(_LEAST_PIECE, triton.cdiv(width, _MOST_PIECES * _DEPTH) * _DEPTH)
    padded = max(4, triton.next_power_of_2(count))
    step = max(1, _SUMS_AT_ONCE // (padded**2 * (width // piece_width + 1)))
    for first in range(0, len(members) if width else 0, step):
        groups = [group[group >= 0].tolist() for group in members[first : first + step]]
        tables = np.zeros((len(groups), 0, 0))
        if rule not in ("trimmed_mean", "median"):
            tables = _distances(vectors, _lists(groups, padded), piece_width)
            is_finite &= bool(np.isfinite(tables).all())
            tables[np.isnan(tables)] = np.inf
            tables[:, range(padded), range(padded)] = 0  # also for a row that is not finite
        recipes = [
            _cpu.aggregate_recipe(rows, faulty - count + n, rule, table[:n, :n])
            for rows, n, table in zip(groups, map(len, groups), tables, strict=True)
        ]
        is_finite &= _combine(vectors, recipes, rule, padded, results[first : first + step])
    return results, is_finite


def _lists(groups: list[list[int]], padded: int) -> Any:
    return np.array([rows + rows[:1] * (padded - len(rows)) for rows in groups], np.int64)


def _distances(vectors: torch.Tensor, lists: Any, piece_width: int) -> Any:
    (groups, rows), width = lists.shape, vectors.shape[1]
    pieces, tile = triton.cdiv(width, piece_width), min(rows, 16)
    sums = vectors.new_empty((pieces, groups, rows, rows), dtype=torch.float64)
    arguments = vectors, upload(lists, vectors.device), sums, groups, width, piece_width
    tuning = {"ROWS": rows, "TILE": tile, "DEPTH": _DEPTH, "num_warps": tile // 2}
    launch_triton(squared_distances, pieces * groups * (rows // tile) ** 2, *arguments, **tuning)
    with np.errstate(over="ignore"):
        return sums.numpy(force=True).sum(0)  # in the order of the pieces


def _combine(
    vectors: torch.Tensor, recipes: list[Any], rule: str, padded: int, results: torch.Tensor
) -> bool:
    device, (groups, width) = vectors.device, results.shape
    lists = upload(_lists([recipe[0] for recipe in recipes], padded), device)
    sizes, weights = np.zeros((groups, 4), np.int64), np.zeros((groups, padded))
    mixes = np.zeros((groups, padded), np.int64 if padded > 32 else np.int32)
    for k, (rows, trim, centre, mix, shares) in enumerate(recipes):
        sizes[k] = len(rows), trim, mix[:1].sum(), rows[centre]
        weights[k, : len(shares)] = shares
        mixes[k, : len(mix)] = (1 << np.arange(len(mix), dtype=mixes.dtype)) @ mix
    inputs = vectors, lists, upload(sizes, device)
    if rule == "geometric_median":
        programs = groups * triton.cdiv(width, 1024)
        outputs = upload(weights, device), results, groups, width
        launch_triton(weighted_means, programs, *inputs, *outputs, ROWS=padded, COLUMNS=1024)
        return True
    # One warp, whose threads hold whole columns in their registers.
    columns = min(128, 32 * _COLUMN_BYTES // (padded * vectors.element_size()))
    is_spoilt = vectors.new_zeros(1, dtype=torch.int32)
    launch_triton(
        trimmed_means,
        groups * triton.cdiv(width, columns),
        *(*inputs, upload(mixes, device), results, is_spoilt, groups, width),
        IS_MIXED=rule == "nnm_trimmed_mean",
        LOG_ROWS=padded.bit_length() - 1,
        COLUMNS=columns,
        num_warps=1,
    )
    return not is_spoilt.item()
