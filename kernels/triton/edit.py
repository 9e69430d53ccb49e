"""Bierman's update of the factored inverse, by rows. docs/edit.md explains the matrix.

An edit turns each row u of the matrix into u − c·(the sum of u·v over earlier columns).
"""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["number"])
def sweep(
    matrix: tl.tensor,
    progress: tl.tensor,
    c: tl.tensor,
    v: tl.tensor,
    key: tl.tensor,
    products: tl.tensor,
    number: tl.tensor,
    features: tl.tensor,
    columns: tl.tensor,
    STRIP: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Makes edit `number` in a strip of rows, and multiplies the strip by the next key.

    `progress` holds each strip's latest edit, so that none is made twice, whenever the host is
    interrupted. The matrix is padded to whole strips and tiles.
    """
    kind: tl.constexpr = matrix.dtype.element_ty
    strip = tl.program_id(0).to(tl.int64)
    rows, place = strip * STRIP + tl.arange(0, STRIP), tl.arange(0, TILE)
    is_due = tl.load(progress + strip) != number
    entries = tl.load(key + rows, rows < features, 0).to(kind)[:, None]
    previous = tl.broadcast_to(tl.maximum(place - 1, 0)[None, :], (STRIP, TILE))
    carried = tl.zeros((STRIP, 1), kind)
    for first in range(strip * STRIP // TILE * TILE, columns, TILE):
        j = tl.multiple_of(first, TILE) + place
        at = matrix + rows[:, None] * columns + j[None, :]
        u = tl.load(at)
        if is_due:
            factors = tl.load(c + j)[None, :]
            if first < features:
                terms = u * tl.load(v + j)[None, :]
                # Shifted. Subtracting each column's own term would cancel under a weak regularizer.
                earlier = tl.where(
                    place[None, :] > 0, tl.gather(tl.cumsum(terms, 1), previous, 1), 0
                )
                u -= factors * (carried + earlier)
                carried += tl.sum(terms, 1, keep_dims=True)
            else:
                u -= factors * carried
            tl.store(at, u)
        tl.store(products + strip * columns + j, tl.sum(entries * u, 0))
    tl.debug_barrier()  # every thread has read the progress
    tl.store(progress + strip, number)


@triton.jit
def plan(
    products: tl.tensor,
    target: tl.tensor,
    diagonal: tl.tensor,
    next_diagonal: tl.tensor,
    c: tl.tensor,
    v: tl.tensor,
    summary: tl.tensor,
    weight: tl.tensor,
    features: tl.tensor,
    outputs: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """One program. From a key's products, c and v; and for the host to judge, a, Σ|c| and Σ|v|."""
    place = tl.arange(0, BLOCK)
    a = tl.zeros((), tl.float64) + weight
    c_sizes, v_sizes = tl.zeros((BLOCK,), tl.float64), tl.zeros((BLOCK,), tl.float64)
    for first in range(0, features + outputs, BLOCK):
        j = first + place
        is_inside, is_factor = j < features + outputs, j < features
        f = tl.load(products + j, is_inside, 0)
        f -= tl.load(target + (j - features), is_inside & (j >= features), 0)
        s = tl.load(diagonal + j, is_factor, 0)
        after = a + tl.cumsum(s * f * f, 0)
        before = tl.where(place > 0, tl.gather(after, tl.maximum(place - 1, 0), 0), a)
        tl.store(c + j, (f / before).to(c.dtype.element_ty), is_inside)
        tl.store(v + j, (s * f).to(v.dtype.element_ty), is_inside)
        tl.store(next_diagonal + j, s * (before / after), is_factor)
        c_sizes += tl.abs(f / before)
        v_sizes += tl.abs(s * f)
        a = tl.sum(tl.where(place == BLOCK - 1, after, 0), 0)
    tl.store(summary, a)
    tl.store(summary + 1, tl.sum(c_sizes, 0))
    tl.store(summary + 2, tl.sum(v_sizes, 0))
