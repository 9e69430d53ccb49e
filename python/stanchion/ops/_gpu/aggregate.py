"""Robust aggregation in Triton. The CPU's code decides, between the passes, who mixes whom."""

from typing import Any

import numpy as np
import torch
import triton

from stanchion import _cpu
from stanchion._triton.aggregate import squared_distances, trimmed_means, weighted_means
from stanchion.ops._gpu.devices import launch_triton, upload

_COLUMN_BYTES = 256  # that fit a thread's registers; a group with more rows is sorted by torch
_DEPTH, _LEAST_PIECE, _MOST_PIECES = 32, 4096, 1024
_SUMS_AT_ONCE, _SORTED_AT_ONCE = 2**23, 2**25


def aggregate(
    vectors: torch.Tensor, members: Any, faulty: int, rule: str
) -> tuple[torch.Tensor, bool]:
    count, width = members.shape[1], vectors.shape[1]
    results, is_finite = vectors.new_empty(len(members), width), True
    padded = max(4, triton.next_power_of_2(count))
    # Up to 64 rows, only the width decides the pieces, so a group has the same bits in any round.
    most_pieces = min(_MOST_PIECES, _MOST_PIECES * 64**2 // padded**2)
    piece_width = max(_LEAST_PIECE, triton.cdiv(width, most_pieces * _DEPTH) * _DEPTH)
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
    is_large = padded * vectors.element_size() > _COLUMN_BYTES
    if is_large and rule != "geometric_median":
        is_mixed = rule == "nnm_trimmed_mean"
        pairs = zip(recipes, results, strict=True)
        return sum(not _combine_large(vectors, r, is_mixed, result) for r, result in pairs) == 0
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


def _combine_large(
    vectors: torch.Tensor, recipe: Any, is_mixed: bool, result: torch.Tensor
) -> bool:
    """As `trimmed_means`, by torch, in float64, which no setting turns into TF32."""
    rows, trim, centre, mix, _ = recipe
    count, device = len(rows), vectors.device
    chosen, mixing = upload(rows, device), upload(mix.astype(np.float64), device)
    scale, step = 0.25 / triton.next_power_of_2(count), _SORTED_AT_ONCE // count
    are_finite = []
    for block, place in zip(vectors.split(step, 1), result.split(step), strict=True):
        values = block[chosen].double()
        are_finite.append(values.isfinite().all())
        origin = values[centre]
        if is_mixed:
            values = mixing @ (values * scale - origin * scale)
        values = values.sort(0).values
        middle, kept = values[count // 2], values[trim : count - trim]
        mean = middle + (kept * scale - middle * scale).mean(0) / scale
        place.copy_(origin + mean / (scale * mix[0].sum()) if is_mixed else mean)
    return bool(torch.stack(are_finite).all())
