"""A text as sentences, and a sentence as the terms that carry its facts."""

import re
import threading
import unicodedata
from collections.abc import Iterator
from enum import IntEnum
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

from icu4py.breakers import SentenceBreaker, WordBreaker
from Stemmer import Stemmer

from stanchion.audit.hallucination.checking.quantities import MONTHS, number_key, quantities
from stanchion.audit.hallucination.checking.units import UNITS, amounts

Span = tuple[int, int]

LONGEST_SENTENCE = 700  # bytes; a longer one is cut between words
_NEGATED_TERMS = 3

_FUNCTION_WORDS = frozenset(
    """
    a about additionally also although am among an and another any are as at be because been
    being both but by can could did do does doing due during each either etc for from further
    furthermore had has have having he her here hers herself him himself his how however i if in
    including into is it its itself just like may me might moreover much must my of on onto or
    other others our ours out overall per quite rather really s shall she should so some such
    than that the their theirs them themselves then there therefore these they this those though
    through thus to too up upon us very via was we well were what when where whereas whether
    which while who whom whose why will with within would yet you your yours yourself
""".split()
)
_NEGATIONS = frozenset(
    """
    no not never none nor neither nobody nothing nowhere cannot without unable lack lacks lacked
    lacking non
""".split()
)
_CLAUSE_ENDS = frozenset([*";:()—.,", "but", "although", "while", "whereas", "however", "because"])
_VAGUE_NUMBERS = frozenset(["one", "first", "second"])
_SAME = {
    **{month[:3]: month for month in MONTHS},
    **{"sept": "september", "%": "percent", "$": "dollar", "usd": "dollar", "€": "euro"},
    **{"eur": "euro", "£": "pound", "gbp": "pound", "°": "degree"},
}
_ROMAN = "ii iii iv v vi vii viii ix x xi xii xiii xiv xv xvi xvii xviii xix xx".split()
_ACCENTS = re.compile("[\u0300-\u036f]")
_CONTRACTION = re.compile(r"'(s|re|ve|ll|d|m)$")
_ARTICLE = re.compile(r"\b[Aa]n? $")
_WRAPPED_LINE = re.compile(r"(?<=[a-z,]{2})\n(?=[a-z]{2})")
_LIST_MARK = re.compile(r"[\s#>]*(?:[-*•+] +|\(?\d{1,2}[.)](?:\s+|$))?")
# ICU breaks after these. Its own list of exceptions is slow, and joins what follows "NATO.".
_NOT_AN_END = re.compile(
    r"(?:(?<![\w°'’/-])[A-Z]|\b(?:Mr|Mrs|Ms|Dr|St|Mt|Prof|Gen|Gov|Sen|Rep|Rev|Lt|Col|Sgt|Capt|vs?"
    r"|e\.g|i\.e))\. .$|\b(?:Jan|Feb|Mar|Apr|Ju[nl]|Aug|Sept?|Oct|Nov|Dec|pp?|Fig|Vol)\. \d$"
)
_STEMMER, _STEMMING = Stemmer("english", 0), threading.Lock()


class Kind(IntEnum):
    WORD = 0
    OPENING = 1  # has a capital where any word would, so it may be a name
    NAME = 2
    NUMBER = 3
    NEGATION = 4


class Term(NamedTuple):
    """Two terms say the same if their keys are equal, or one's key is in the other's `also`, or
    they are of one amount."""

    start: int
    end: int
    key: str
    also: tuple[str, ...]
    kind: Kind
    negated: bool


_Reading = tuple[str, tuple[str, ...], Kind | None]  # a word's `key`, `also` and `kind`


class Sentence(NamedTuple):
    start: int
    end: int
    text: str
    terms: list[Term]  # with places in the whole text


def sentences_of(text: str, start: int = 0, end: int | None = None) -> list[Sentence]:
    """Those that have a word, without the marks of lists."""
    found = []
    for first, last in _sentence_spans(text[start:end]):
        part = text[start + first : start + last]
        if any(map(str.isalnum, part)):
            terms = terms_of(part, start + first) or _any_words(part, start + first)
            found.append(Sentence(start + first, start + last, part, terms))
    return found


def _sentence_spans(text: str) -> Iterator[Span]:
    start = end = 0
    # By the pieces' lengths, since ICU counts in UTF-16.
    for piece in SentenceBreaker(_WRAPPED_LINE.sub(" ", text), "en"):
        end += len(piece)
        if end < len(text) and _NOT_AN_END.search(piece[-8:] + text[end]):
            continue
        mark = _LIST_MARK.match(text, start, end)
        if mark and (mark.end() < end or end == len(text)):
            # "42." can be a whole answer.
            start = mark.end() if mark.end() < end else start
            yield from _cut(text, start, start + len(text[start:end].rstrip()))
        start = end


def _cut(text: str, start: int, end: int) -> Iterator[Span]:
    if len(text[start:end].encode()) > LONGEST_SENTENCE:
        size, place = 0, start
        for word in WordBreaker(text[start:end], "en"):
            for first in range(0, len(word), 100):
                piece = word[first : first + 100]
                if (size := size + len(piece.encode())) > LONGEST_SENTENCE:
                    yield start, place
                    start, size = place, len(piece.encode())
                place += len(piece)
    yield start, end


def terms_of(text: str, offset: int = 0) -> list[Term]:
    """Its words and numbers, but for those such as "the" that state nothing."""
    terms: list[Term] = []
    negated, is_opening = 0, True
    for start, end, (key, also, kind) in _words(text):
        if kind is None and key == "a" and not is_opening and text[start] == "A":  # "vitamin A"
            kind = Kind.NAME
        if kind is None:
            is_opening = key in ':."“*(' or (is_opening and not key.isalpha())
            if negated:
                # A comma goes on with a list, as in "no pets, music or smoking".
                is_list = key == "," and terms[-1].negated and " or " in text[end:]
                goes_on = key == "or" or is_list
                negated = max(negated, 2) if goes_on else negated * (key not in _CLAUSE_ENDS)
            continue
        kind = Kind.OPENING if is_opening and kind is Kind.NAME else kind
        if text[start - 1] == "-" and terms and terms[-1].end + 1 == start + offset:
            also += _joined(text, terms[-1].start - offset, end)
            terms[-1] = terms[-1]._replace(also=terms[-1].also + also[-1:])
        if (word := text[start:end]) in UNITS:
            if terms and terms[-1].end + 1 == start + offset:
                also += (same := amounts(terms[-1].key, word))
                terms[-1] = terms[-1]._replace(also=terms[-1].also + same)
            elif _ARTICLE.search(text, max(start - 8, 0), start):
                also += amounts("#0.5" if "half" in text[max(start - 8, 0) : start] else "#1", word)
        terms.append(Term(start + offset, end + offset, key, also, kind, negated > 0))
        is_opening, negated = False, negated and negated - 1
        if kind is Kind.NEGATION and not text.startswith((" only", " just"), end):
            negated = _NEGATED_TERMS
    return terms


def _any_words(text: str, offset: int) -> list[Term]:
    """ "A" and "Both" are whole answers."""
    return [
        Term(start + offset, end + offset, key, (), Kind.WORD, False)
        for start, end, (key, _, _) in _words(text)
        if key[:1].isalnum()
    ]


def _joined(text: str, start: int, end: int) -> tuple[str, ...]:
    """Wi-Fi is also WiFi."""
    return (key_of_word(text[start:end].replace("-", "")),)


def _words(text: str) -> Iterator[tuple[int, int, _Reading]]:
    """Function words and marks have no kind."""
    place = 0
    for start, end, key, also in [*quantities(text), (len(text), len(text), "", ())]:
        # ICU breaks at every space, so what lies between two is split once and remembered.
        for run in text[place:start].split(" "):
            for first, last, reading in (_recent if len(run) < 30 else _pieces)(run):
                yield place + first, place + last, reading
            place += len(run) + 1
        if key:
            kind = Kind.WORD if text[start:end].lower() in _VAGUE_NUMBERS else Kind.NUMBER
            yield start, end, (key, also, kind if key[0] == "#" else Kind.NAME)
        place = end


def _pieces(run: str) -> list[tuple[int, int, _Reading]]:
    pieces = [run] if run.isascii() and run.isalpha() else [*WordBreaker(run, "en")]
    ends = accumulate(map(len, pieces))
    return [(e - len(p), e, _read_word(p[:60])) for p, e in zip(pieces, ends, strict=True)]


_recent = lru_cache(maxsize=50_000)(_pieces)


def key_of_word(word: str) -> str:
    return _read_word(word[:60])[0]


@lru_cache(maxsize=50_000)
def _read_word(word: str) -> _Reading:
    plain = _ACCENTS.sub("", unicodedata.normalize("NFKD", word).casefold()).replace("’", "'")
    plain = _CONTRACTION.sub("", plain)
    if plain in _NEGATIONS or plain.endswith("n't"):
        return "not", (), Kind.NEGATION
    is_capital = word[0].isupper()
    is_name = word == "May" or (len(word) > 1 and word in ("US", "IT", "WHO"))
    if not is_name and (plain in _FUNCTION_WORDS or not (word[0].isalnum() or plain in _SAME)):
        return plain, (), None
    if word.isupper() and plain in _ROMAN:
        return plain, (number_key(_ROMAN.index(plain) + 2),), Kind.NAME
    plain = _SAME.get(plain, plain) if is_capital or not word.isalpha() else plain
    if plain in MONTHS:
        return plain, (), Kind.NAME if is_capital else Kind.WORD
    with _STEMMING:
        stem: str = _STEMMER.stemWord(plain.replace(".", ""))
    return stem, (), Kind.NAME if is_capital else Kind.WORD
