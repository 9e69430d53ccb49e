"""Numbers, times and dates, read as their values however they are written."""

import re
from collections.abc import Iterator
from decimal import Decimal
from string import ascii_lowercase
from typing import NamedTuple

MONTHS = """
    january february march april may june july august september october november december
""".split()
_SMALL = """
    zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen
    fifteen sixteen seventeen eighteen nineteen
""".split()
_SMALL_ORDINALS = """
    zeroth first second third fourth fifth sixth seventh eighth ninth tenth eleventh twelfth
    thirteenth fourteenth fifteenth sixteenth seventeenth eighteenth nineteenth twentieth
""".split()
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety".split()
_VALUES = {
    **{word: k for words in (_SMALL, _SMALL_ORDINALS) for k, word in enumerate(words)},
    **{word: 20 + 10 * k for k, word in enumerate(_TENS)},
    "thirtieth": 30,
}
_SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "million": 10**6}
_SCALES |= {"billion": 10**9, "trillion": 10**12}
_SUFFIXES = {"k": 10**3, "m": 10**6, "mn": 10**6, "b": 10**9, "bn": 10**9}
_ONES = "|".join(_SMALL[1:10] + _SMALL_ORDINALS[1:10])
_SCALE = "|".join(_SCALES)
_BELOW_100 = rf"(?:(?:{'|'.join(_TENS)})[ -](?:{_ONES})|{'|'.join(_VALUES)})\b"
_QUANTITY = re.compile(
    r"(?=\d)(?:"
    r"(?P<year>\d{4})-(?P<month>0[1-9]|1[0-2])-(?P<day>[0-3]\d)(?!\d)"
    r"|(?P<one>\d\d?)(?P<mark>[/.])(?P<other>\d\d?)(?P=mark)(?P<last>\d{4})(?!\d)"
    r"|(?P<first_year>(?:1\d|20)\d\d)[-–/](?P<last_year>\d\d)(?![\d/-])"
    r"|(?P<hour>[0-2]?\d)(?:(?:[:.](?P<minute>[0-5]?\d))? ?(?P<half>[ap])\.?m\b"
    r"|:(?P<minute_of_24>[0-5]?\d)(?::\d\d)?(?!\d))"
    r"|(?P<digits>\d{1,3}(?:[,\u202f]\d{3}){1,6}(?!\d)(?:\.\d{1,30})?|\d{1,30}(?:\.\d{1,30})?)"
    rf"(?:(?:st|nd|rd|th|'?s)\b|(?P<suffix>k|mn?|bn?)\b|[ -](?P<scale>{_SCALE})\b)?"
    r")|\b(?=[adefhmnostz])(?:(?P<clock>noon|midday|midnight)\b"
    rf"|(?P<words>(?:{_BELOW_100}|(?:a )?(?:{_SCALE})\b)"
    rf"(?: (?:{_SCALE})\b(?: (?:and )?{_BELOW_100})?){{0,6}}))",
    re.IGNORECASE,
)


_OPENINGS = frozenset([*_VALUES, *_SCALES, "noon", "midday", "midnight"])
_DIGIT = re.compile(r"\d")
_TO_SPACES = bytes(k if chr(k) in ascii_lowercase else ord(" ") for k in range(256))


class Quantity(NamedTuple):
    """`also` is what it may be called where less is said: "nine" for 9 p.m."""

    start: int
    end: int
    key: str
    also: tuple[str, ...] = ()


def quantities(text: str) -> Iterator[Quantity]:
    """In order. A number's key starts with #, and a month's is its name."""
    for found in _matches(text):
        if found["year"]:
            yield _part(found, "year")
            yield Quantity(*found.span("month"), MONTHS[int(found["month"]) - 1])
            yield _part(found, "day")
        elif found["mark"]:  # either may be the month
            for name in ("one", "other"):
                month = MONTHS[int(found[name]) - 1 : int(found[name])]
                yield _part(found, name)._replace(also=tuple(month))
            yield _part(found, "last")
        elif found["first_year"]:
            yield _part(found, "first_year")
            whole = int(found["first_year"][:2] + found["last_year"])
            yield Quantity(*found.span("last_year"), number_key(whole))
        elif found["hour"] or found["clock"]:
            yield _time(found)
        elif found["words"]:
            yield Quantity(*found.span(), number_key(_spelt(found["words"])))
        else:
            yield _number(found)


def _matches(text: str) -> Iterator[re.Match[str]]:
    """Most sentences spell no number, and then the slow pattern is tried at their digits alone."""
    words = text.lower().encode().translate(_TO_SPACES).decode().split()
    if not _OPENINGS.isdisjoint(words):
        yield from _QUANTITY.finditer(text)
        return
    place = 0
    while (digit := _DIGIT.search(text, place)) and (found := _QUANTITY.match(text, digit.start())):
        yield found
        place = found.end()


def number_key(value: int | Decimal) -> str:
    digits = f"{Decimal(value):f}"
    return "#" + (digits.rstrip("0").rstrip(".") if "." in digits else digits)


def _part(found: re.Match[str], name: str) -> Quantity:
    return Quantity(*found.span(name), number_key(int(found[name])))


def _time(found: re.Match[str]) -> Quantity:
    if found["clock"]:
        hour, minute = 12 * (found["clock"].lower() != "midnight"), 0
    else:
        hour, minute = int(found["hour"]), int(found["minute"] or found["minute_of_24"] or 0)
    if found["half"]:
        hour = hour % 12 + 12 * (found["half"].lower() == "p")
    also = () if minute else (number_key(hour % 12 or 12),)
    return Quantity(*found.span(), f"#{hour % 24}:{minute:02}", also)


def _number(found: re.Match[str]) -> Quantity:
    (start, end), suffix = found.span(), (found["suffix"] or "").lower()
    value, before = (
        Decimal(re.sub("[,\u202f]", "", found["digits"])),
        found.string[max(start - 2, 0) : start],
    )
    if re.fullmatch(r"[\s(=:]?[-−]", before):  # and not a range, or COVID-19
        start, value = start - 1, -value
    scaled = value * (_SUFFIXES.get(suffix) or _SCALES.get((found["scale"] or "").lower(), 1))
    if suffix and not before.endswith(("$", "€", "£")):  # 100m may be metres
        return Quantity(start, end, number_key(value), (number_key(scaled),))
    return Quantity(start, end, number_key(scaled))


def _spelt(words: str) -> int:
    total = group = 0
    for word in re.split("[ -]", words.casefold()):
        if (scale := _SCALES.get(word)) is None:
            group += _VALUES.get(word, 0)
        elif scale <= 100:
            group = (group or 1) * scale
        else:
            total, group = total + (group or 1) * scale, 0
    return total + group
