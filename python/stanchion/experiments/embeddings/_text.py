"""A gallery of sentences, searched with another model's embeddings of their paraphrases."""

import warnings
from dataclasses import asdict
from typing import Any

import numpy as np

from stanchion.experiments._outcome import Setup
from stanchion.experiments.embeddings._faces import PLAIN, RIDGE
from stanchion.experiments.embeddings._sentences import OLD, embed_all
from stanchion.serve.embeddings import Adapter, evaluate

DEFAULT = "default"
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
        "rank1_after_embedding_anew": float(np.mean(found == labels[reported])),
    }
