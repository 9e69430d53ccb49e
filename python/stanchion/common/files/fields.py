"""A row's fields, read as people write them.

Names match in any letter case. A missing field, None, NaN and an empty cell all read as None.
"""

import ast
import datetime
import json
import math
import re
import reprlib
import unicodedata
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import lru_cache
from numbers import Real
from typing import Any, TypeVar

import numpy as np

from stanchion.common.files.cells import EITHER, Cell, Formula, number_in

Row = Mapping[str, Any]
Value = TypeVar("Value")

_TRUTHS = {
    **dict.fromkeys(["true", "t", "yes", "y", "1", "1.0", "1,0"], True),
    **dict.fromkeys(["false", "f", "no", "n", "0", "0.0", "0,0"], False),
}
_STEP = re.compile(r"[^.\[\]]+")
_GROUPED_COUNT = re.compile(r"[1-9]\d{0,2}([,.'’\s]\d{3})+")
_SPACED = re.compile(r"[+-]?\d{1,3}([\s'’]\d{3})+")
_OPENS_A_LIST = re.compile(r"""\[\s*["'{\[]|\{\s*["']text["']""")


@lru_cache(maxsize=4096, typed=True)  # every look-up asks for each of a row's names
def plain_name(name: object) -> str:
    return "_".join(str(name).casefold().replace("-", " ").split())


def key_of(row: Row, name: str) -> str | None:
    """The row's own spelling of `name`."""
    keys = [key for key in row if plain_name(key) == name]
    if len(keys) > 1:
        raise ValueError(f"{name} must be given once, got {' and '.join(map(repr, keys))}")
    return keys[0] if keys else None


def value_of(row: Row, name: str) -> Any:
    key = key_of(row, name)
    value = None if key is None else _saved(row[key])
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    return None if is_absent(value) else value


def value_at(row: Row, path: str) -> Any:
    """A nested field, such as "choices[0].message.content". A name goes into each item of a list.

    Raises KeyError if there is none.
    """
    if (key := key_of(row, plain_name(path))) is not None:
        return _saved(row[key])
    return _nested(row, _STEP.findall(path.replace("[*]", "")))


def _saved(value: Any) -> Any:
    if isinstance(value, Formula):
        raise ValueError(f"{value}; open the workbook in a spreadsheet program, and save it")
    return value


def _nested(value: Any, steps: list[str]) -> Any:
    if not steps or is_absent(value):
        return value
    step, value = steps[0], unpacked(value)
    if isinstance(value, Mapping) and (key := key_of(value, plain_name(step))) is not None:
        return _nested(value[key], steps[1:])
    if isinstance(value, list | tuple):
        if not re.fullmatch(r"-?\d+", step):
            return [_nested(each, steps) for each in value]
        if -len(value) <= int(step) < len(value):
            return _nested(value[int(step)], steps[1:])
    raise KeyError(step)


def unpacked(value: Any) -> Any:
    """The list or object that a cell spells in JSON or Python; or else the value itself."""
    if isinstance(value, str) and value.strip()[:1] + value.strip()[-1:] in ("[]", "{}"):
        with suppress(ValueError):
            return _parse_list("", value.strip())
    return value.tolist() if isinstance(value, np.ndarray) else value


def required(read: Callable[[Row, str], Value | None], row: Row, name: str) -> Value:
    if (value := read(row, name)) is None or value == "":
        raise ValueError(f"{name} is empty")
    return value


def text_of(row: Row, name: str) -> str | None:
    value = value_of(row, name)
    return None if value is None else _as_text(name, value)


def texts_of(row: Row, name: str) -> list[str] | None:
    """A list, or a cell that spells one in JSON or Python. Other text is a list of one.

    So are "[citation needed]" and the interval "[0, 1]", unless they stand for many `samples`.
    """
    value = value_of(row, name)
    if value is None:
        return None
    if isinstance(value, str) and value.strip()[:1] + value.strip()[-1:] in ("[]", "{}"):
        if _OPENS_A_LIST.match(value.strip()) or name == "samples":
            value = _parse_list(name, value.strip())
        elif isinstance(inner := unpacked(value), list | Mapping) and not _is_one_text(inner):
            value = inner
    if isinstance(value, Mapping) and "text" in value:  # SQuAD's layout
        return texts_of({name: value["text"]}, name)
    if not isinstance(value, list | tuple):
        return [_as_text(name, value)]
    return [
        "" if is_absent(item) else _as_text(f"{name}[{k}]", item) for k, item in enumerate(value)
    ]


def _is_one_text(value: list[Any] | Mapping[str, Any]) -> bool:
    if isinstance(value, Mapping):
        return "text" not in value
    return bool(value) and all(isinstance(item, Real) for item in value)


def truth_of(row: Row, name: str) -> bool | None:
    value = value_of(row, name)
    word = "" if value is None else str(value).strip().casefold()
    if word not in _TRUTHS and isinstance(value, Cell):  # such as a 1 that is shown as 1.00
        with suppress(ValueError):
            word = str(value.value)
    if word and word not in _TRUTHS:
        raise ValueError(f"{name} must be true or false, got {reprlib.repr(value)}")
    return _TRUTHS.get(word)


def number_of(row: Row, name: str) -> float | None:
    value = value_of(row, name)
    plain = _plain_number(name, value) if isinstance(value, str) else value
    if plain is None:
        return None
    with suppress(TypeError, ValueError, OverflowError):
        if math.isfinite(number := float(plain)):
            return number
    raise ValueError(f"{name} must be a finite number such as 0.25, got {reprlib.repr(value)}")


def count_of(row: Row, name: str) -> float | None:
    """A number that has no decimals, so that any mark before three digits groups thousands."""
    value = value_of(row, name)
    if not (isinstance(value, str) and _GROUPED_COUNT.fullmatch(text := value.strip())):
        return number_of(row, name)
    if re.fullmatch(r"\d+[.,]000", text) and (isinstance(value, Cell) or "." in text):
        # It is whole in both readings. Counts are seldom written with decimals.
        with suppress(ValueError):
            if (number := number_of(row, name) or 0) >= 1000:
                return number
        if "." in text:
            raise ValueError(f"{name} is ambiguous: write {text} without the point")
        return number_of(row, name)
    return float(re.sub(r"\D", "", text))


def _plain_number(name: str, cell: str) -> Any:
    if isinstance(cell, Cell):
        try:
            return cell.value
        except ValueError as error:
            raise ValueError(f"{name} {error}") from None
    text = unicodedata.normalize("NFKC", cell).strip().casefold().replace("−", "-")
    if text in ("", "nan", "na", "n/a", "null"):
        return None
    if EITHER.fullmatch(text) and "," in text:
        raise ValueError(
            f"{name} is ambiguous: write {text} with a decimal point or without the comma"
        )
    if _SPACED.fullmatch(text):
        return re.sub(r"[^\d-]", "", text)
    with suppress(ValueError):
        return float(text)
    return next((n for point in ".," if (n := number_in(text, point)) is not None), text)


def is_absent(value: object) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def _as_text(name: str, value: object) -> str:
    if isinstance(value, datetime.date | datetime.time):  # a spreadsheet's reading of "1969-07-20"
        return str(value).removesuffix(" 00:00:00")
    if isinstance(value, float) and value.is_integer():  # how a spreadsheet holds a year
        return str(int(value))
    if not isinstance(value, str | Real):
        raise TypeError(f"{name} must be text, got {reprlib.repr(value)}")
    # Texts that look the same must reach a model as the same tokens.
    text = unicodedata.normalize("NFC", str(value)).replace("\r\n", "\n").replace("\xa0", " ")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"{name} must be valid Unicode, got {text[error.start]!r}") from None
    return text.strip()


def _parse_list(name: str, cell: str) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(cell)
    with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        tree = ast.parse(cell, mode="eval").body
        # NumPy prints ['a' 'b'], which Python would read as the single string 'ab'.
        is_one_long_item = isinstance(tree, ast.List) and len(tree.elts) == 1
        value = ast.literal_eval(tree)
        if not is_one_long_item or repr(value) == cell:
            return value
    raise ValueError(f'{name} must be a list such as ["a", "b"], got {reprlib.repr(cell)}')
