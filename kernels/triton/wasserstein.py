"""The cost matrices of ragged clouds, in float64, a program for each strip of a pair's rows."""

import triton
import triton.language as tl


@triton.jit
def _by_differences(
    x: tl.tensor, ys: tl.tensor, width: tl.tensor, TILE: tl.constexpr, DEPTH: tl.constexpr
) -> tl.tensor:
    """From one point to a tile's points, which stand in columns."""
    sums = tl.zeros((DEPTH, TILE), tl.float64)
    for first in range(0, width, DEPTH):
        k = first + tl.arange(0, DEPTH)[:, None]
        gaps = tl.load(x + k, k < width, 0).to(tl.float64) - tl.load(ys + k, k < width, 0)
        sums += gaps * gaps
        if x.dtype.element_ty == tl.float64:
            # So that a square that underflows cannot pass for equal points.
            sums = tl.where((gaps != 0) & (sums == 0), tl.full((), 1e-300, tl.float64), sums)
    return tl.sum(sums, 0)


@triton.jit(do_not_specialize=["strips"])
def fill_costs(
    points: tl.tensor,
    squares: tl.tensor,
    pairs: tl.tensor,
    costs: tl.tensor,
    width: tl.tensor,
    strips: tl.tensor,
    P: tl.constexpr,
    TILE: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """A pair is `Transport::Pair` of kernels/cuda/problems.hpp, and `squares` are squared norms.

    ‖x‖² + ‖y‖² − 2xy runs on tensor cores, and is off by at most (width + 4)·2⁻⁵² of the first
    two terms. A row in which that could be too much of a cost is summed again, from differences.
    """
    ACCURACY: tl.constexpr = 1e-10 if points.dtype.element_ty == tl.float64 else 1e-8
    program = tl.program_id(0).to(tl.int64)
    pair, row = pairs + 5 * (program // strips), program % strips * TILE
    first_row, rows = tl.load(pair), tl.load(pair + 1)
    first_column, columns = tl.load(pair + 2), tl.load(pair + 3)
    matrix, lanes = costs + tl.load(pair + 4), tl.arange(0, TILE)
    i = row + lanes
    own = first_row + tl.minimum(i, rows - 1)  # points past a cloud's end repeat its last one
    xs = points + own[:, None] * width
    for column in range(0, tl.where(row < rows, columns, 0), TILE):
        j = column + lanes
        other = first_column + tl.minimum(j, columns - 1)
        ys = points + other[None, :] * width
        products = tl.zeros((TILE, TILE), tl.float64)
        for first in range(0, width, DEPTH):
            k = first + tl.arange(0, DEPTH)
            x = tl.load(xs + k[None, :], k[None, :] < width, 0).to(tl.float64)
            y = tl.load(ys + k[:, None], k[:, None] < width, 0).to(tl.float64)
            products = tl.dot(x, y, products, input_precision="ieee", out_dtype=tl.float64)
        norms = tl.load(squares + own)[:, None] + tl.load(squares + other)[None, :]
        tile = norms - 2 * products
        is_in_range = (norms > tl.full((), 1e-250, tl.float64)) & (
            norms < tl.full((), 1e300, tl.float64)
        )
        is_sure = is_in_range & (tile > norms * (width + 4) * (2.0**-52 / ACCURACY))
        is_inside = (i < rows)[:, None] & (j < columns)[None, :]
        is_due = tl.max((is_inside & ~is_sure).to(tl.int32), 1) != 0
        due = tl.min(tl.where(is_due, lanes, TILE))
        while due < TILE:
            exact = _by_differences(
                points + (first_row + row + due) * width, ys, width, TILE, DEPTH
            )
            tile = tl.where(lanes[:, None] == due, exact[None, :], tile)
            due = tl.min(tl.where(is_due & (lanes > due), lanes, TILE))
        if P == 1:
            tile = tl.sqrt(tile)
        tl.store(matrix + i[:, None] * columns + j[None, :], tile, is_inside)
