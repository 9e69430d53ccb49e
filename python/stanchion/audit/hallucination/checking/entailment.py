"""Whether one text follows from another, by a natural language inference (NLI) model."""

import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AutoModelForSequenceClassification

from stanchion.audit.hallucination.checking.terms import Span
from stanchion.common.lm.batching import by_length
from stanchion.common.lm.loading import context_length, load_model
from stanchion.common.lm.products import quick_products
from stanchion.common.lm.states import catch

_TOKENS_PER_PASS = 512


class Inference(NamedTuple):
    """The states and their places are of the claim's tokens."""

    log_probabilities: dict[str, float]
    states: Tensor
    spans: list[Span]


class Entailment:
    def __init__(
        self, name: str | Path, device: str | torch.device | None, dtype: str | None = None
    ) -> None:
        self._model, self._tokenizer = load_model(
            name, device=device, dtype=dtype, auto_class=AutoModelForSequenceClassification
        )
        names = self._model.config.id2label
        self._labels = [names[number].lower() for number in range(len(names))]
        if "entailment" not in self._labels:
            raise ValueError(
                f"nli_model must have the label 'entailment', got {', '.join(self._labels)}"
            )
        limit = self._tokenizer.model_max_length
        self._max_tokens = min(limit, context_length(self._model) or limit)
        self._lock = threading.Lock()  # the tokenizer and `_narrow` keep state
        for module in self._model.modules():
            if self._model.config.model_type == "deberta-v2" and hasattr(module, "pos_ebd_size"):
                module.register_forward_pre_hook(_narrow, with_kwargs=True)

    def infer(self, pairs: Sequence[tuple[str, str]], *, cut: bool = False) -> list[Inference]:
        """For each premise and claim. A pair that is too long is `cut`, or else refused."""
        with self._lock, torch.inference_mode(), quick_products(self._model.device):
            found = self._infer(list(dict.fromkeys(pairs)), cut) if pairs else {}
        return [found[pair] for pair in pairs]

    def _infer(
        self, distinct: list[tuple[str, str]], cut: bool
    ) -> dict[tuple[str, str], Inference]:
        encoded = self._tokenizer(
            distinct,
            truncation=cut,
            max_length=self._max_tokens if cut else None,
            split_special_tokens=True,
            return_offsets_mapping=True,
            verbose=False,
        )
        offsets, lengths = encoded.pop("offset_mapping"), [*map(len, encoded["input_ids"])]
        if max(lengths) > self._max_tokens:
            raise ValueError(
                f"two samples, each after the question, must fit the NLI model's "
                f"{self._max_tokens:,} tokens, got {max(lengths):,}"
            )
        found = {}
        for rows in by_length(lengths, _TOKENS_PER_PASS):
            batch = {name: [values[k] for k in rows] for name, values in encoded.items()}
            inputs = self._tokenizer.pad(
                batch, padding_side="right", return_tensors="pt", verbose=False
            )
            _, (body,), output = catch(
                self._model,
                inputs.to(self._model.device),
                leaving=[self._model.base_model],
                stop=False,
            )
            logs = output.logits.float().log_softmax(-1).tolist()
            for k, own_logs, states in zip(rows, logs, body[0], strict=True):
                claim = [n for n, part in enumerate(encoded.sequence_ids(k)) if part == 1]
                by_label = dict(zip(self._labels, own_logs, strict=True))
                found[distinct[k]] = Inference(
                    by_label, states[claim], [offsets[k][n] for n in claim]
                )
        return found


def _narrow(attention: Any, args: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """DeBERTa scores every distance that it knows. Short pairs need few, and give the same."""
    distances, half = options["rel_embeddings"], len(options["rel_embeddings"]) // 2
    attention.pos_ebd_size = reach = min(options["relative_pos"].shape[-1], half)
    return args, options | {"rel_embeddings": distances[half - reach : half + reach]}
