"""Discrete semantic entropy (Farquhar et al., 2024), with a natural language inference model."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import torch
from scipy import stats
from transformers import AutoModelForSequenceClassification

from stanchion.audit.hallucination._overlap import words_of
from stanchion.common.lm.loading import context_length, load_model
from stanchion.common.training import inference

_PAIRS_PER_PASS = 16


class Entailment:
    def __init__(self, name: str | Path, device: torch.device) -> None:
        self.model, self._tokenizer = load_model(
            name, device=device, auto_class=AutoModelForSequenceClassification
        )
        labels = {label.lower(): number for number, label in self.model.config.id2label.items()}
        if "entailment" not in labels:
            raise ValueError(f"nli_model must have the label 'entailment', got {', '.join(labels)}")
        self._entailment = labels["entailment"]
        limit = self._tokenizer.model_max_length
        self._max_tokens = min(limit, context_length(self.model) or limit)

    def semantic_entropy(self, question: str, samples: Sequence[str]) -> float:
        """Samples share a meaning if each, after the question, entails the other.

        A sample joins the first meaning whose first sample it matches. Samples with the same words
        are merged without asking the model.
        """
        counts = Counter(map(words_of, samples))
        claims = {words_of(sample): f"{question} {sample}" for sample in reversed(samples)}
        open_answers, sizes = list(counts), []
        while open_answers:
            first, *others = open_answers
            forward = self._entails([(claims[first], claims[other]) for other in others])
            entailed = [other for other, holds in zip(others, forward, strict=True) if holds]
            backward = self._entails([(claims[other], claims[first]) for other in entailed])
            same = [other for other, holds in zip(entailed, backward, strict=True) if holds]
            sizes.append(sum(counts[answer] for answer in [first, *same]))
            open_answers = [other for other in others if other not in same]
        return float(stats.entropy(sizes))

    def _entails(self, pairs: list[tuple[str, str]]) -> list[bool]:
        verdicts: list[bool] = []
        for first in range(0, len(pairs), _PAIRS_PER_PASS):
            inputs = self._tokenizer(
                pairs[first : first + _PAIRS_PER_PASS],
                padding=True,
                split_special_tokens=True,
                return_tensors="pt",
                verbose=False,
            )
            if (length := inputs["input_ids"].shape[1]) > self._max_tokens:
                raise ValueError(
                    f"two samples, each after the question, must fit the NLI model's "
                    f"{self._max_tokens:,} tokens, got {length:,}"
                )
            with inference(self.model):
                logits = self.model(**inputs.to(self.model.device)).logits
            verdicts += (logits.argmax(dim=-1) == self._entailment).tolist()
        return verdicts
