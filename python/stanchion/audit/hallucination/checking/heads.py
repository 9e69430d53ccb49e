"""The fitted heads, from measurements to risks. `stanchion reproduce hallucination` fits them."""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit, logit

from stanchion._arrays import Floats
from stanchion.audit.hallucination.checking.measuring import Measured
from stanchion.audit.hallucination.checking.terms import Sentence
from stanchion.common.files.stored import digest, load_state, save_state

BUCKETS = 2**16
_KIND, _FORMAT_VERSION = "hallucination heads", 1
_SURE = 1e-4
_LONG = 3  # sentences


@dataclass(frozen=True)
class Heads:
    """The arrays are:

    - `vocabulary`: for hashed terms, their rarity, and how often they were wrong when missing.
    - `reader_probe` and `nli_probe`: linear maps from a term's states to a few scores.
    - `columns`, `thresholds` and `leaves`: full binary trees, whose sum is a term's log odds.
    - `sentence`: logistic weights, for a sentence against its context.
    - `short` and `long`: likewise against samples, by the length of the response.
    - `power`: for `pooled`. `span_threshold`: for `smoothed` terms.
    """

    arrays: Mapping[str, NDArray[Any]]

    @classmethod
    def load(cls, path: Path) -> "Heads":
        return cls(load_state(path, _KIND, _FORMAT_VERSION)[1])

    def save(self, path: Path, credit: str) -> None:
        save_state(path, _KIND, _FORMAT_VERSION, {"credit": credit}, self.arrays)

    def digest(self) -> str:
        return digest([zlib.crc32(self.arrays[name].tobytes()) for name in sorted(self.arrays)])

    def term_risks(self, measured: Measured) -> Floats:
        inputs = term_inputs(measured, self.looked_up(measured), self.probed(measured))
        columns, thresholds, leaves = (self.arrays[n] for n in ("columns", "thresholds", "leaves"))
        return np.asarray(expit(tree_sums(inputs, columns, thresholds, leaves)))

    def looked_up(self, measured: Measured) -> Floats:
        return np.asarray(self.arrays["vocabulary"][buckets(measured.claims)], np.float32)

    def probed(self, measured: Measured) -> Floats | None:
        if measured.reader_states is None or measured.nli_states is None:
            return None
        probes = self.arrays["reader_probe"], self.arrays["nli_probe"]
        return np.hstack([*map(linear, (measured.reader_states, measured.nli_states), probes)])

    def context_risks(self, claims: Sequence[Sentence], term_risks: Floats) -> Floats:
        return np.asarray(
            expit(linear(sentence_inputs(claims, term_risks), self.arrays["sentence"]))
        )

    def sample_risks(self, measured: Measured) -> Floats:
        length = length_of(measured)
        return np.asarray(expit(linear(sample_inputs(measured, length), self.arrays[length])))


@cache
def shipped(tier: str) -> Heads:
    return Heads.load(Path(__file__).with_name(f"{tier}.safetensors"))


def linear(inputs: Floats, weights: Floats) -> Floats:
    """The last weight is the intercept. einsum wakes no BLAS threads, which would slow torch's."""
    return np.asarray(np.einsum("ij,j...->i...", inputs, weights[:-1]) + weights[-1])


def buckets(claims: Sequence[Sentence]) -> list[int]:
    """All numbers share one."""
    keys = (term.key for claim in claims for term in claim.terms)
    return [zlib.crc32(key[: 1 if key[0] == "#" else None].encode()) % BUCKETS for key in keys]


def bounds(claims: Sequence[Sentence]) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Where each claim's terms start, and how many they are."""
    counts = np.array([len(claim.terms) for claim in claims])
    return counts.cumsum() - counts, counts


def smoothed(claims: Sequence[Sentence], values: Floats) -> Floats:
    """Each term's value, with half of its weight given to its neighbours in the sentence."""
    starts, counts = bounds(claims)
    before, after = np.arange(len(values)) - 1, np.arange(len(values)) + 1
    before[starts] += 1
    after[starts + counts - 1] -= 1
    return np.asarray(values / 2 + (values[before] + values[after]) / 4)


def term_inputs(measured: Measured, vocabulary: Floats, probed: Floats | None) -> Floats:
    """The features of words, followed by scores that rise with the risk."""
    assert measured.term_features is not None
    starts, counts = bounds(measured.claims)
    scores = np.hstack(
        [vocabulary * measured.term_features[:, :1], *([] if probed is None else [probed])]
    )
    around = smoothed(measured.claims, smoothed(measured.claims, scores))
    by_sentence = [
        np.add.reduceat(scores, starts) / counts[:, None],
        np.maximum.reduceat(scores, starts),
    ]
    if (logs := measured.context_inferences) is not None:
        by_sentence.append(logs[:, :2] * [1, -1])
    repeated = np.repeat(np.hstack(by_sentence), counts, axis=0)
    return np.hstack([measured.term_features, scores, around, repeated], dtype=np.float32)


def tree_sums(inputs: Floats, columns: NDArray[Any], thresholds: Floats, leaves: Floats) -> Floats:
    """Node k has the children 2k + 1 and 2k + 2."""
    trees, inner = columns.shape
    node, first = np.zeros((len(inputs), trees), np.intp), np.arange(trees) * inner
    rows = np.arange(len(inputs))[:, None] * inputs.shape[1]
    for _ in range(inner.bit_length()):
        at = first + node
        node = 2 * node + 1 + (inputs.take(rows + columns.take(at)) > thresholds.take(at))
    return np.asarray(leaves.take(np.arange(trees) * (inner + 1) - inner + node).sum(1))


def sentence_inputs(claims: Sequence[Sentence], term_risks: Floats) -> Floats:
    starts, counts = bounds(claims)
    total = np.add.reduceat(term_risks, starts)
    risks = np.column_stack([np.maximum.reduceat(term_risks, starts), total / counts])
    return np.column_stack([logit(risks.clip(_SURE, 1 - _SURE)), np.log(total + _SURE)])


def length_of(measured: Measured) -> str:
    """A long answer's samples may leave a true thing out, and a short one's hardly can."""
    return "long" if len(measured.claims) >= _LONG else "short"


def sample_inputs(measured: Measured, length: str) -> Floats:
    """Each sentence's features, and their means over the response. All rise with the risk."""
    assert measured.agreement is not None
    features = measured.agreement.features
    # On short answers entailment gained nothing here, and only serves to find contradictions.
    if measured.sample_inferences is not None and length == "long":
        against, along, _ = np.exp(measured.sample_inferences).transpose(2, 0, 1)
        found = (
            against.mean(1),
            1 - along.mean(1),
            1 - along.max(1),
            (against / (against + along)).mean(1),
        )
        odds = np.log(against / along).mean(1) / 5, -np.log(along).mean(1) / 5  # on a like scale
        features = np.column_stack([features, *found, *odds])
    return np.hstack([features, np.broadcast_to(features.mean(0), features.shape)])


def pooled(risks: Floats, power: float) -> float:
    """The risk that any sentence is wrong: as if they were independent at a power of 1, and that of
    the worst at a high one. Errors come together, so the truth lies between."""
    hazards = -np.log1p(-risks.clip(max=1 - _SURE))
    return float(-np.expm1(-np.linalg.norm(hazards, power)))
