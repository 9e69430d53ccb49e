"""Cells whose text alone does not say what they hold, and the marks of a file's numbers."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import Any, Self

# Such as 1.362, which is over a thousand in one country and under two in another.
EITHER = re.compile(r"[+-]?[1-9]\d{0,2}([.,])\d{3}")
_SPACED = r"\d{1,3}(?:[\s'’]\d{3})+"
_SPELLINGS = {
    point: re.compile(
        rf"[+-]?(?:(?:\d*|{_SPACED})[{point}]\d+(?:e[+-]?\d+)?"
        rf"|[1-9]\d{{0,2}}(?:[{group}]\d{{3}})+(?:[{point}]\d*)?)",
        re.IGNORECASE,
    )
    for point, group in (".,", ",.")
}
_ENOUGH = 5  # numbers on each side of 1,000, to show that a mark groups thousands


class Cell(str):
    """Its text is as a spreadsheet shows it."""

    __slots__ = ("_read",)
    _read: Callable[[], Any]

    def __new__(cls, text: str, read: Callable[[], Any]) -> Self:
        cell = super().__new__(cls, text)
        cell._read = read
        return cell

    @property
    def value(self) -> Any:
        """The number or date behind it. Raises ValueError, with the reason, if that is unclear."""
        return self._read()

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)


class Formula(str):
    """Stands for one that has no saved value. Its text names its place."""

    __slots__ = ()


def number_in(text: str, point: str) -> float | None:
    """If it can be read with this decimal mark."""
    if not _SPELLINGS[point].fullmatch(text):
        return None
    return float(re.sub(rf"[^\de{point}+-]", "", text.lower()).replace(point, "."))


class Marks:
    """Decides a file's decimal mark. `rows` reads it again, if one of its cells needs that."""

    def __init__(self, rows: Callable[[], Iterable[Mapping[str, Any]]], separator: str) -> None:
        self._rows, self._separator = rows, separator

    def number(self, text: str, column: str) -> float:
        """By the other numbers in its column, then by those of the file, then by the separator."""
        mark, own = text[-4], self._seen[column]
        other = ",."[mark == ","]
        for seen in (own, self._seen[""]):
            if bool(seen["."]) != bool(seen[","]):
                return self._read(text, "." if seen["."] else ",")
        # Decimals that always number three, beside whole numbers just under 1,000, are thousands.
        looks_grouped = own["hundreds"] and not own["thousands"]
        usual = {",": ".", ";": ","}.get(self._separator)  # the decimal mark that goes with it
        if own["."]:
            cause = "its column has both decimal points and decimal commas"
        elif own["thousands"]:
            return self._read(text, mark)
        elif looks_grouped and (usual == other or min(own["hundreds"], own["either"]) >= _ENOUGH):
            return self._read(text, other)
        elif not looks_grouped and (mark == (usual or ".") or usual == "."):
            return self._read(text, usual or ".")
        else:
            cause = "no other number in the file shows whether that mark groups thousands"
        raise ValueError(
            f"is ambiguous, since {cause}; write {text} as {text.replace(mark, '')} or {text}0"
        )

    @staticmethod
    def _read(text: str, point: str) -> float:
        return float(text.replace(",."[point == ","], "").replace(point, "."))

    @cached_property
    def _seen(self) -> Mapping[str, Counter[str]]:
        """By column, and under "" for all."""
        seen: dict[str, Counter[str]] = defaultdict(Counter)
        for row in self._rows():
            for column, cell in row.items():
                if cell and len(cell) < 40 and (kind := _kind(cell.strip())):
                    seen[column][kind] += 1
                    seen[""][kind] += 1
        return seen


def _kind(text: str) -> str | None:
    if (digits := text.lstrip("+-")).isdecimal():
        return "thousands" if len(digits) > 3 else "hundreds" if len(digits) == 3 else None
    points = [point for point, spelling in _SPELLINGS.items() if spelling.fullmatch(text)]
    return "either" if len(points) == 2 else next(iter(points), None)
