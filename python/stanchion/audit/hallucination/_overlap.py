"""Word overlap between texts, which is the plainest baseline."""

import re
import unicodedata
from collections.abc import Sequence
from functools import partial
from itertools import combinations
from statistics import fmean
from typing import Any

from rapidfuzz.distance import LCSseq

# Chinese and Japanese put no spaces between words, so each character counts as one. Combining
# marks, such as the vowels of Indic scripts, stay in their word.
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"
_LETTER = rf"(?:[^\W_{_UNSPACED}]|[\u0900-\u0963\u0966-\u0eff])"
_NUMBER = r"(?:(?<![\w-])-)?\d+(?:[.,]\d+)*"  # -2.5 is one word, and 1914-1918 two
_WORD = re.compile(rf"[{_UNSPACED}]|{_NUMBER}{_LETTER}*|{_LETTER}+")
_THOUSANDS_COMMA = re.compile(r"(?<=\d),(?=\d{3}\b)")
_LATIN_ACCENTS = re.compile("[\u0300-\u036f]")

Words = tuple[str, ...]


def words_of(text: str) -> Words:
    """Without letter case, accents or punctuation, unless there is nothing but punctuation."""
    plain = _LATIN_ACCENTS.sub("", unicodedata.normalize("NFKD", text).casefold())
    plain = _THOUSANDS_COMMA.sub("", plain).replace("−", "-")
    return tuple(_WORD.findall(unicodedata.normalize("NFC", plain)) or plain.split())


def rouge_l(first: Words, second: Words) -> float:
    """The F1 of the longest common subsequence."""
    total = len(first) + len(second)
    return 2 * LCSseq.similarity(first, second) / total if total else 1.0


def lexical_distance(samples: Sequence[Words]) -> float:
    return 1 - fmean(rouge_l(first, second) for first, second in combinations(samples, 2))


def signals(response: str, samples: Sequence[str]) -> dict[str, Any]:
    """Those of a `Detection` that words give, from its non-empty samples."""
    found: dict[str, Any] = {"answer_length": len(words_of(response))}
    if words := [*map(words_of, samples)]:
        found |= {"lexical_distance": lexical_distance(words), "distinct_answers": len(set(words))}
    return found


def most_central(samples: Sequence[str]) -> str:
    words = [*map(words_of, samples)]
    return max(samples, key=lambda text: sum(map(partial(rouge_l, words_of(text)), words)))
