"""What search and verification would be like after the switch."""

import re
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from stanchion._options import check_integer, check_number
from stanchion.common.statistics import Estimate, ratio_by_group
from stanchion.serve.embeddings._adapter import Adapter
from stanchion.serve.embeddings._diagnosis import require_related
from stanchion.serve.embeddings._files import open_embeddings
from stanchion.serve.embeddings._search import margins, nearest
from stanchion.serve.embeddings._shards import require_model
from stanchion.serve.embeddings._vectors import (
    Vectors,
    as_labels,
    as_pairs,
    rows_from,
    spread_rows,
    unit_rows,
)

MOST_QUERIES = 100_000
_IMPOSTOR_SCORES, _GENUINE_PER_QUERY = 2 * 10**7, 16

Codes = NDArray[np.int64]


@dataclass(frozen=True)
class Retrieval:
    """Of one kind of query, in the old gallery.

    Attributes:
        rank1: The share of queries whose best match is right; `recall`, with one among the first k.
        tar: The share of right matches that score above `threshold`. None without labels.
        threshold: The cosine that lets `far` of the impostors pass.
    """

    rank1: Estimate
    recall: Estimate
    tar: Estimate | None
    threshold: float


@dataclass(frozen=True)
class Evaluation:
    """The old model's queries, the adapted ones, and the new model's as they are, if they fit.

    Attributes:
        recovery: Adapted Rank-1 over the old model's.
        certified: The share of queries that `Adapter.certify` would certify.
        far: As given, or that of the given threshold.
    """

    old: Retrieval
    adapted: Retrieval
    unadapted: Retrieval | None
    recovery: Estimate
    certified: float
    queries: int
    k: int
    far: float


def evaluate(
    adapter: Adapter,
    new: Any,
    old: Any,
    *,
    labels: ArrayLike | None = None,
    gallery: Any = None,
    gallery_labels: ArrayLike | None = None,
    k: int = 10,
    far: float = 1e-3,
    threshold: float | None = None,
    seed: int = 0,
) -> Evaluation:
    """Searches with queries that both models have embedded, and that the adapter has not seen.

    Args:
        labels: The queries' identities. Without them, the old model's best match counts as right.
        gallery: The old model's embeddings. By default each query searches the others.
        far: The share of impostors that may be accepted.
        threshold: Today's, in place of `far`. `adapted.threshold` is then what it becomes.
    """
    new, old = as_pairs(new, old)
    if len(new) > MOST_QUERIES:
        raise ValueError(f"at most {MOST_QUERIES:,} queries can be evaluated, got {len(new):,}")
    k, far = check_integer("k", k, 1, 1000), check_number("far", far, "(0, 1)")
    kinds = {"old": unit_rows("old", adapter._checked("old", old, "old"))}
    kinds["adapted"] = np.asarray(adapter.transform(new))
    if new.shape == old.shape:
        kinds["unadapted"] = unit_rows("new", new)
    require_related(spread_rows("new", new), spread_rows("old", old))
    is_own = gallery is None
    rows = kinds["old"] if is_own else adapter._checked("gallery", gallery, "old")
    if len(rows) < 2:
        raise ValueError(f"there must be two or more rows to search, got {len(rows)}")
    k = min(k, len(rows) - is_own)
    found = {kind: nearest(queries, rows, k, skip_own=is_own)[0] for kind, queries in kinds.items()}
    if labels is None and gallery_labels is None:
        wanted, held, groups = found["old"][:, 0], np.arange(len(rows)), np.arange(len(new))
    else:
        wanted, held = _codes(labels, len(new), gallery_labels, None if is_own else len(rows))
        groups = wanted
    trials = _Trials(rows, wanted, held, is_own, np.random.default_rng(seed))
    if threshold is not None:
        passing = trials.impostors(kinds["old"]) > check_number("threshold", threshold, "[-1, 1]")
        if not 0 < (far := float(passing.mean())) < 1:
            raise ValueError(
                f"threshold {threshold} lets {far:.0%} of these {len(passing):,} impostors pass, "
                "so it cannot be carried over; use more queries"
            )
    is_known = trials.is_genuine.any(1)  # the others serve as impostors only
    if not is_known.any():
        raise ValueError("no query has a label that another row of the gallery has")

    def estimate(values: Any, over: Any = is_known) -> Estimate:
        return ratio_by_group(values[is_known], over[is_known], groups[is_known], seed=seed)

    hits = {kind: held[matches] == wanted[:, None] for kind, matches in found.items()}
    if not hits["old"][:, 0].any():
        raise ValueError(
            "the old model itself gets no query right; are the labels in the rows' order?"
        )
    if far * trials.impostor_count < 1 - 1e-9:
        raise ValueError(
            f"far must be at least 1 in the {trials.impostor_count:,} impostors, got {far:g}"
        )
    results = {}
    for kind, queries in kinds.items():
        level = float(np.quantile(trials.impostors(queries), 1 - far, method="higher"))
        tar = None if labels is None else estimate(trials.accepted(queries, level))
        results[kind] = Retrieval(
            estimate(hits[kind][:, 0]), estimate(hits[kind].any(1)), tar, level
        )
    room = margins(kinds["adapted"], rows, found["adapted"][:, 0], skip_own=is_own)
    return Evaluation(
        results["old"],
        results["adapted"],
        results.get("unadapted"),
        estimate(hits["adapted"][:, 0], hits["old"][:, 0]),
        float(np.mean(room > adapter._radius(0.95))),
        int(is_known.sum()),
        k,
        far,
    )


def evaluate_files(
    adapter: Adapter,
    new: str | Path,
    old: str | Path,
    *,
    gallery: str | Path | None = None,
    **options: Any,
) -> Evaluation:
    """`evaluate`, with its `options`, on files. Those that name another model are refused."""
    new, old, gallery = Path(new), Path(old), None if gallery is None else Path(gallery)
    if old.samefile(new):
        raise ValueError(f"old and new must be two models' files, got {old} twice")
    require_model(new, adapter.new_model, adapter.old_model)
    for path in filter(None, (old, gallery)):
        require_model(path, adapter.old_model, adapter.new_model)
    news, olds, others = (path and open_embeddings(path).rows for path in (new, old, gallery))
    with rows_from(new=new, old=old, gallery=gallery):
        return evaluate(adapter, news, olds, gallery=others, **options)


def _codes(labels: Any, queries: int, gallery_labels: Any, rows: int | None) -> tuple[Codes, Codes]:
    if labels is None or (gallery_labels is None) != (rows is None):
        raise ValueError("gallery_labels must be given if, and only if, labels and a gallery are")
    own = as_labels("labels", labels, queries)
    others = own if rows is None else as_labels("gallery_labels", gallery_labels, rows)
    if rows is not None:
        own, others = _alike(own, others)
    codes = np.unique(np.concatenate([own, others]), return_inverse=True)[1]
    return codes[:queries], codes[queries:]


def _alike(own: Any, others: Any) -> tuple[Any, Any]:
    """A spreadsheet may have made 5 of 005. Labels that one file tells apart stay apart."""
    spelled = [each.astype(str) for each in (own, others)]
    names = [{label: _plain(label) for label in np.unique(each).tolist()} for each in spelled]
    if all(len({*each.values()}) == len(each) for each in names):
        spelled = [np.array([*map(n.get, s.tolist())]) for n, s in zip(names, spelled, strict=True)]
    if (is_absent := ~np.isin(*spelled)).any():
        warnings.warn(
            f"{is_absent.sum():,} of the {len(own):,} queries have a label that the gallery lacks, "
            f"such as {own[is_absent].tolist()[0]!r}; they serve as impostors only",
            stacklevel=4,
        )
    return spelled[0], spelled[1]


def _plain(label: str) -> str:
    number = re.fullmatch(r"0*(\d+)(\.0+)?", label := label.strip())
    return number[1] if number else label.casefold()


class _Trials:
    """The pairs of a query and a gallery row on which thresholds are tried."""

    def __init__(self, gallery: Any, wanted: Codes, held: Codes, is_own: bool, rng: Any) -> None:
        own = np.arange(len(wanted))[:, None] if is_own else -1
        shuffled = rng.permutation(len(held))
        sampled = np.sort(shuffled[: min(_IMPOSTOR_SCORES // len(wanted), 50_000)])
        self._gallery, self._sample = gallery, unit_rows("gallery", gallery, sampled)
        self._is_impostor = (held[sampled] != wanted[:, None]) & (sampled != own)
        self.impostor_count = int(self._is_impostor.sum())
        if not self.impostor_count:
            raise ValueError("there are no impostors: all rows have the same label")
        by_label = shuffled[held[shuffled].argsort(kind="stable")]
        places = np.searchsorted(held[by_label], wanted)[:, None] + np.arange(_GENUINE_PER_QUERY)
        self._genuine = by_label[np.minimum(places, len(held) - 1)]
        self.is_genuine = (held[self._genuine] == wanted[:, None]) & (self._genuine != own)
        self.is_genuine &= places < len(held)

    def impostors(self, queries: Vectors) -> Vectors:
        return np.asarray((queries @ self._sample.T)[self._is_impostor])

    def accepted(self, queries: Vectors, threshold: float) -> Vectors:
        """For each query, the share of its genuine matches that pass."""
        passed = np.zeros(len(queries))
        for rows, counts in zip(self._genuine.T, self.is_genuine.T, strict=True):
            matches = unit_rows("gallery", self._gallery, rows[counts])
            passed[counts] += np.einsum("ij,ij->i", queries[counts], matches) > threshold
        return np.asarray(passed / np.maximum(self.is_genuine.sum(1), 1))
