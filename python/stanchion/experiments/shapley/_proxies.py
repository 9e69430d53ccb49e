"""Whether the authors' proxy metrics of a case go with what its reviewers said and did."""

from pathlib import Path

import numpy as np
from scipy import stats

from stanchion.common.files.fields import Row, number_of, text_of, truth_of
from stanchion.common.files.tables import read_table

_KEY = ["instance_id", "dataset", "model", "explanation"]
_METRICS = ("sparsity", "contrastivity", "attribution_sensitivity", "deletion_auc", "insertion_auc")


def proxy_correlations(reviews: Path, proxies: Path) -> dict[str, dict[str, float]]:
    """Of ranks within a data set and model, since the metrics' scales differ between those."""

    def key(row: Row) -> tuple[str | None, ...]:
        return tuple(text_of(row, name) for name in _KEY)

    metrics = {
        key(row): [number_of(row, m) for m in _METRICS] for _, row in read_table(proxies, _KEY)
    }
    rows = [row for _, row in read_table(reviews, _KEY) if key(row) in metrics]
    outcomes = [
        [truth_of(row, "clarity"), truth_of(row, "prediction") == truth_of(row, "label")]
        for row in rows
    ]
    table = np.array([[*metrics[key(r)], *o] for r, o in zip(rows, outcomes, strict=True)], float)
    groups = np.array([str(key(row)[1:3]) for row in rows])
    ranks = np.vstack(
        [stats.zscore(stats.rankdata(table[groups == g], axis=0)) for g in np.unique(groups)]
    )
    found = np.corrcoef(ranks.T)
    return {
        outcome: dict(zip(_METRICS, found[k, : len(_METRICS)].tolist(), strict=True))
        for k, outcome in enumerate(("clarity", "accuracy"), len(_METRICS))
    }
