"""An online guess at the log of an answer's length, from cheap features of its request."""

import math
import re
import zlib
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

FIRST_GUESS = 256  # with no history, requests then go by the length of their prompts
WIDTH = 2**14

_CHARACTERS_PER_END, _FIRST_WORDS, _LAST_WORDS, _STEM = 600, 48, 24, 5
_NOISE = 0.6  # the variance of a log length around the best guess
_LEAST_VARIANCE = 0.02  # of a weight, so that it goes on following the traffic
_BIAS, _ASKED, _FIXED = 0, 1, 2  # the weights that are not hashed
_TRUST_IN_ASKED = 0.6
_WORD = re.compile(r"\w+|[?:`\n]")
_COUNTS = {"a single": 1, "a few": 3, "a hundred": 100, "a thousand": 1000} | {
    word: k for k, word in enumerate("one two three four five six seven eight nine ten".split(), 1)
}
_TOKENS_IN = {"character": 0.25, "token": 1, "word": 1.3, "line": 12, "sentence": 25}
_TOKENS_IN |= {"bullet": 25, "stanza": 40, "paragraph": 100, "page": 650}
_ASKED_FOR = re.compile(
    rf"\b(\d[\d,]{{0,6}}|{'|'.join(_COUNTS)})\+?[ -](?:short |or \w+ )?"
    rf"({'|'.join(_TOKENS_IN)})s?\b"
)


class Terms(NamedTuple):
    places: NDArray[np.intp]
    values: NDArray[np.float32]
    asks_for_a_length: bool


def terms_of(
    text: str | None,
    vector: NDArray[np.float32] | None,
    system: str | None,
    input_tokens: int | None,
    max_tokens: int | None,
) -> Terms:
    """A value is how far that feature is expected to move a log length."""
    named: dict[str, float] = {}
    if text := _ends(text):
        words = [word[:_STEM] for word in _WORD.findall(text)]
        del words[_FIRST_WORDS:-_LAST_WORDS]
        named = dict.fromkeys(words, 0.3 / max(len({*words}), 1) ** 0.25)
        named |= {"^" + " ".join(words[:count]): 0.22 for count in (1, 2)}
    if system := _ends(system):
        named[f"system {system}"] = 0.8
    if input_tokens is not None:
        share, whole = math.modf(math.log2(1 + input_tokens) / 1.5)
        named |= {f"in {whole}": 0.6 * (1 - share), f"in {whole + 1}": 0.6 * share}
    if max_tokens is not None:
        named[f"limit {max_tokens.bit_length()}"] = 0.5
    if vector is not None:
        named |= {f"vector {k}": value for k, value in enumerate(vector.tolist())}
    codes = np.array([zlib.crc32(name.encode(errors="replace")) for name in named], np.int64)
    # A random sign makes the collisions cancel.
    values = np.array([*named.values()]) * (1 - 2 * (codes >> 31))
    asked = _asked_tokens(text) or _asked_tokens(system)
    return Terms(
        np.concatenate([[_BIAS, _ASKED], _FIXED + codes % (WIDTH - _FIXED)]),
        np.concatenate(
            [[3, 0.3 * math.log(asked / FIRST_GUESS) if asked else 0], values], dtype="f4"
        ),
        bool(asked),
    )


def _ends(text: str | None) -> str:
    """Where a prompt's instructions usually stand."""
    if text and len(text) > 2 * _CHARACTERS_PER_END:
        text = f"{text[:_CHARACTERS_PER_END]} {text[-_CHARACTERS_PER_END:]}"
    return (text or "").casefold()


def _asked_tokens(text: str | None) -> float:
    found = _ASKED_FOR.findall(text or "")
    sizes = ((_COUNTS.get(n) or int(n.replace(",", ""))) * _TOKENS_IN[unit] for n, unit in found)
    return min(max(sizes, default=0), 8192)


class Regression:
    """Bayesian, with a variance for each weight alone. A step costs as much as its features."""

    def __init__(self) -> None:
        self.weights, self.variances = np.zeros(WIDTH, np.float32), np.ones(WIDTH, np.float32)
        self.weights[[_BIAS, _ASKED]] = math.log1p(FIRST_GUESS) / 3, _TRUST_IN_ASKED / 0.3

    def guess(self, terms: Terms) -> float:
        return float(self.weights[terms.places] @ terms.values)

    def learn(self, terms: Terms, length: int) -> None:
        variances = self.variances[terms.places]
        gains = variances * terms.values
        steps = gains / (gains @ terms.values + _NOISE)
        self.weights[terms.places] += steps * (math.log1p(length) - self.guess(terms))
        least = _LEAST_VARIANCE / np.where(terms.places == _BIAS, 100, 1)
        self.variances[terms.places] = np.maximum(variances - steps * gains, least)
