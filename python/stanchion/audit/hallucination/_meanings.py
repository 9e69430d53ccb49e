"""Discrete semantic entropy (Farquhar et al., 2024), with a natural language inference model."""

from collections import Counter
from collections.abc import Sequence

from scipy import stats

from stanchion.audit.hallucination._overlap import words_of
from stanchion.audit.hallucination.checking.entailment import Entailment


def semantic_entropy(model: Entailment, question: str, samples: Sequence[str]) -> float:
    """Samples share a meaning if each, after the question, entails the other.

    A sample joins the first meaning whose first sample it matches. Samples with the same words are
    merged without asking the model.
    """

    def entails(pairs: list[tuple[str, str]]) -> list[bool]:
        found = (each.log_probabilities for each in model.infer(pairs))
        return [logs["entailment"] == max(logs.values()) for logs in found]

    counts = Counter(map(words_of, samples))
    claims = {words_of(sample): f"{question} {sample}" for sample in reversed(samples)}
    open_answers, sizes = list(counts), []
    while open_answers:
        first, *others = open_answers
        forward = entails([(claims[first], claims[other]) for other in others])
        entailed = [other for other, holds in zip(others, forward, strict=True) if holds]
        backward = entails([(claims[other], claims[first]) for other in entailed])
        same = [other for other, holds in zip(entailed, backward, strict=True) if holds]
        sizes.append(sum(counts[answer] for answer in [first, *same]))
        open_answers = [other for other in others if other not in same]
    return float(stats.entropy(sizes))
