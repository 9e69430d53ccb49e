"""A report from cached features alone."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import numpy as np

from stanchion._arrays import as_floats
from stanchion.audit.forgetting._features import PROBES
from stanchion.audit.forgetting._report import Report
from stanchion.audit.forgetting._scorer import HEADS, Incremental, Scorer, Scores, column


@dataclass(frozen=True, kw_only=True)
class Snapshot:
    """One checkpoint's outputs for the rows of all tasks. Only probes need `train_features`."""

    test_features: Any
    train_features: Any = None
    predictions: Any = None  # the head's label for each test row


def from_features(
    snapshots: Iterable[Snapshot],
    *,
    test_labels: Any,
    test_tasks: Any,
    train_labels: Any = None,
    train_tasks: Any = None,
    untrained: Snapshot | None = None,
    interfaces: Sequence[str] | None = None,
    incremental: Incremental = "class",
    repeats: int = 3,
    seed: int = 0,
) -> Report:
    """A report from a snapshot after each task. They are read one at a time.

    Args:
        test_tasks, train_tasks: Each row's task, numbered from 0 in the order of training.
        interfaces: As for `Tracker`, but of the heads only "head", which needs `predictions`.
            By default "spectral", with "head" and "probe" if their arrays are given.
    """
    splits = {"test": (test_labels, test_tasks)}
    splits |= {} if train_labels is None else {"train": (train_labels, train_tasks)}
    if interfaces is None:
        first = list(islice(snapshots := iter(snapshots), 1))
        has_head = any(snapshot.predictions is not None for snapshot in first)
        interfaces = ["head"] * has_head + ["probe"] * ("train" in splits) + ["spectral"]
        snapshots = chain(first, snapshots)
    scorer = Scorer(splits, interfaces, incremental, repeats, seed)
    if needs_model := set(scorer.interfaces) & set(HEADS[1:]):
        raise ValueError(f"{min(needs_model)} needs the head itself; use a Tracker")

    def score(snapshot: Snapshot) -> Scores:
        scores, test = {}, scorer.rows["test"]
        if "head" in scorer.interfaces:
            predicted = column("predictions", snapshot.predictions)
            labels = scorer.classes[test.labels]
            if len(predicted) != len(labels) or (predicted.dtype.kind == "U") != (
                labels.dtype.kind == "U"
            ):
                raise ValueError(
                    f"predictions must be {len(labels)} labels like those of test_labels"
                )
            scores["head"] = np.array([test._replace(labels=labels).accuracies(predicted)])
        if set(scorer.interfaces) & set(PROBES) and _are_the_same_rows(snapshot):
            raise ValueError(
                "train_features must not be test_features: a probe would be tested on its own rows"
            )
        return scores | scorer.of_features(snapshot.train_features, snapshot.test_features)

    history: list[Scores] = []
    for snapshot in snapshots:
        if len(history) == scorer.count:
            raise ValueError(
                f"snapshots must be one per task, {scorer.count}; pass an earlier one as untrained"
            )
        history.append(score(snapshot))
    return scorer.report(history, score(untrained) if untrained else None)


def _are_the_same_rows(snapshot: Snapshot) -> bool:
    """Single rows may well coincide, and so do all those of a backbone that has collapsed."""
    if snapshot.train_features is None or snapshot.test_features is None:
        return False
    train = as_floats("train_features", snapshot.train_features)
    test = as_floats("test_features", snapshot.test_features)
    return test.ndim == 2 and np.array_equal(train, test) and bool((test != test[:1]).any())
