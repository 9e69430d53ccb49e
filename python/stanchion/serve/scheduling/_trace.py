"""Requests as a server received them, and the layouts in which traces are published."""

import datetime
import re
import reprlib
import warnings
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from stanchion._options import check_number
from stanchion.common.files.cells import EITHER, Cell
from stanchion.common.files.fields import Row, count_of, key_of, number_of, text_of
from stanchion.common.files.tables import read_table
from stanchion.serve.scheduling._predictor import MAX_TOKENS, Prompt


class _Layout(NamedTuple):
    time: str
    input: str
    output: str
    seconds_per_unit: float = 1


_LAYOUTS = (
    _Layout("arrival", "input_tokens", "output_tokens"),
    _Layout("timestamp", "input_tokens", "output_tokens"),
    _Layout("timestamp", "contexttokens", "generatedtokens"),  # Azure
    _Layout("timestamp", "context_tokens", "generated_tokens"),
    _Layout("timestamp", "request_tokens", "response_tokens"),  # BurstGPT
    _Layout("timestamp", "input_length", "output_length", 1e-3),  # Mooncake
    _Layout("queued_ts", "input_toks", "output_toks"),  # vLLM's runs in LLMServingSim
)
TIME_COLUMNS = tuple(dict.fromkeys(layout.time for layout in _LAYOUTS))
_EPOCHS, _LONGEST_SECONDS = (9e8, 5e9), 1e10  # the years 1998 to 2128, and three centuries
_YEAR_FIRST = re.compile(r"(\d{4})[-/.](\d\d?)[-/.](\d\d?)[ T]+(\d\d?)(:.*?)( UTC)?")
# With slashes, the day and the month could be either way round.
_DAY_FIRST = re.compile(r"(\d\d?)(?:\.(\d\d?)\.|[ -]([a-z]{3})[a-z]*[ -])(\d{4}),?( .*)", re.I)
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")


@dataclass(frozen=True)
class Trace:
    """Requests, in any order.

    Attributes:
        arrivals: In seconds.
        prompts: Texts or their embeddings, for the predictor; or None.
    """

    arrivals: NDArray[np.float64]
    input_tokens: NDArray[np.int64]
    output_tokens: NDArray[np.int64]
    prompts: Sequence[Prompt] | None = field(default=None, kw_only=True, repr=False)
    _place: Callable[[int], str] = field(default="request {}".format, kw_only=True, repr=False)

    def __post_init__(self) -> None:
        for name in ("arrivals", "input_tokens", "output_tokens"):
            values = np.array(getattr(self, name), dtype=np.float64)
            if values.ndim != 1 or not 0 < len(values) == np.size(self.arrivals):
                raise ValueError(
                    f"{name} must have one value per request, got shape {values.shape}"
                )
            if name == "arrivals":
                is_good, rule = np.isfinite(values), "finite"
            else:
                is_good = (values >= 1) & (values <= MAX_TOKENS) & (values == values.round())
                rule = f"a whole number from 1 to {MAX_TOKENS:,}"
            if not is_good.all():
                at = int(is_good.argmin())
                raise ValueError(f"{self._place(at)}: {name} must be {rule}, got {values[at]:g}")
            object.__setattr__(
                self, name, values if name == "arrivals" else values.astype(np.int64)
            )
        if self.prompts is not None and len(self.prompts) != len(self):
            raise ValueError(f"prompts must have {len(self)} items, got {len(self.prompts)}")

    def __len__(self) -> int:
        return len(self.arrivals)

    def at_rate(self, requests_per_second: float) -> Self:
        """The same requests and bursts, faster or slower."""
        rate = check_number("requests_per_second", requests_per_second, "(0, inf)")
        times = self.arrivals - self.arrivals.min()
        if not times.any():
            raise ValueError("the requests must not all arrive at one time, to be given a rate")
        return replace(self, arrivals=times * ((len(self) - 1) / rate / times.max()))

    @classmethod
    def read(cls, path: str | Path) -> Self:
        """A table with `arrival`, `input_tokens`, `output_tokens` and perhaps `prompt`.

        Azure's, BurstGPT's and Mooncake's traces are read as published. Requests with no output
        tokens failed, and are left out with a warning.
        """
        columns, numbers, prompts = [array("d") for _ in range(3)], array("q"), {}
        unit, failed, origin = "", 0, None
        for place, fields in read_table(path, *(layout[:3] for layout in _LAYOUTS)):
            try:
                layout, keys, has_prompt = _layout_of(tuple(fields))
                time = _time(fields, keys[0], layout)
                origin = time if origin is None else origin
                if type(time) is not type(origin):
                    raise ValueError(
                        f"{keys[0]} must be a date in every row, or a number in every row"
                    )
                row = (
                    time - origin,
                    _tokens(fields, keys[1], layout.input),
                    _tokens(fields, keys[2], layout.output),
                )
                if row[2] and has_prompt and (prompt := text_of(fields, "prompt")):
                    prompts[len(numbers)] = prompt
            except (ValueError, TypeError) as error:
                raise ValueError(f"{path}, {place}: {error}") from None
            if not row[2]:
                failed += 1
                continue
            columns[0].append(row[0] if isinstance(row[0], float) else row[0].total_seconds())
            columns[1].append(row[1] or 1)  # an engine starts an empty prompt with one token
            columns[2].append(row[2])
            unit, _, number = place.partition(" ")
            numbers.append(int(number))
        if not numbers:
            raise ValueError(f"{path}: no request has output tokens")
        if failed:
            warnings.warn(f"{path}: {failed:,} requests with no output were left out", stacklevel=2)
        arrivals, inputs, outputs = map(np.asarray, columns)
        return cls(
            arrivals - arrivals.min(),
            inputs,
            outputs,
            prompts=[*map(prompts.get, range(len(numbers)))] if prompts else None,
            _place=partial(_place_in, path, unit, numbers),
        )


def _place_in(path: str | Path, unit: str, numbers: Sequence[int], index: int) -> str:
    return f"{path}, {unit} {numbers[index]}"


@lru_cache(64)
def _layout_of(names: tuple[str, ...]) -> tuple[_Layout, list[Any], bool]:
    """A row's layout, its own spelling of the three names, and whether it has a prompt."""
    row = dict.fromkeys(names)
    spellings = [[key_of(row, name) for name in layout[:3]] for layout in _LAYOUTS]
    layout, keys = min(zip(_LAYOUTS, spellings, strict=True), key=lambda pair: pair[1].count(None))
    if None in keys:
        raise ValueError(f"{layout[keys.index(None)]} is missing")
    return layout, keys, key_of(row, "prompt") is not None


def _tokens(fields: Row, key: str, name: str) -> float:
    value = fields[key]
    if isinstance(value, str) and value.isascii() and value.isdigit():  # the usual case, quickly
        return float(value)
    number = (
        value if type(value) is int and abs(value) <= MAX_TOKENS else count_of({name: value}, name)
    )
    if number is None or number < 0:
        raise ValueError(f"{key} must be a number of tokens, got {reprlib.repr(value)}")
    return number


def _seconds_per_unit(key: str, number: float, layout: _Layout) -> float:
    """Times since 1970 show their unit by their size."""
    if abs(number) < _LONGEST_SECONDS:
        return layout.seconds_per_unit
    for unit in (1e-3, 1e-6, 1e-9):
        if _EPOCHS[0] <= number * unit < _EPOCHS[1]:
            return unit
    raise ValueError(f"{key} must be in seconds, or be a time since 1970; got {number:.0f}")


def _time(fields: Row, key: str, layout: _Layout) -> Any:
    """Seconds, or a date in UTC."""
    value = fields[key]
    if isinstance(value, Cell) and not EITHER.fullmatch(value.strip()):  # from a workbook
        value = value.value
    try:
        if isinstance(value, str) and (match := _DAY_FIRST.fullmatch(value.strip())):
            day, month, name, year, clock = match.groups()
            value = f"{year}-{month or _MONTHS.index(name.lower()) + 1}-{day}{clock}"
        if isinstance(value, str) and (match := _YEAR_FIRST.fullmatch(value.strip())):
            value = datetime.datetime.fromisoformat(
                "{}-{:0>2}-{:0>2}T{:0>2}{}".format(*match.groups())
            )
        if isinstance(value, datetime.datetime):
            return value if value.tzinfo else value.replace(tzinfo=datetime.UTC)
    except ValueError:
        pass
    else:
        is_date_like = isinstance(value, str) and re.search("[/:]", value)
        if (
            not is_date_like
            and (number := number_of({layout.time: value}, layout.time)) is not None
        ):
            return number * _seconds_per_unit(key, number, layout)
    raise ValueError(
        f"{key} must be a number, or a time with the year first such as 2024-03-01 18:15:46.5; "
        f"got {reprlib.repr(value)}"
    )
