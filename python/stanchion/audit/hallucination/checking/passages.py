"""Evidence as segments that can be looked up: sentences of prose, and fields of JSON."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from stanchion.audit.hallucination.checking.terms import (
    Kind,
    Term,
    key_of_word,
    sentences_of,
    terms_of,
)

_JSON_TOKEN = re.compile(r'"(?:[^"\\]++|\\.)*+"|[{}\[\]:]|[^\s,{}\[\]:"]+')
_JSON_CHARACTER = re.compile(r"\\ud[89ab]..\\ud[c-f]..|\\u....|\\.|.", re.DOTALL | re.IGNORECASE)
_WORD_IN_A_KEY = re.compile(r"(?<=[a-z])(?=[A-Z])|[_\s]+")
_DENIALS, _UNKNOWN = ("false", "no"), ("null", "none", "")
_LONGEST_FIELD, _LONGEST_NAME = 80, 40  # characters; a longer value is prose


class Segment(NamedTuple):
    """`text` is what a model reads, which for a field is its name and its value."""

    passage: int
    start: int
    end: int
    text: str
    terms: list[Term]
    is_field: bool = False
    is_unknown: bool = False  # a field without a value


def segments_of(passages: Sequence[str]) -> list[Segment]:
    return [
        segment
        for number, passage in enumerate(passages)
        for segment in (_fields if _is_json(passage) else _prose)(number, passage)
    ]


def _prose(number: int, passage: str) -> Iterator[Segment]:
    return (Segment(number, *sentence) for sentence in sentences_of(passage))


def _is_json(text: str) -> bool:
    try:
        return text.lstrip()[:1] in ("{", "[") and bool(json.loads(text))
    except (ValueError, RecursionError):
        return False


@dataclass
class _Level:
    """An object or a list that is open. An object in a list goes by its first short text."""

    is_list: bool
    key: str = ""
    key_start: int = 0
    name: str | None = None


def _fields(number: int, passage: str) -> Iterator[Segment]:
    levels: list[_Level] = []
    tokens = list(_JSON_TOKEN.finditer(passage))
    for token, following in pairwise(tokens):
        if token[0] in "{[":
            is_record = token[0] == "{" and bool(levels) and levels[-1].is_list
            levels.append(_Level(token[0] == "[", name="" if is_record else None))
        elif token[0] in "}]":
            levels.pop()
        elif following[0] == ":":
            levels[-1].key, levels[-1].key_start = _decoded(token[0])[:60], token.start()
        elif token[0] != ":":
            yield from _field(number, token, levels[-4:])


def _decoded(token: str) -> str:
    return json.loads(token).encode(errors="replace").decode() if token[0] == '"' else token


def _field(number: int, token: re.Match[str], levels: list[_Level]) -> Iterator[Segment]:
    value, level = _decoded(token[0]), levels[-1]
    if len(value) > _LONGEST_FIELD:
        places: Sequence[int] = range(1, len(token[0]))
        if "\\" in token[0]:
            places = [each.start() for each in _JSON_CHARACTER.finditer(token[0], 1)]
        for start, end, text, terms in sentences_of(value):
            yield Segment(
                number, token.start() + places[start], token.start() + places[end], text, terms
            )
        return
    keys = [each.key for each in levels if each.key][-2:]
    words = [_WORD_IN_A_KEY.sub(" ", key).lower() for key in keys]
    names = [each.name for each in levels if each.name][-1:]
    is_unknown, is_denied = value.lower() in _UNKNOWN, value.lower() in _DENIALS
    shown = "unknown" if is_unknown else "no" if is_denied else "yes" if value == "true" else value
    terms = [*_name_terms(" ".join([*names, *words[:-1]]))]
    terms += [term._replace(negated=is_denied) for term in _key_terms("".join(words[-1:]))]
    terms += terms_of(value) if shown == value and not is_denied else []
    start = token.start() if level.is_list else level.key_start
    text = f"{', '.join([*names, *words])}: {shown}.".removeprefix(": ")
    yield Segment(number, start, token.end(), text, terms, True, is_unknown)
    if level.name == "" and token[0][0] == '"' and value[:1].isalpha():
        level.name = value[:_LONGEST_NAME]


_name_terms = lru_cache(maxsize=1000)(terms_of)  # records repeat their names


@lru_cache(maxsize=1000)
def _key_terms(words: str) -> list[Term]:
    """TakeOut is also takeout."""
    parts = words.split()
    joined = [key_of_word(a + b) for a, b in pairwise(parts)]
    return terms_of(words) + [Term(0, 0, key, (), Kind.WORD, False) for key in joined]
