"""All that a fit needs of its pairs, in bounded memory: their moments, and a sample."""

import hashlib
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from stanchion import _cpu
from stanchion._arrays import HOST, Placement
from stanchion.common.progress import track
from stanchion.serve.embeddings._vectors import Vectors, log_lengths, one_ahead, spans, unit_rows

FEWEST_TO_HOLD_OUT = 30
_MOST_HELD_OUT, _MOST_SAMPLED = 2000, 10_000


@dataclass(frozen=True)
class Moments:
    """Sums over the pairs of a new embedding x and an old one y. They are always on the host."""

    count: int
    x: Vectors
    y: Vectors
    xx: Vectors
    xy: Vectors
    yy: Vectors
    work: Placement = HOST  # where products and decompositions are made

    @classmethod
    def of(cls, x: Vectors, y: Vectors, work: Placement) -> Self:
        if work.is_gpu:  # in float64, which no setting turns into TF32
            a, b = (work.place(rows).double() for rows in (x, y))
            xx, xy, yy = map(HOST.place, (a.T @ a, a.T @ b, b.T @ b))
        else:
            xx, xy, yy = map(_cpu.cross_product, (x, x, y), (x, y, y))
        ones = np.ones((len(x), 1), np.float32)
        (sum_x,), (sum_y,) = _cpu.cross_product(ones, x), _cpu.cross_product(ones, y)
        return cls(len(x), sum_x, sum_y, xx, xy, yy, work)

    def plus(self, other: Self, sign: int = 1) -> Self:
        names = "count", "x", "y", "xx", "xy", "yy"
        return replace(self, **{k: getattr(self, k) + sign * getattr(other, k) for k in names})

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"work": HOST}  # a pickle may be opened where there is no GPU

    def centred(self) -> Self:
        x, y, n = self.x, self.y, self.count
        shares = np.outer(x, x / n), np.outer(x, y / n), np.outer(y, y / n)
        return self.plus(type(self)(0, x, y, *shares), -1)


@dataclass(frozen=True)
class Pairs:
    """The sample has the pairs with the lowest hashes, whatever their order and their chunks.

    The upper half of a hash is that of the pair's group, so that groups stay together.
    """

    moments: Moments
    hashes: NDArray[np.uint64]  # of the sample, rising
    copies: NDArray[np.int64]  # how often each was seen
    new: Vectors
    old: Vectors
    log_lengths: Vectors  # of the new and the old vector, before they were scaled

    @classmethod
    def read(
        cls,
        new: NDArray[Any],
        old: NDArray[Any],
        groups: NDArray[Any] | None,
        earlier: Self | None,
        seed: int,
        progress: bool,
        work: Placement,
    ) -> Self:
        widths = new.shape[1], old.shape[1]
        factors: Any = np.random.default_rng(seed).integers(2**64, size=sum(widths), dtype="u8") | 1

        def read_block(span: slice) -> tuple[Vectors, Vectors, Any]:
            x, y = unit_rows("new", new, span), unit_rows("old", old, span)
            hashes = _hashes(x, factors[: widths[0]]) + _hashes(y, factors[widths[0] :])
            if groups is not None:
                hashes = _group_hashes(groups[span], seed) << 32 | hashes >> 32
            return x, y, hashes

        parts, moments = list(spans(len(new), max(widths))), None
        hashes, copies, rows = np.zeros(0, np.uint64), np.zeros(0, np.int64), np.zeros(0, np.int64)
        shown = track(parts, "Reading", unit="block", progress=progress)
        for span, (x, y, own) in zip(shown, one_ahead(read_block, parts), strict=True):
            block = Moments.of(x, y, work)
            moments = block.plus(moments) if moments else block
            hashes, rows = np.r_[hashes, own], np.r_[rows, span.start : span.stop]
            first, copies = _lowest(hashes, np.r_[copies, np.ones(len(own))])
            hashes, rows = hashes[first], rows[first]
        assert moments is not None  # `as_rows` refuses an empty input
        x, y = unit_rows("new", new, rows), unit_rows("old", old, rows)
        lengths = np.c_[log_lengths(new[rows], x), log_lengths(old[rows], y)]
        pairs = cls(moments, hashes, copies, x, y, lengths)
        return earlier.plus(pairs) if earlier else pairs

    def plus(self, other: Self) -> Self:
        is_full = len(self.hashes) == _MOST_SAMPLED
        wanted = other.hashes <= self.hashes[-1] if is_full else slice(None)
        parts = {
            name: np.concatenate([getattr(self, name), getattr(other, name)[wanted]])
            for name in ("hashes", "copies", "new", "old", "log_lengths")
        }
        first, copies = _lowest(parts["hashes"], parts.pop("copies"))
        sample = {name: part[first] for name, part in parts.items()}
        return type(self)(other.moments.plus(self.moments), copies=copies, **sample)

    @property
    def held_out(self) -> int:
        """So many of the sample, from its start: two or more whole groups, or none."""
        count, ends = len(self.hashes), np.flatnonzero(np.diff(self.hashes >> 32)) + 1
        fitting = ends[ends <= min(count // 5, _MOST_HELD_OUT)]
        return int(fitting[-1]) if len(fitting) > 1 and count >= FEWEST_TO_HOLD_OUT else 0

    @cached_property
    def training_moments(self) -> Moments:
        """Without the held-out pairs, or any copy of them."""
        copies = self.copies[: self.held_out, None]
        x, y = (rows[: self.held_out].astype(np.float64) for rows in (self.new, self.old))
        cx, cy = copies * x, copies * y
        held = Moments(int(copies.sum()), cx.sum(0), cy.sum(0), cx.T @ x, cx.T @ y, cy.T @ y)
        return self.moments.plus(held, -1)


def _lowest(hashes: NDArray[np.uint64], copies: NDArray[Any]) -> tuple[Any, NDArray[np.int64]]:
    """Where each of the sample's hashes first stands, and the sum of its copies."""
    _, first, group = np.unique(hashes, return_index=True, return_inverse=True)
    return first[:_MOST_SAMPLED], np.bincount(group, copies)[:_MOST_SAMPLED].astype(np.int64)


def _group_hashes(groups: NDArray[Any], seed: int) -> Any:
    digests = (
        hashlib.blake2s(ascii((seed, str(g))).encode(), digest_size=4) for g in groups.tolist()
    )
    return np.frombuffer(b"".join(digest.digest() for digest in digests), "<u4").astype(np.uint64)


def _hashes(rows: Vectors, factors: NDArray[np.uint64]) -> Any:
    return np.einsum("ij,j->i", rows.view(np.uint32), factors)
