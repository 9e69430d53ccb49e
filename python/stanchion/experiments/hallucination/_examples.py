"""Labelled responses, and what is measured of them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from stanchion._arrays import Floats
from stanchion.audit.hallucination.checking.measuring import Case, Models
from stanchion.audit.hallucination.checking.terms import Span
from stanchion.common.files.stored import digest, replace_atomically
from stanchion.common.files.tables import read_table


@dataclass(frozen=True)
class Example:
    """Examples of one `source` stay on one side of every split."""

    task: str
    source: str
    case: Case
    wrong: bool
    spans: tuple[Span, ...] = ()  # the wrong parts
    sentences: tuple[tuple[Span, bool], ...] = ()  # as the set cut and labelled them

    @property
    def is_generated(self) -> bool:
        """Their tasks are named for the form and the change, such as "excerpt, name"."""
        return ", " in self.task


class KeptModels(Models):
    """Keeps each result in a file, in half precision, so that a run resumes."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder = folder

    def read(self, prompt: str, text: str, terms: Sequence[Span]) -> Floats:
        return self._kept([prompt, text, terms], lambda: [Models.read(self, prompt, text, terms)])[
            0
        ]

    def infer(
        self, pairs: Sequence[tuple[str, str]], terms: Sequence[Sequence[Span]] = ()
    ) -> tuple[Floats, Floats]:
        logs, states = self._kept([pairs, terms], lambda: Models.infer(self, pairs, terms))
        return logs.astype(np.float64), states

    def _kept(self, inputs: Any, compute: Callable[[], Iterable[Floats]]) -> list[Floats]:
        if not (path := self._folder / f"{digest(inputs, 24)}.npz").exists():
            arrays = [array.astype(np.float16) for array in compute()]
            with replace_atomically(path) as file:
                np.savez(file, *arrays)
        with np.load(path) as kept:
            return list(kept.values())


def long_answers(path: Path) -> Iterator[Example]:
    for _, row in read_table(path, ["response", "source_id", "task", "sentence_labels"]):
        passages = (row["context"],) if row["context"] else ()
        case = Case(row["question"].strip(), row["response"], passages, tuple(row["samples"] or ()))
        pairs = zip(row["sentence_offsets"], row["sentence_labels"], strict=True)
        sentences = tuple(((start, end), bool(label)) for (start, end), label in pairs)
        spans = row["spans"] or [span for span, is_wrong in sentences if is_wrong]
        yield Example(
            row["task"],
            str(row["source_id"]),
            case,
            bool(row["label"]),
            tuple((start, end) for start, end in spans),
            sentences,
        )
