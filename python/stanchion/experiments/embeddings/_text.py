"""A gallery of sentences, searched with another model's embeddings of their paraphrases."""

import warnings
from dataclasses import asdict
from typing import Any

import numpy as np

from stanchion.experiments._outcome import Setup
from stanchion.experiments.embeddings._faces import PLAIN, RIDGE
from stanchion.experiments.embeddings._sentences import OLD, Embedded, embed_all
from stanchion.serve.embeddings import Adapter, evaluate

DEFAULT = "default"
_MIGRATED = (0, 0.1, 0.5, 0.9, 1)
_COUNTS = (250, 500, 1000, 2000)
_UNREPORTED = 416  # the candidates, and how to choose among them, were designed on these queries
_PLAIN: dict[str, Any] = {"center": False, "identity_prior": False, "whiten": False}
_METHODS: dict[str, dict[str, Any]] = {
    DEFAULT: {},
    PLAIN: _PLAIN | {"residual": None},
    RIDGE: _PLAIN | {"residual": "ridge"},
}


def measure(setup: Setup, name: str) -> dict[str, Any]:
    old, new = embed_all(setup, OLD), embed_all(setup, name)
    labels, reported = np.arange(len(old.gallery)), slice(_UNREPORTED, None)

    def scored(adapter: Adapter, queries: Any) -> dict[str, Any]:
        result = evaluate(
            adapter,
            queries[reported],
            old.queries[reported],
            labels=labels[reported],
            gallery=old.gallery,
            gallery_labels=labels,
        )
        rigidity = adapter.rigidity_ and asdict(adapter.rigidity_)
        return asdict(result) | {"choice": adapter.choice_, "rigidity": rigidity}

    counts = [*(count for count in _COUNTS if count < len(old.calibration)), len(old.calibration)]
    with warnings.catch_warnings(action="ignore"):  # of too few pairs, which is the point
        curves = {
            method: [
                scored(
                    Adapter(**options).fit(new.calibration[:n], old.calibration[:n]), new.queries
                )
                for n in counts
            ]
            for method, options in _METHODS.items()
        }
    # Whitening changes the measure of likeness too, which may help the old model by itself.
    whitened = Adapter(center=True, identity_prior=False, whiten=True, residual=None)
    found = (new.queries[reported] @ new.gallery.T).argmax(1)
    return {
        "pairs": counts,
        "curves": curves,
        "old_whitened": scored(whitened.fit(old.calibration, old.calibration), old.queries),
        "migration": _migration(old, new),
        "rank1_after_embedding_anew": float(np.mean(found == labels[reported])),
    }


def _migration(old: Embedded, new: Embedded) -> dict[str, Any]:
    """Rank-1 of queries whose match is still old, and of the others, in 20 mixed galleries."""
    adapter = Adapter().fit(new.calibration, old.calibration)
    queries, wanted = adapter.transform(new.queries[_UNREPORTED:]), np.arange(len(old.gallery))
    draws, wanted = np.random.default_rng(0).random((20, len(wanted))), wanted[_UNREPORTED:]
    before, found = queries @ old.gallery.T, dict[str, Any]()
    for name, documents in {"as documents": True, "as queries": False}.items():
        after = queries @ adapter.transform(new.gallery, documents=documents).T
        for share in _MIGRATED:
            hits = np.array([np.where(d < share, after, before).argmax(1) == wanted for d in draws])
            is_new = draws[:, wanted] < share
            parts = {"all": hits, "old": hits[~is_new], "new": hits[is_new]}
            found[f"{name}, {share:.0%}"] = {k: v.mean() for k, v in parts.items() if v.size}
    return found
