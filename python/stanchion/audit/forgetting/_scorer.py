"""The rows' labels and tasks, and the options that the tracker and cached features share."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from stanchion._arrays import HOST, as_floats, require_finite
from stanchion._options import check_choice, check_integer
from stanchion.audit.forgetting._features import (
    BACKBONE,
    MOST_CLUSTERED_ROWS,
    NEIGHBOURS,
    PROBES,
    Rows,
    feature_scores,
)
from stanchion.audit.forgetting._report import Report, Transfer

Incremental = Literal["class", "task"]
Scores = dict[str, Any]  # for each interface, an array of (seeds, tasks)

HEADS = ("head", "head_within_task", "jlt", "jlt_within_task")


class Scorer:
    def __init__(
        self,
        splits: dict[str, tuple[Any, Any]],
        interfaces: Sequence[str],
        incremental: str,
        repeats: int,
        seed: int,
    ) -> None:
        self.interfaces = list(
            dict.fromkeys([interfaces] if isinstance(interfaces, str) else interfaces)
        )
        known = (*HEADS, *PROBES, *BACKBONE)
        if not self.interfaces or not set(self.interfaces) <= set(known):
            raise ValueError(f"interfaces must be some of {', '.join(known)}, got {interfaces!r}")
        check_choice("incremental", incremental, Incremental)
        self.is_by_task, self.seed = incremental == "task", check_integer("seed", seed, 0)
        self.seeds = range(self.seed, self.seed + check_integer("repeats", repeats, 1))
        arrays = {
            name: [
                column(f"{name}_{what}", v)
                for what, v in zip(("labels", "tasks"), pair, strict=True)
            ]
            for name, pair in splits.items()
        }
        self.classes = np.unique(np.concatenate([labels for labels, _ in arrays.values()]))
        self.count, self.rows = len(np.unique(arrays["test"][1])), {}
        for name, (labels, tasks) in arrays.items():
            if len(labels) != len(tasks) or np.unique(tasks).tolist() != list(range(self.count)):
                raise ValueError(
                    f"{name}_tasks must give each label a task's number, from 0 to "
                    f"{self.count - 1}, and use all"
                )
            self.rows[name] = Rows(None, self.classes.searchsorted(labels), tasks.astype(int))
        if not self.is_by_task:
            self._require_own_classes()
        self._require_enough_rows()
        if (
            set(self.interfaces) & set(BACKBONE)
            and (size := len(self.rows["test"].labels)) > MOST_CLUSTERED_ROWS
        ):
            raise ValueError(
                f"at most {MOST_CLUSTERED_ROWS:,} test rows can be clustered, got {size:,}"
            )

    def _require_enough_rows(self) -> None:
        test, names = self.rows["test"], set(self.interfaces)
        pairs, counts = np.unique([test.tasks, test.labels], axis=1, return_counts=True)
        if (
            names & set(BACKBONE)
            and (counts.min() if names & set(NEIGHBOURS) else counts.max()) < 2
        ):
            raise ValueError("each class must have two test rows, for clusters and neighbours")
        classes = np.bincount(pairs[0]).min() if self.is_by_task else len(counts)
        if names & set(PROBES) and classes < 2:
            raise ValueError("a probe needs two classes, in each task if incremental is 'task'")

    def _require_own_classes(self) -> None:
        is_used = np.zeros((len(self.classes), self.count), bool)
        for rows in self.rows.values():
            is_used[rows.labels, rows.tasks] = True
        if len(shared := np.flatnonzero(is_used.sum(1) > 1)):
            first, second = np.flatnonzero(is_used[shared[0]])[:2]
            raise ValueError(
                f"tasks {first} and {second} share the label {self.classes[shared[0]].item()!r}; "
                "give each task labels of its own, or pass incremental='task'"
            )

    def of_features(self, train: Any, test: Any) -> Scores:
        names, rows = [name for name in self.interfaces if name not in HEADS], {}
        for name, features in {
            "test": test,
            **({"train": train} if set(names) & set(PROBES) else {}),
        }.items():
            if features is None or name not in self.rows:
                raise ValueError(
                    f"{name}_features, {name}_labels and {name}_tasks must be given for "
                    f"{', '.join(names)}"
                )
            matrix, count = as_floats(f"{name}_features", features), len(self.rows[name].labels)
            if matrix.ndim != 2 or len(matrix) != count:
                raise ValueError(
                    f"{name}_features must have shape ({count}, width), got {matrix.shape}"
                )
            require_finite(f"{name}_features", matrix)
            rows[name] = self.rows[name]._replace(features=matrix)
        return feature_scores(
            names, rows.get("train"), rows["test"], self.seeds, by_task=self.is_by_task
        )

    def report(self, history: list[Scores], untrained: Scores | None) -> Report:
        if not history:
            raise ValueError("a report needs the scores after at least one task")
        return Report(
            {
                name: Transfer(
                    100 * np.stack([scores[name] for scores in history], axis=1),
                    None if untrained is None else 100 * untrained[name].mean(0),
                )
                for name in history[0]
            }
        )


def column(name: str, values: Any) -> Any:
    array = np.asarray(HOST.place(values) if hasattr(values, "detach") else values)
    array = np.array(array.tolist()) if array.dtype == object else array
    if array.ndim != 1 or not array.size or array.dtype == object or (array != array).any():
        raise ValueError(f"{name} must be a list of numbers or of texts, with none missing")
    return array
