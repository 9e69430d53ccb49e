"""Scores of a live model after each task."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from stanchion.audit.forgetting._features import PROBES
from stanchion.audit.forgetting._heads import Tuning, hits, tuned_copy
from stanchion.audit.forgetting._learners import Classifier, LanguageModel, Learner, Readout
from stanchion.audit.forgetting._report import Report
from stanchion.audit.forgetting._scorer import HEADS, Incremental, Scorer, Scores, column
from stanchion.common.disjoint import digest_of, require_disjoint
from stanchion.common.files.stored import load_state, save_state

_KIND, _FORMAT_VERSION = "forgetting tracker", 1


@dataclass(frozen=True)
class Task:
    """Inputs are anything that has a length and can be sliced."""

    train_inputs: Any
    train_labels: Any
    test_inputs: Any
    test_labels: Any


class Tracker:
    """Scores every task after each is trained. It changes neither the model nor any random state.

    Args:
        tasks: All of them, in the order of training.
        interfaces: Any of "head", "head_within_task", "jlt" and "jlt_within_task"; the probes
            "probe" and "paper_probe"; the clusterings "spectral", "kmeans", "mixture", "ward" and
            "deep"; and "class_mean", "1nn" and "10nn".
        incremental: With "class", no two tasks may share a label. With "task", a row's task is
            known, and each task is scored on its own.
        tuning: For JLT, which tunes a copy of the head.
        repeats: How many seeds a random interface is run with.
        path: A file for the scores so far, from which a restarted training goes on.
    """

    def __init__(
        self,
        learner: Learner,
        tasks: Sequence[Task],
        *,
        interfaces: Sequence[str] = ("head", "probe", "spectral"),
        incremental: Incremental = "class",
        tuning: Tuning | None = None,
        repeats: int = 3,
        seed: int = 0,
        path: str | Path | None = None,
    ) -> None:
        if not isinstance(learner, Classifier | LanguageModel):
            raise TypeError(
                f"learner must be a Classifier or a LanguageModel, got {type(learner).__name__}"
            )
        self._learner, self._tuning, self._path = learner, tuning or Tuning(), path
        self._splits = {name: _split(name, tasks) for name in ("train", "test")}
        for k in range(len(tasks)):
            require_disjoint(
                {
                    f"tasks[{k}].{name}_inputs": _rows(own[k][0])
                    for name, own in self._splits.items()
                }
            )
        columns = {
            name: (
                np.concatenate([labels for _, labels in parts]),
                np.repeat(range(len(parts)), [len(p[1]) for p in parts]),
            )
            for name, parts in self._splits.items()
        }
        self._scorer = Scorer(columns, interfaces, incremental, repeats, seed)
        described = (
            self._scorer.interfaces,
            incremental,
            vars(self._tuning),
            self._scorer.seeds,
            [[c.tolist() for c in p] for p in columns.values()],
        )
        self._digest = hashlib.sha256(repr(described).encode()).hexdigest()[:16]
        self._inputs = None if path is None else _inputs_digest(self._splits)
        self._made = [] if path is None else _made_digests(self._splits)
        self._scores: dict[int, Scores] = {}  # by the number of tasks trained
        if path is not None and Path(path).exists():
            details, arrays = load_state(path, _KIND, _FORMAT_VERSION)
            is_same_input = details.get("inputs") in (None, self._inputs) and all(
                None in pair or pair[0] == pair[1]
                for pair in zip(details.get("made", ()), self._made, strict=False)
            )
            if details["settings"] != self._digest or not is_same_input:
                raise ValueError(
                    f"{path} was written for other tasks or options; choose another path"
                )
            for step in details["steps"]:
                self._scores[step] = {name: arrays[f"{step}/{name}"] for name in details["names"]}

    @property
    def tasks_done(self) -> int:
        return max(self._scores, default=0)

    def before_training(self) -> None:
        """Scores the untrained model, which only `Transfer.gem_fwt` needs."""
        if self.tasks_done:
            raise ValueError("before_training must come before the first after_task")
        self._record(0)

    def after_task(self) -> None:
        if self.tasks_done == self._scorer.count:
            raise ValueError(f"after_task was already called for all {self.tasks_done} tasks")
        self._record(self.tasks_done + 1)

    def report(self) -> Report:
        """Of the tasks so far."""
        history = [self._scores[step] for step in range(1, self.tasks_done + 1)]
        return self._scorer.report(history, self._scores.get(0))

    def _record(self, done: int) -> None:
        names, test = self._scorer.interfaces, self._read("test", done)
        is_fitted = set(names) & {*PROBES, "jlt", "jlt_within_task"}
        train = self._read("train", done) if is_fitted else test
        scores = {
            name: np.array([self._of_head(name, train, test, done)])
            for name in names
            if name in HEADS
        }
        scores |= self._scorer.of_features(train.features(), test.features())
        steps = self._scores | {done: scores}
        if self._path is not None:
            details = {
                "settings": self._digest,
                "inputs": self._inputs,
                "made": self._made,
                "steps": list(steps),
                "names": list(scores),
            }
            arrays = {f"{step}/{name}": a for step, row in steps.items() for name, a in row.items()}
            save_state(self._path, _KIND, _FORMAT_VERSION, details, arrays)
        self._scores = steps

    def _read(self, split: str, done: int) -> Readout:
        parts = [
            self._learner._read(f"tasks[{k}].{split}", x, y.tolist(), is_future=k >= done)
            for k, (x, y) in enumerate(self._splits[split])
        ]
        return Readout(
            [s for part in parts for s in part.states], [t for part in parts for t in part.targets]
        )

    def _of_head(self, name: str, train: Readout, test: Readout, done: int) -> list[float]:
        """JLT is for tasks that were trained: within a task, just after it and at the very end."""
        scorer, head, scores = self._scorer, self._learner._current_head(), []
        known = scorer.rows["train"]
        if name == "jlt" and done:
            seen = np.random.default_rng(scorer.seed).permutation(len(known.tasks))
            seen = seen[known.tasks[seen] < done]
            stored = seen[np.unique(known.labels[seen], return_index=True)[1]]
            head = tuned_copy(head, train.at(stored), self._tuning, scorer.seed)
        for task in range(scorer.count):
            own, is_due = head, task < done and (name == "jlt" or done in (task + 1, scorer.count))
            if name.startswith("jlt") and not is_due:
                scores.append(np.nan)
                continue
            if name == "jlt_within_task":
                own = tuned_copy(
                    head, train.at(np.flatnonzero(known.tasks == task)), self._tuning, scorer.seed
                )
            asked = test.at(np.flatnonzero(scorer.rows["test"].tasks == task))
            is_restricted = scorer.is_by_task or name == "head_within_task"
            scores.append(hits(own, asked, asked.targets if is_restricted else ()).mean())
        return scores


def _rows(inputs: Any) -> Iterator[Any]:
    return (inputs[k : k + 1] for k in range(len(inputs)))


def _is_held(inputs: Any) -> bool:
    return isinstance(inputs, list | tuple) or hasattr(inputs, "__array__")


def _inputs_digest(splits: dict[str, list[tuple[Any, Any]]]) -> str:
    sets = [inputs for parts in splits.values() for inputs, _ in parts]
    return digest_of(row for inputs in filter(_is_held, sets) for row in _rows(inputs))


def _made_digests(splits: dict[str, list[tuple[Any, Any]]]) -> list[str | None]:
    """Of each data set that makes its rows. None for one that makes others each time."""
    sets = [inputs for parts in splits.values() for inputs, _ in parts if not _is_held(inputs)]
    twice = ({digest_of(_rows(inputs)) for _ in range(2)} for inputs in sets)
    return [digests.pop() if len(digests) == 1 else None for digests in twice]


def _split(name: str, tasks: Sequence[Task]) -> list[tuple[Any, Any]]:
    parts = []
    for k, task in enumerate(tasks):
        inputs = getattr(task, f"{name}_inputs")
        if isinstance(inputs, Mapping):
            raise TypeError(
                f"tasks[{k}].{name}_inputs must be rows, such as texts that the backbone tokenizes"
            )
        labels = column(f"tasks[{k}].{name}_labels", getattr(task, f"{name}_labels"))
        if len(inputs) != len(labels):
            raise ValueError(
                f"tasks[{k}].{name}_inputs must have a label each, got {len(inputs)} and "
                f"{len(labels)}"
            )
        parts.append((inputs, labels))
    if not parts:
        raise ValueError("tasks must not be empty")
    return parts
