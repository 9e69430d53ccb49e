"""A table of choices, read into columns."""

import reprlib
from array import array
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from stanchion._options import check_choice
from stanchion.common.files.fields import (
    Row,
    number_of,
    plain_name,
    required,
    text_of,
    truth_of,
    value_of,
)
from stanchion.common.files.tables import read_table
from stanchion.train.preferences._inputs import LONGEST_MEDIAN

TIME_COLUMNS = ("time", "seconds", "rt", "response_time")
_SHORTEST_MEDIAN = 0.05  # seconds


class Choices:
    """A table file with a row for each choice, as the arguments of `estimate`.

    Args:
        choice, time, group, labeller: Their columns. By default the time's is `time`, `seconds`,
            `rt` or `response_time`.
        features: Columns of differences between the options, or "A-B" for two columns.
        unit: Of the times, "s" or "ms".
        min_time: If it will leave out fast clicks, a time may be 0.

    Attributes:
        choices, seconds, features: For `estimate`. So are `labels`, by keyword.
        unanswered: How many rows had neither a choice nor a time.
        unused: The other columns.
    """

    def __init__(
        self,
        path: str | Path,
        *,
        choice: str = "choice",
        time: str | None = None,
        features: Sequence[str] = (),
        group: str | None = None,
        labeller: str | None = None,
        unit: str = "s",
        min_time: float | None = None,
    ) -> None:
        check_choice("unit", unit, ("s", "ms"))
        path, labels = Path(path), {"groups": group, "labellers": labeller}
        if len({*map(plain_name, features)}) < len(features):
            raise ValueError(f"--feature must name each column once, got {', '.join(features)}")
        self._choice = plain_name(choice)
        self._times = [plain_name(time)] if time else [*TIME_COLUMNS]
        self._labels = {option: plain_name(name) for option, name in labels.items() if name}
        self._terms: dict[str, list[str]] = {}
        self._may_be_zero, self._other_choice = bool(min_time), 1.0
        self.choices, self._values, self.unanswered = array("d"), array("d"), 0
        self.features = {name: array("d") for name in features}
        self.labels: dict[str, list[str]] = {option: [] for option in self._labels}
        self.unused: list[str] = []
        for place, row in read_table(path, *([self._choice, name] for name in self._times)):
            try:
                self._add(row)
            except (TypeError, ValueError) as error:
                raise ValueError(f"{path}, {place}: {error}") from None
        if not self.choices:
            raise ValueError(f"{path}: no row has a choice and a time")
        self.seconds = np.divide(self._values, 1000 if unit == "ms" else 1)
        self._require_unit(path, unit)

    def _add(self, row: Row) -> None:
        choice = _choice_of(row, self._choice)
        if choice is None and all(number_of(row, name) is None for name in self._times):
            self.unanswered += 1
            return
        if not self.choices:
            self._choose_columns(row)
        if choice is None:
            raise ValueError(f"{self._choice} is empty")
        if choice != 1 and self._other_choice not in (1, choice):
            raise ValueError(f"{self._choice} has both 0 and -1; leave out ties")
        self._other_choice = min(self._other_choice, choice)
        if (time := required(number_of, row, self._times[0])) <= 0 and not self._may_be_zero:
            raise ValueError(
                f"{self._times[0]} must be positive, got {time:g}; --min-time leaves such rows out"
            )
        for name, terms in self._terms.items():
            first, *second = (required(_amount_of, row, term) for term in terms)
            self.features[name].append(first - sum(second))
        for option, name in self._labels.items():
            self.labels[option].append(required(text_of, row, name))
        self.choices.append(choice)
        self._values.append(time)

    def _choose_columns(self, row: Row) -> None:
        columns = {plain_name(key): key for key in row}
        self._times = [name for name in self._times if name in columns] or self._times[:1]
        if len(self._times) > 1:
            raise ValueError(f"--time must say which column it is, {' or '.join(self._times)}")
        for name in self.features:
            splits = ([name[:k], name[k + 1 :]] for k, mark in enumerate(name) if mark == "-")
            readings = ([*map(plain_name, terms)] for terms in ([name], *splits))
            found = (
                [[plain_name(name)]]
                if name in row
                else [*filter(set(columns).issuperset, readings)]
            )
            if not found:
                raise ValueError(f"there is no feature {name}; found {', '.join(row)}")
            if len(found) > 1:
                meanings = (" less ".join(columns[term] for term in terms) for terms in found)
                raise ValueError(
                    f"--feature {name} could be {' or '.join(meanings)}; rename a column"
                )
            self._terms[name] = found[0]
        used = {self._choice, *self._times, *self._labels.values()}
        self.unused = [key for name, key in columns.items() if name not in used]

    def _require_unit(self, path: Path, unit: str) -> None:
        said = f"{path}: the median of {self._times[0]} is {np.median(self._values):g}"
        if unit == "s" and np.median(self.seconds) > LONGEST_MEDIAN:
            raise ValueError(f"{said}, which looks like milliseconds; if so, pass --unit ms")
        if unit == "ms" and np.median(self.seconds) < _SHORTEST_MEDIAN:
            raise ValueError(f"{said}, which looks like seconds; if so, pass --unit s")


def _amount_of(row: Row, name: str) -> float | None:
    """A number, or a truth value as 0 or 1."""
    try:
        return number_of(row, name)
    except ValueError:
        with suppress(ValueError):
            return float(bool(truth_of(row, name)))
        raise


def _choice_of(row: Row, name: str) -> float | None:
    with suppress(ValueError):
        if (choice := _amount_of(row, name)) in (None, -1, 0, 1):
            return choice
    got = reprlib.repr(value_of(row, name))
    raise ValueError(f"{name} must be ±1, 0 or 1, or true or false, got {got}")
