"""Exact search of a gallery that may not fit in memory."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stanchion.serve.embeddings._vectors import Vectors, spans, unit_rows

_QUERIES_AT_ONCE = 1024


def nearest(
    queries: Vectors, gallery: NDArray[Any], k: int, *, skip_own: bool = False
) -> tuple[NDArray[np.int64], Vectors]:
    """The rows of each query's k best matches, from the best, and their cosines.

    With `skip_own`, query i may not match row i.
    """
    rows = np.zeros((len(queries), k), np.int64)
    best = np.full((len(queries), k), -np.inf, np.float32)
    for span, block, part in _tiles(queries, gallery):
        scores = queries[part] @ block.T
        if skip_own:
            scores[_own_places(span, part)] = -np.inf
        # Few beat the k-th best of the blocks before, and ties go to the earlier row.
        floor = best[part, -1:]
        if span.start == 0 and len(block) > k:
            floor = np.nextafter(np.partition(scores, -k)[:, -k, None], np.float32(-np.inf))
        query, column = np.nonzero(scores > floor)
        owners = np.r_[np.arange(len(scores)).repeat(k), query]
        values = np.r_[best[part].ravel(), scores[query, column]]
        order = np.lexsort((-values, owners))
        top = order[np.searchsorted(owners[order], np.arange(len(scores)))[:, None] + np.arange(k)]
        rows[part], best[part] = np.r_[rows[part].ravel(), span.start + column][top], values[top]
    return rows, best


def margins(
    queries: Vectors, gallery: NDArray[Any], matches: NDArray[np.int64], *, skip_own: bool = False
) -> Vectors:
    """How far each query can move before another row beats its match. Copies of it do not count."""
    tops = unit_rows("gallery", gallery, matches).astype(np.float64)
    least = np.full(len(queries), np.inf)
    for span, narrow, part in _tiles(queries, gallery):
        block, moving, top = narrow.astype(np.float64), queries[part].astype(np.float64), tops[part]
        leads = np.einsum("ij,ij->i", moving, top)[:, None] - moving @ block.T
        squares = np.square(top).sum(1)[:, None] + np.square(block).sum(1) - 2 * top @ block.T
        is_copy = squares < 1e-12
        if skip_own:
            is_copy[_own_places(span, part)] = True
        leads /= np.sqrt(np.where(is_copy, 1, squares))
        least[part] = np.minimum(least[part], np.where(is_copy, np.inf, leads).min(1))
    return np.asarray(np.maximum(least, 0))


def _own_places(span: slice, part: slice) -> tuple[Any, Any]:
    shared = np.arange(max(span.start, part.start), min(span.stop, part.stop))
    return shared - part.start, shared - span.start


def _tiles(queries: Vectors, gallery: NDArray[Any]) -> Iterator[tuple[slice, Vectors, slice]]:
    for span in spans(len(gallery), max(gallery.shape[1], _QUERIES_AT_ONCE)):
        block = unit_rows("gallery", gallery, span)
        for first in range(0, len(queries), _QUERIES_AT_ONCE):
            yield span, block, slice(first, min(first + _QUERIES_AT_ONCE, len(queries)))
