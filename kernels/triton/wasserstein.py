"""The cost matrices of ragged clouds, a program per pair."""

import triton
import triton.language as tl


@triton.jit
def fill_costs(
    points: tl.tensor,
    pairs: tl.tensor,
    costs: tl.tensor,
    width: tl.tensor,
    P: tl.constexpr,
    TILE: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """A pair is `Transport::Pair` of kernels/cuda/problems.hpp.

    Costs are sums of squared differences, in float64. Inner products would be faster, but would
    cancel for near-duplicates, and float32's squares could overflow or vanish.
    """
    pair = pairs + 5 * tl.program_id(0).to(tl.int64)
    first_row, rows = tl.load(pair), tl.load(pair + 1)
    first_column, columns = tl.load(pair + 2), tl.load(pair + 3)
    matrix = costs + tl.load(pair + 4)
    for row in range(0, rows, TILE):
        i = row + tl.arange(0, TILE)
        # Points past a cloud's end repeat its last one.
        xs = points + (first_row + tl.minimum(i, rows - 1))[:, None, None] * width
        for column in range(0, columns, TILE):
            j = column + tl.arange(0, TILE)
            ys = points + (first_column + tl.minimum(j, columns - 1))[None, :, None] * width
            sums = tl.zeros((TILE, TILE, DEPTH), tl.float64)
            for first in range(0, width, DEPTH):
                k = first + tl.arange(0, DEPTH)[None, None, :]
                x = tl.load(xs + k, k < width, 0).to(tl.float64)
                y = tl.load(ys + k, k < width, 0).to(tl.float64)
                gaps = x - y
                sums += gaps * gaps
                if points.dtype.element_ty == tl.float64:
                    # So that a square that underflows cannot pass for equal points.
                    sums = tl.where(
                        (gaps != 0) & (sums == 0), tl.full((), 1e-300, tl.float64), sums
                    )
            tile = tl.sum(sums, 2)
            if P == 1:
                tile = tl.sqrt(tile)
            is_inside = (i < rows)[:, None] & (j < columns)[None, :]
            tl.store(matrix + i[:, None] * columns + j[None, :], tile, is_inside)
