"""A faiss index that takes the new model's vectors. Whoever has an index has faiss installed."""

from collections.abc import Callable
from typing import Any

import faiss
import numpy as np

from stanchion.serve.embeddings._documents import UNIT, Lengths
from stanchion.serve.embeddings._vectors import Vectors

_PROBES = 32


class _Adapted(faiss.IndexPreTransform):
    """Its chain of transforms is for queries, so documents go past it."""

    _as_documents: Any = None
    _gallery: Any = None

    def add(self, x: Any) -> None:
        self._gallery.add(self._as_documents(x))
        self.ntotal = self._gallery.ntotal

    def add_with_ids(self, x: Any, ids: Any) -> None:
        self._gallery.add_with_ids(self._as_documents(x), ids)
        self.ntotal = self._gallery.ntotal


def adapted_index(
    index: Any,
    matrix: Vectors,
    offset: Vectors,
    fitted: Lengths | None,
    as_documents: Callable[[Any], Vectors],
) -> Any:
    index = _unwrapped(index, matrix)
    if index.d != len(offset):
        raise ValueError(f"index must have the old model's width, {len(offset)}, got {index.d}")
    lengths, unit = _lengths_in(index, fitted), faiss.NormalizationTransform
    chain = [unit(len(matrix)), _linear(matrix, offset), unit(index.d)]
    # A query's length changes no ranking by inner product, and so stays 1 there.
    if index.metric_type != faiss.METRIC_INNER_PRODUCT and not lengths.are_unit:
        if lengths.ratio is None:
            chain.append(_linear(lengths.usual * np.eye(index.d), 0 * offset))
        else:
            chain = [_linear(lengths.ratio * matrix, lengths.usual * offset)]
    adapted = _Adapted(chain.pop(), index)
    for transform in reversed(chain):
        adapted.prepend_transform(transform)
    adapted._gallery, adapted._as_documents = index, lambda x: as_documents(x) * lengths(x)
    return adapted


def _unwrapped(index: Any, matrix: Vectors) -> Any:
    """The gallery of an index that has this map already, as one that was read from a file has."""
    if not isinstance(index, faiss.IndexPreTransform):
        return index
    steps = map(index.chain.at, range(index.chain.size()))
    if not any(_is_multiple(faiss.downcast_VectorTransform(step), matrix) for step in steps):
        return index
    gallery: Any = faiss.downcast_index(index.index)
    gallery.referenced_objects = [index]  # which owns its memory
    return gallery


def _is_multiple(step: Any, matrix: Vectors) -> bool:
    if type(step) is not faiss.LinearTransform or (step.d_in, step.d_out) != matrix.shape:
        return False
    theirs, ours = (a / np.linalg.norm(a) for a in (faiss.vector_to_array(step.A), matrix.T))
    return bool(np.allclose(theirs, ours.ravel(), atol=1e-6))


def _linear(matrix: Any, offset: Any) -> Any:
    linear = faiss.LinearTransform(len(matrix), len(offset), True)
    faiss.copy_array_to_vector(np.asarray(matrix.T.ravel(), np.float32), linear.A)
    faiss.copy_array_to_vector(np.asarray(offset, np.float32), linear.b)
    linear.is_trained = True
    return linear


def _lengths_in(index: Any, fitted: Lengths | None) -> Lengths:
    """The vectors may have been scaled before they were indexed, or the pairs before the fit."""
    is_by_product = index.metric_type == faiss.METRIC_INNER_PRODUCT
    if not len(found := _some_lengths(index)):
        if fitted is None and index.ntotal and not is_by_product:
            raise ValueError("this adapter has no record of the old model's lengths; fit it again")
        return UNIT if fitted is None or (is_by_product and not index.ntotal) else fitted
    usual = float(np.median(found))
    if np.allclose(found, 1, atol=0.01):
        return UNIT
    if fitted and 0.6 * fitted.shortest < usual < 1.2 * fitted.longest:
        return fitted
    if 0.6 < usual < 1.1 and np.ptp(found) < 0.5:  # quantising shortens unit vectors
        return UNIT
    if is_by_product:
        return Lengths(usual, usual, usual, None)
    known = f"those of the pairs {fitted.usual:.3g}" if fitted else "the adapter knows no lengths"
    raise ValueError(
        f"the index's vectors have lengths of about {usual:.3g}, and {known}; fit the adapter on "
        "old vectors as they were indexed"
    )


def _some_lengths(index: Any) -> Any:
    """Of what random queries find; none if the index cannot give its vectors back."""
    while isinstance(index, faiss.IndexIDMap):
        index = faiss.downcast_index(index.index)
    if not index.ntotal:
        return []
    probes = np.random.default_rng(0).standard_normal((_PROBES, index.d), np.float32)
    try:
        _, rows, vectors = index.search_and_reconstruct(probes, 4)
    except RuntimeError:
        return []
    return np.linalg.norm(vectors[rows >= 0], axis=1)
