"""Agreement of grades with experts' labels."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from stanchion._arrays import Floats
from stanchion.common.files.fields import is_absent
from stanchion.common.statistics import Estimate, percentile_interval, resampled_counts


@dataclass(frozen=True)
class Agreement:
    """With bootstrap intervals over questions. What is undefined is NaN."""

    kappa: Estimate  # quadratic weighted; Cohen's own on a scale of two levels
    spearman: Estimate
    exact: Estimate
    pairs: int
    missing: int  # pairs without a grade or without a label


def agreement(
    grades: Sequence[Any],
    labels: Sequence[Any],
    *,
    scale: Sequence[Hashable],
    questions: Sequence[Hashable] | None = None,
    seed: int = 0,
) -> Agreement:
    """`scale` lists every level in order, used or not. A question's pairs are drawn together.

    >>> round(agreement([1, 2, 4, 4], [2, 1, 4, 2], scale=[1, 2, 3, 4]).kappa.value, 2)
    0.52
    """
    places = {level: k for k, level in enumerate(scale)}
    if not 2 <= len(places) == len(scale) <= 100:
        raise ValueError(f"scale must list 2 to 100 different levels, got {scale!r}")
    questions = range(len(grades)) if questions is None else questions
    if not len(grades) == len(labels) == len(questions):
        raise ValueError("grades, labels and questions must be equally long")
    numbers: dict[Hashable, int] = {}
    owners, cells = [], []
    for grade, label, question in zip(grades, labels, questions, strict=True):
        if not (is_absent(grade) or is_absent(label)):
            if grade not in places or label not in places:
                raise ValueError(f"levels must be from {list(scale)}, got {grade!r} and {label!r}")
            owners.append(numbers.setdefault(question, len(numbers)))
            cells.append(places[grade] * len(places) + places[label])
    if not cells:
        raise ValueError("no row has both a grade and a label")
    owner_of = np.array(owners)

    def measures(counts: Any) -> list[float]:
        joint = np.bincount(cells, counts[owner_of], len(places) ** 2).reshape(len(places), -1)
        return _measures(joint / joint.sum())

    kappa, spearman, exact = (
        percentile_interval(values[0], values[1:])
        for values in np.transpose([*map(measures, resampled_counts(len(numbers), seed))])
    )
    return Agreement(kappa, spearman, exact, len(cells), len(grades) - len(cells))


def _measures(joint: Floats) -> list[float]:
    """From the joint table, since a bootstrap's draw only reweighs it."""
    rows, columns, levels = joint.sum(1), joint.sum(0), np.arange(len(joint))
    distances = (levels[:, None] - levels) ** 2
    expected = rows @ distances @ columns
    first, second = (margin.cumsum() - margin / 2 - 0.5 for margin in (rows, columns))  # mid-ranks
    spread = np.sqrt((rows @ first**2) * (columns @ second**2))
    return [
        1 - (joint * distances).sum() / expected if expected else np.nan,
        first @ joint @ second / spread if spread > 1e-12 else np.nan,
        joint.trace(),
    ]
