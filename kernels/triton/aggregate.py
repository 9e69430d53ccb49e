"""Robust aggregation in two passes: distances, and then mixing, sorting and trimming at once.

`lists` holds ROWS row numbers per group, padded with one of the group's own. Neighbouring programs
take the same columns of different groups, and so share them in the cache.
"""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["groups"])
def squared_distances(
    vectors: tl.tensor,
    lists: tl.tensor,
    sums: tl.tensor,
    groups: tl.tensor,
    width: tl.tensor,
    piece_width: tl.tensor,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Fills `sums`, (pieces, groups, ROWS, ROWS), in float64, where no float32 square overflows."""
    program, across = tl.program_id(0).to(tl.int64), ROWS // TILE
    table, tile = program // (across * across), program % (across * across)
    i = tile // across * TILE + tl.arange(0, TILE)
    j = tile % across * TILE + tl.arange(0, TILE)
    listed = lists + table % groups * ROWS
    xs = vectors + tl.load(listed + i)[:, None, None] * width
    ys = vectors + tl.load(listed + j)[None, :, None] * width
    start = table // groups * piece_width
    total = tl.zeros((TILE, TILE, DEPTH), tl.float64)
    for first in range(start, tl.minimum(start + piece_width, width), DEPTH):
        k = first + tl.arange(0, DEPTH).to(tl.int64)[None, None, :]
        x, y = tl.load(xs + k, k < width, 0), tl.load(ys + k, k < width, 0)
        gaps = x.to(tl.float64) - y.to(tl.float64)
        total += gaps * gaps
    tl.store(sums + (table * ROWS + i[:, None]) * ROWS + j[None, :], tl.sum(total, 2))


@triton.jit
def _sorted_columns(values: tl.tensor, LOG_ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    """A bitonic network of minima and maxima, which needs no exchange between threads."""
    index = tl.arange(0, 1 << LOG_ROWS)[:, None]
    for stage in tl.static_range(1, LOG_ROWS + 1):
        for bit in tl.static_range(stage - 1, -1, -1):
            pairs = tl.reshape(values, (1 << (LOG_ROWS - bit - 1), 2, 1 << bit, COLUMNS))
            low = tl.broadcast_to(tl.min(pairs, 1, keep_dims=True), pairs.shape)
            high = tl.broadcast_to(tl.max(pairs, 1, keep_dims=True), pairs.shape)
            takes_low = (index >> bit) % 2 == (index >> stage) % 2
            values = tl.where(
                takes_low, tl.reshape(low, values.shape), tl.reshape(high, values.shape)
            )
    return values


# Knowing the rows to be aligned, the compiler would load vectors and split a column among threads.
@triton.jit(do_not_specialize=["groups", "width"])
def trimmed_means(
    vectors: tl.tensor,
    lists: tl.tensor,
    sizes: tl.tensor,
    mixes: tl.tensor,
    results: tl.tensor,
    is_spoilt: tl.tensor,
    groups: tl.tensor,
    width: tl.tensor,
    IS_MIXED: tl.constexpr,
    LOG_ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """`sizes` holds each group's count, trim, neighbours and centre row. `mixes[group, j]` has
    bit i set if row i mixes row j.

    As on the CPU, sums are of differences from a central value, so that equal values stay exact,
    and are scaled by a power of two, so that they cannot overflow.
    """
    ROWS: tl.constexpr = 1 << LOG_ROWS
    SCALE: tl.constexpr = 0.25 / ROWS
    program = tl.program_id(0).to(tl.int64)
    group, index = program % groups, tl.arange(0, ROWS)[:, None]
    columns = program // groups * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    is_inside = columns < width
    kind: tl.constexpr = results.dtype.element_ty
    count, trim = (
        tl.load(sizes + 4 * group).to(tl.int32),
        tl.load(sizes + 4 * group + 1).to(tl.int32),
    )
    if IS_MIXED:
        centre = tl.load(vectors + tl.load(sizes + 4 * group + 3) * width + columns, is_inside, 0)
        values = tl.zeros((ROWS, COLUMNS), kind)
        for first in range(0, count, 4):
            for step in tl.static_range(4):  # several loads at once, to keep the memory busy
                j = group * ROWS + first + step
                row = tl.load(vectors + tl.load(lists + j) * width + columns, is_inside, 0)
                is_used = (tl.load(mixes + j) >> index) & 1 != 0
                values = tl.where(is_used, values + (row * SCALE - centre * SCALE), values)
    else:
        values = tl.load(
            vectors + tl.load(lists + group * ROWS + index) * width + columns, is_inside, 0
        )
        if tl.min((tl.abs(values) < float("inf")).to(tl.int32)) == 0:
            tl.store(is_spoilt, 1)

    values = _sorted_columns(tl.where(index < count, values, float("inf")), LOG_ROWS, COLUMNS)
    middle = tl.sum(tl.where(index == count // 2, values, 0), 0, keep_dims=True)
    is_kept = (index >= trim) & (index < count - trim)
    total = tl.sum(tl.where(is_kept, values * SCALE - middle * SCALE, 0), 0, keep_dims=True)
    mean = middle + total * (1 / (SCALE * (count - 2 * trim).to(tl.float64))).to(kind)
    if IS_MIXED:
        mean = centre + mean * (1 / (SCALE * tl.load(sizes + 4 * group + 2).to(tl.float64))).to(
            kind
        )
    tl.store(results + group * width + columns, mean, is_inside)


@triton.jit(do_not_specialize=["groups"])
def weighted_means(
    vectors: tl.tensor,
    lists: tl.tensor,
    sizes: tl.tensor,
    weights: tl.tensor,
    results: tl.tensor,
    groups: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(tl.int64)
    group, columns = program % groups, program // groups * COLUMNS + tl.arange(0, COLUMNS)
    is_inside = columns < width
    centre = tl.load(vectors + tl.load(sizes + 4 * group + 3) * width + columns, is_inside, 0)
    total = tl.zeros((COLUMNS,), tl.float64)
    for j in range(group * ROWS, group * ROWS + tl.load(sizes + 4 * group)):
        row = tl.load(vectors + tl.load(lists + j) * width + columns, is_inside, 0)
        total += tl.load(weights + j) * (row.to(tl.float64) - centre.to(tl.float64))
    mean = centre.to(tl.float64) + total
    tl.store(results + group * width + columns, mean.to(results.dtype.element_ty), is_inside)
