"""A small language model reads the response after its context, and shows how it took each term."""

import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from stanchion._arrays import Floats
from stanchion.audit.hallucination.checking.terms import Span
from stanchion.common.lm.batching import Tokens
from stanchion.common.lm.loading import cache_argument, input_device, load_model
from stanchion.common.lm.products import quick_products
from stanchion.common.lm.prompter import Prompter
from stanchion.common.lm.states import catch

_LAYERS = 20  # of 30


class Reader:
    """Of the Llama family, since the heads are fitted to one model."""

    def __init__(self, name: str, device: str | torch.device | None) -> None:
        model, tokenizer = load_model(name, device=device, dtype="float32")
        self._prompter, self._device = Prompter(model, tokenizer), input_device(model)
        self._body = model.get_decoder()
        del self._body.layers[_LAYERS:]
        # Answers to one context often come together, so the last one's keys and values are kept.
        self._prompt: Tokens = ()
        self._cache: Any = None
        self._lock = threading.Lock()

    @torch.inference_mode()
    def read(self, prompt: str, text: str, terms: Sequence[Span]) -> Floats:
        """For each term its unit state, and three measures of each head's attention."""
        messages = [{"role": "user", "content": prompt}]
        tokens, (answer, spans) = self._prompter.prompt(messages), self._prompter.answer(text)
        shown = slice(*self._prompter.last_message(messages)[0])
        attentions = [layer.self_attn for layer in self._body.layers]
        with self._lock, quick_products(self._device):
            # The prompt's last token is read with the answer, as it predicts the answer's first.
            if tokens != self._prompt:
                self._prompt, self._cache = (), DynamicCache()
                self._body(**self._inputs(tokens[:-1]))
            self._prompt = ()  # until the cache is as it was
            inputs = self._inputs((tokens[-1], *answer))
            caught = catch(self._body, inputs, entering=[*attentions, self._body.norm])
            keys = [layer.keys for layer in self._cache.layers]
            self._cache.crop(-len(answer) - 1)
            self._prompt = tokens
        *entering, states = caught.entering
        places = torch.arange(len(tokens) - 1, len(tokens) + len(answer), device=self._device)
        angles = self._body.rotary_emb(states, places[None])
        is_later = places[:, None] < torch.arange(len(tokens) + len(answer), device=self._device)
        is_copy = (self._tensor(tokens[shown]) == self._tensor(answer).T).float()
        columns = [torch.nn.functional.normalize(states[0, 1:]) * states.shape[-1] ** 0.5]
        for attention, given, key in zip(attentions, entering, keys, strict=True):
            query = attention.q_proj(given).unflatten(2, (-1, attention.head_dim)).transpose(1, 2)
            query = apply_rotary_pos_emb(query, query, *angles)[0][0] * attention.scaling
            scores = query.unflatten(0, (key.shape[1], -1)) @ key[0, :, None].mT
            weights = (
                scores.flatten(0, 1).masked_fill_(is_later, -torch.inf).softmax(-1)[..., shown]
            )
            # The share on the context, its peak, and the share on the token that is written next.
            found = (
                weights[:, 1:].sum(-1),
                weights[:, 1:].amax(-1),
                (weights[:, :-1] * is_copy).sum(-1),
            )
            columns += [each.T.sqrt() for each in found]
        return by_term(torch.cat(columns, 1), spans, terms)

    def _inputs(self, tokens: Tokens) -> dict[str, Any]:
        return {"input_ids": self._tensor(tokens), str(cache_argument(self._body)): self._cache}

    def _tensor(self, tokens: Tokens) -> Tensor:
        return torch.tensor([tokens], device=self._device)


def by_term(values: Tensor, tokens: Sequence[Span], terms: Sequence[Span]) -> Floats:
    """The mean over the tokens that each term overlaps."""
    given, wanted = np.reshape(tokens, (-1, 2)), np.reshape(terms, (-1, 2))
    overlaps = (given[:, 0] < wanted[:, 1:]) & (wanted[:, :1] < given[:, 1])
    weights = torch.tensor(overlaps / overlaps.sum(1, keepdims=True).clip(min=1)).float()
    return (weights @ values.float().cpu()).numpy()
