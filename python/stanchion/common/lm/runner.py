"""Drawing and reading by the fastest route that a trial shows to be right for the model."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TypeVar

import torch

from stanchion.common.lm import decoding, forest
from stanchion.common.lm.batching import Tokens, by_length
from stanchion.common.lm.loading import Model, takes_custom_masks, text_config
from stanchion.common.lm.messages import Sampling
from stanchion.common.lm.plain import PlainPass
from stanchion.common.lm.room import Room
from stanchion.common.lm.states import Tap
from stanchion.common.lm.tree import TreePass
from stanchion.common.training import inference

TRIAL_TEXT = (
    "The ferry left at seven, carrying 40 passengers, two bicycles and a crate of lemons towards "
    "Lisbon, while heavy rain slowly covered the old harbour."
)
_TOKENS_TOGETHER = 4096  # on a CPU
# A row of a forest has at most so many tokens of answers, and one prompt that is not longer still.
_ANSWERS_IN_A_ROW, _LONGEST_IN_A_ROW = 2048, 8192

Result = TypeVar("Result")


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
        ends: decoding.Ends,
        with_greedy: Sequence[bool] | None = None,
    ) -> list[list[decoding.Drawn]]:
        """As `decoding.draw`."""
        if not prompts:
            return []
        greedy = with_greedy or [False] * len(prompts)
        lengths = [len(prompt) + sampling.max_tokens for prompt in prompts]
        longest, room = max(lengths), self._room
        is_forest = room is not None and longest <= self._longest_in_forest
        is_tree = room is None and longest <= self.longest_in_tree

        def work(rows: list[int]) -> list[list[decoding.Drawn]]:
            chosen = [prompts[k] for k in rows], [greedy[k] for k in rows]
            steps: decoding.Steps = (TreePass if is_tree else PlainPass)(self._tap)
            if is_forest:
                width = sampling.samples + any(chosen[1])
                steps = forest.ForestPass(self._tap, width, sampling.max_tokens)
            loop = decoding.draw_in_lanes if room else decoding.draw
            return loop(steps, *chosen, sampling, ends)

        with inference(self._model):
            if is_tree:
                return work([*range(len(prompts))])
            if room:
                lanes, logits = sampling.samples + 1, room.for_logits
                shared = [len(prompt) * is_forest for prompt in prompts]
                lengths = [
                    s + lanes * (n - s + logits) for s, n in zip(shared, lengths, strict=True)
                ]
            may_pad = len(prompts) > 1 and longest <= self._longest_unscaled
            return self._in_batches(lengths, work, is_forest or (may_pad and self._takes_padding))

    def read(self, sequences: Sequence[Tokens], lengths: Sequence[int]) -> list[torch.Tensor]:
        """The states of each sequence's last `length` tokens."""
        if not sequences:
            return []
        longest = max(map(len, sequences))

        def work(rows: list[int]) -> list[torch.Tensor]:
            return PlainPass(self._tap).read(
                [sequences[k] for k in rows], [lengths[k] for k in rows]
            )

        with inference(self._model):
            if self._room is None and longest <= self.longest_in_tree:
                return TreePass(self._tap).read(sequences, lengths)
            if self._room and longest <= min(self.longest_in_tree, _LONGEST_IN_A_ROW):
                return self._read_forest(self._room, sequences, lengths)
            return self._in_batches([*map(len, sequences)], work, longest <= self._longest_unscaled)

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

    @cached_property
    def _longest_in_forest(self) -> float:
        longest = self.longest_in_tree
        return longest if longest and self._agrees(forest.ForestPass, longest) else 0

    @cached_property
    def _room(self) -> Room | None:
        return Room(self._model) if self._tap.device.type == "cuda" else None

    def _in_batches(
        self, sizes: list[int], work: Callable[[list[int]], list[Result]], may_pad: bool
    ) -> list[Result]:
        if self._room and may_pad:
            return self._room.run(sizes, work)
        found: dict[int, Result] = {}
        for rows in by_length(sizes, _TOKENS_TOGETHER * may_pad):
            found.update(zip(rows, work(rows), strict=True))
        return [found[k] for k in range(len(sizes))]

    def _read_forest(
        self, room: Room, sequences: Sequence[Tokens], lengths: Sequence[int]
    ) -> list[torch.Tensor]:
        pairs = [
            (own[:-length], own[-length:]) for own, length in zip(sequences, lengths, strict=True)
        ]
        rows: dict[Tokens, list[list[Tokens]]] = defaultdict(list)
        for prompt, answer in pairs:
            own = rows[prompt]
            if not own or sum(map(len, own[-1])) + len(answer) > _ANSWERS_IN_A_ROW:
                own.append([])
            own[-1].append(answer)
        families = [(prompt, answers) for prompt, own in rows.items() for answers in own]
        sizes = [len(prompt) + sum(map(len, answers)) for prompt, answers in families]
        read = room.run(sizes, lambda chosen: forest.read(self._tap, [families[k] for k in chosen]))
        found = {
            (prompt, answer): states
            for (prompt, answers), own in zip(families, read, strict=True)
            for answer, states in zip(answers, own, strict=True)
        }
        return [found[pair] for pair in pairs]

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
