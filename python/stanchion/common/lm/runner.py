"""Drawing and reading by the fastest route that a trial shows to be right for the model."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property

import torch

from stanchion.common.lm import decoding
from stanchion.common.lm.batching import Tokens, by_length
from stanchion.common.lm.loading import Model, takes_custom_masks, text_config
from stanchion.common.lm.messages import Sampling
from stanchion.common.lm.plain import PlainPass
from stanchion.common.lm.states import Tap
from stanchion.common.lm.tree import TreePass
from stanchion.common.training import inference

TRIAL_TEXT = (
    "The ferry left at seven, carrying 40 passengers, two bicycles and a crate of lemons towards "
    "Lisbon, while heavy rain slowly covered the old harbour."
)
_TOKENS_TOGETHER = 4096


class Runner:
    """`trial` is the tokens of `TRIAL_TEXT`. States are kept of `layer`, if one is given."""

    def __init__(self, model: Model, trial: Tokens, layer: int | None = None) -> None:
        if len(set(trial)) < 6:
            raise ValueError(
                "tokenizer must be able to spell ordinary text; are its files missing?"
            )
        self._model, self._tap, self._trial = model, Tap(model, layer), trial[:32]

    def draw(
        self,
        prompts: Sequence[Tokens],
        sampling: Sampling,
        ends: Callable[[Tokens, int], bool],
        with_greedy: Sequence[bool] | None = None,
    ) -> list[list[decoding.Drawn]]:
        """As `decoding.draw`."""
        greedy = with_greedy or [False] * len(prompts)
        found: dict[int, list[decoding.Drawn]] = {}
        lengths = [len(prompt) + sampling.max_tokens for prompt in prompts]
        with inference(self._model):
            for route, rows in self._routes(lengths):
                chosen = [prompts[k] for k in rows], [greedy[k] for k in rows]
                drawn = decoding.draw(route(self._tap), *chosen, sampling, ends)
                found.update(zip(rows, drawn, strict=True))
        return [found[k] for k in range(len(prompts))]

    def read(self, sequences: Sequence[Tokens], lengths: Sequence[int]) -> list[torch.Tensor]:
        """The states of each sequence's last `length` tokens."""
        if not sequences:
            return []
        longest = max(map(len, sequences))
        with inference(self._model):
            if longest > self._longest_unscaled:
                pairs = zip(sequences, lengths, strict=True)
                return [PlainPass(self._tap).read([s], [length])[0] for s, length in pairs]
            route = TreePass if longest <= self.longest_in_tree else PlainPass
            return route(self._tap).read(sequences, lengths)

    def read_trial(self) -> torch.Tensor:
        """Its states after the first. Refuses a model that reads otherwise than it writes."""
        tokens, steps = self._trial, PlainPass(self._tap)
        with inference(self._model):
            (states,) = steps.read([tokens], [len(tokens) - 1])
            steps.start([tokens[:3]])
            written = steps.step([0], [tokens[3]])[0][0]
        if not are_close(written, states[2], self._model.dtype, 0.01):
            raise ValueError(
                f"model must be a causal language model, but this {type(self._model).__name__} "
                "gives a token other states when generating it than when reading it"
            )
        return states

    @cached_property
    def longest_in_tree(self) -> float:
        """The longest sequence in which every layer sees every earlier token, or 0 for no trees."""
        config = text_config(self._model)
        sizes = [getattr(config, name, None) for name in ("sliding_window", "attention_chunk_size")]
        window = min(filter(None, [*sizes, self._longest_unscaled]))
        is_possible = takes_custom_masks(self._model) and not self._counts_columns and window > 4
        return window if is_possible and self._agrees(TreePass, window) else 0

    @cached_property
    def _longest_unscaled(self) -> float:
        """Beyond it, some models change a whole pass, and so each sequence needs its own."""
        config = text_config(self._model)
        rope = getattr(config, "rope_parameters", None) or {}
        if rope.get("rope_type") == "longrope":
            return int(rope["original_max_position_embeddings"])
        return config.floor_scale - 1 if self._counts_columns else math.inf

    @property
    def _counts_columns(self) -> bool:
        """Llama 4 scales attention by a token's place in the cache, whatever its position."""
        return bool(getattr(text_config(self._model), "attn_temperature_tuning", False))

    @cached_property
    def _takes_padding(self) -> bool:
        return self._longest_unscaled > 4 and self._agrees(PlainPass, self._longest_unscaled)

    def _routes(
        self, lengths: list[int]
    ) -> list[tuple[Callable[[Tap], decoding.Steps], list[int]]]:
        if not lengths:
            return []
        longest = max(lengths)
        if longest <= self.longest_in_tree:
            return [(TreePass, [*range(len(lengths))])]
        is_padded = len(lengths) > 1 and longest <= self._longest_unscaled and self._takes_padding
        return [(PlainPass, rows) for rows in by_length(lengths, _TOKENS_TOGETHER * is_padded)]

    def _agrees(self, route: Callable[[Tap], decoding.Steps], limit: float) -> bool:
        """Whether a prompt gets, beside a longer one on this route, what it gets alone."""
        tokens = self._trial[: int(min(len(self._trial), limit - 1))]
        short = tokens[: max(2, len(tokens) * 2 // 3)]
        together, alone = route(self._tap), PlainPass(self._tap)
        with inference(self._model):
            alone.start([short])
            expected = alone.step([0], [tokens[0]])
            try:
                # Token 0 puts the other first in a tree, where this one must not see it.
                together.start([(tokens[0], 0, *tokens[:1:-1]), short])
                found = [result[1:] for result in together.step([0, 1], [tokens[1], tokens[0]])]
            except (RuntimeError, ValueError, TypeError, LookupError, AttributeError):
                return False
        # Rounding shifts all logits alike, which changes no probability.
        pairs = (
            (found[0], expected[0]),
            (found[1] - found[1].mean(), expected[1] - expected[1].mean()),
        )
        return all(are_close(*pair, self._model.dtype, 1e-4) for pair in pairs)


def are_close(found: torch.Tensor, expected: torch.Tensor, dtype: torch.dtype, tol: float) -> bool:
    """Within `tol` of its norm, and the rounding of a model of this type, or of autocast."""
    if found.shape != expected.shape:
        return False
    if torch.is_autocast_enabled(found.device.type):
        dtype = torch.get_autocast_dtype(found.device.type)
    gap, norm = (found.float() - expected.float()).norm(), expected.float().norm()
    return bool(gap <= (tol + 8 * torch.finfo(dtype).eps) * norm or not norm.isfinite())
