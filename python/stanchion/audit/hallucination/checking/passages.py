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
    Span,
    Term,
    key_of_word,
    sentences_of,
    terms_of,
)

_JSON_TOKEN = re.compile(r'"(?:[^"\\]++|\\.)*+"|[{}\[\]:]|[^\s,{}\[\]:"]+')
_JSON_OPENING = re.compile(r'\[\s*\{\s*"|\{\s*"|\A\s*\[')
_DECODER, _MOST_FAILURES = json.JSONDecoder(), 50  # each may have read the whole text
_JSON_CHARACTER = re.compile(r"\\ud[89ab]..\\ud[c-f]..|\\u....|\\.|.", re.DOTALL | re.IGNORECASE)
_WORD_IN_A_KEY = re.compile(r"(?<=[a-z])(?=[A-Z])|[_\s]+")
_DENIALS, _UNKNOWN = ("false", "no"), ("null", "none", "")
_LONGEST_KEPT = 20_000  # characters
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
        for number, text in enumerate(passages)
        for segment in (_recent if len(text) <= _LONGEST_KEPT else _segments)(number, text)
    ]


def _segments(number: int, passage: str) -> list[Segment]:
    found, place = list[Segment](), 0
    for start, end in _json_spans(passage):
        found += _prose(number, passage, place, start)
        found += _fields(number, passage, start, place := end)
    return [*found, *_prose(number, passage, place, len(passage))]


_recent = lru_cache(maxsize=16)(_segments)  # a system prompt comes with every answer


def _prose(number: int, passage: str, start: int, end: int) -> list[Segment]:
    sentences = sentences_of(passage, start, end) if start < end else []
    return [Segment(number, *sentence) for sentence in sentences]


def _json_spans(text: str) -> Iterator[Span]:
    """A whole text, or objects within one, as a prompt has them. "[1]" there is a citation."""
    place = failures = 0
    while failures < _MOST_FAILURES and (opening := _JSON_OPENING.search(text, place)):
        start = opening.end() - len(opening[0].lstrip())
        try:
            _, place = _DECODER.raw_decode(text, start)
        except (ValueError, RecursionError):
            place, failures = start + 1, failures + 1
        else:
            if "{" in opening[0] or not text[place:].strip():
                yield start, place


@dataclass
class _Level:
    """An object or a list that is open. An object in a list goes by its first short text."""

    is_list: bool
    key: str = ""
    key_start: int = 0
    name: str | None = None


def _fields(number: int, passage: str, start: int, end: int) -> Iterator[Segment]:
    levels: list[_Level] = []
    tokens = list(_JSON_TOKEN.finditer(passage, start, end))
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
