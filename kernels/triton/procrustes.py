"""Batched cross-covariances, in float64."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["rows", "parts"])
def cross_covariances(
    source: tl.tensor,
    target: tl.tensor,
    products: tl.tensor,
    rows: tl.tensor,
    parts: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    PART_ROWS: tl.constexpr,
    TILE: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """A program fills a tile of `products`, (problems, parts, a, b), from one part of the rows."""
    program, across = tl.program_id(0).to(tl.int64), tl.cdiv(b, TILE)
    tiles = tl.cdiv(a, TILE) * across
    matrix, tile = program // tiles, program % tiles
    i = tile // across * TILE + tl.arange(0, TILE)
    j = tile % across * TILE + tl.arange(0, TILE)
    start = matrix // parts * rows + matrix % parts * PART_ROWS
    end = tl.minimum(start + PART_ROWS, (matrix // parts + 1) * rows)
    total = tl.zeros((TILE, TILE), tl.float64)
    for first in range(start, end, DEPTH):
        k = first + tl.arange(0, DEPTH).to(tl.int64)
        x = tl.load(source + k[None, :] * a + i[:, None], (k < end)[None, :] & (i < a)[:, None], 0)
        y = tl.load(target + k[:, None] * b + j[None, :], (k < end)[:, None] & (j < b)[None, :], 0)
        total = tl.dot(
            x.to(tl.float64), y.to(tl.float64), total, input_precision="ieee", out_dtype=tl.float64
        )
    at = (matrix * a + i[:, None]) * b + j[None, :]
    tl.store(products + at, total, (i < a)[:, None] & (j < b)[None, :])
