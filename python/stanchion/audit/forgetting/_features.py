"""The interfaces that need nothing but features: probes, clusters and neighbours."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler, normalize
from torch.nn.functional import cross_entropy

from stanchion.audit.forgetting._clusters import ALGORITHMS, cluster_scores
from stanchion.common.training import descend, seeded

MOST_CLUSTERED_ROWS = 50_000  # Ward's memory is their square


class Rows(NamedTuple):
    features: Any
    labels: Any  # from 0
    tasks: Any

    def at(self, rows: Any) -> Self:
        return type(self)(*(array[rows] for array in self))

    def accuracies(self, predicted: Any) -> list[float]:
        return [
            float(np.mean((predicted == self.labels)[self.tasks == k]))
            for k in np.unique(self.tasks)
        ]


def _probe(train: Rows, test: Rows, _: int) -> Any:
    model = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))
    return model.fit(train.features, train.labels).predict(test.features)


def _paper_probe(train: Rows, test: Rows, seed: int) -> Any:
    classes, labels = np.unique(train.labels, return_inverse=True)
    x, y = torch.as_tensor(train.features).float(), torch.as_tensor(labels)
    with seeded(seed):
        head = torch.nn.Linear(x.shape[1], len(classes), bias=False)
    options: dict[str, Any] = {"epochs": 20, "batch_size": 128, "rate": 1e-3, "seed": seed}
    descend(
        head.parameters(), lambda rows: cross_entropy(head(x[rows]), y[rows]), len(x), **options
    )
    return classes[(test.features @ head.weight.detach().numpy().T).argmax(1)]


def _class_mean(known: Rows, asked: Rows) -> Any:
    classes, unit = np.unique(known.labels), normalize(known.features)
    means = normalize([unit[known.labels == label].mean(0) for label in classes])
    return classes[(asked.features @ means.T).argmax(1)]


def _neighbours(count: int, known: Rows, asked: Rows) -> Any:
    model = KNeighborsClassifier(min(count, len(known.labels)), metric="cosine")
    return model.fit(known.features, known.labels).predict(asked.features)


PROBES: dict[str, Callable[[Rows, Rows, int], Any]] = {"probe": _probe, "paper_probe": _paper_probe}
NEIGHBOURS: dict[str, Callable[[Rows, Rows], Any]] = {
    "class_mean": _class_mean,
    "1nn": partial(_neighbours, 1),
    "10nn": partial(_neighbours, 10),
}
BACKBONE = (*ALGORITHMS, *NEIGHBOURS)
_UNSEEDED = ("probe", "ward")


def feature_scores(
    interfaces: Sequence[str], train: Rows | None, test: Rows, seeds: range, *, by_task: bool
) -> dict[str, Any]:
    """For each interface and metric, an array of (seeds, tasks)."""
    groups = [(train, test)]
    if by_task:
        tasks = np.unique(test.tasks)
        groups = [(train and train.at(train.tasks == k), test.at(test.tasks == k)) for k in tasks]
    found: dict[str, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    for name in interfaces:
        for seed in seeds[:1] if name in _UNSEEDED else seeds:
            for group in groups:
                for suffix, scores in _scores(name, *group, seed):
                    found[name + suffix][seed] += scores
    return {name: np.array(list(runs.values())) for name, runs in found.items()}


def _scores(
    name: str, train: Rows | None, test: Rows, seed: int
) -> Iterator[tuple[str, list[float]]]:
    if name in ALGORITHMS:
        clusters = ALGORITHMS[name](test.features, len(np.unique(test.labels)), seed)
        yield from cluster_scores(test.labels, clusters, test.tasks).items()
    elif name in PROBES and train is not None:
        yield "", test.accuracies(PROBES[name](train, test, seed))
    else:
        strata = test.labels * (test.tasks.max() + 1) + test.tasks
        halves = train_test_split(
            np.arange(len(strata)), test_size=0.5, stratify=strata, random_state=seed
        )
        known, asked = map(test.at, halves)
        yield "", asked.accuracies(NEIGHBOURS[name](known, asked))
