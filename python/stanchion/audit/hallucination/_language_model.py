"""A causal model that draws answers or reads given ones, and returns their token states."""

import math
from collections.abc import Sequence

import numpy as np
import torch

from stanchion.audit.hallucination import _sampling
from stanchion.audit.hallucination._answers import Answer
from stanchion.audit.hallucination._plain_pass import PlainPass
from stanchion.audit.hallucination._scores import DIMENSIONS, projection
from stanchion.audit.hallucination._tap import Tap
from stanchion.audit.hallucination._tree_pass import TreePass
from stanchion.common.lm.server import Reply
from stanchion.common.lm.loading import (
    Model,
    Tokenizer,
    context_length,
    is_far_too_long,
    takes_custom_masks,
    text_config,
)
from stanchion.common.lm.prompter import Prompter, Tokens
from stanchion.common.training import inference

_ORDINARY_TEXT = (
    "The ferry left at seven, carrying 40 passengers, two bicycles and a crate of lemons towards "
    "Lisbon, while heavy rain slowly covered the old harbour."
)
_NO_ARRAYS = (np.empty(0, np.float32), np.empty(0, np.float32), None)


class LanguageModel:
    def __init__(self, model: Model, tokenizer: Tokenizer, layer: int | None) -> None:
        if model.config.is_encoder_decoder or not model.can_generate():
            raise ValueError(f"model must be a causal language model, got {type(model).__name__}")
        self.model = model
        self.prompter = Prompter(model, tokenizer)
        self.context_length = context_length(model)
        self._tap = Tap(model, layer)
        self.layer = self._tap.layer

        tokens = self.prompter.answer(_ORDINARY_TEXT)[0][:32]
        if len(set(tokens)) < 6:
            raise ValueError(
                "tokenizer must be able to spell ordinary text; are its files missing?"
            )
        with inference(model):
            (states,) = PlainPass(self._tap).read([tokens], [len(tokens) - 1])
            self._require_causal(tokens, states)
            width = states.shape[-1]
            matrix = projection(width, DIMENSIONS) if width > DIMENSIONS else np.eye(width)
            self._projection = torch.tensor(matrix, dtype=torch.float32, device=states.device)
            # The first token is left out: many models give it a huge norm.
            self.unrelated_distance = float(torch.pdist(self._project(states).cpu()).median())
            self._longest_in_tree = self._window() if self._runs_trees(tokens) else 0

    def draw(
        self, prompts: Sequence[Tokens], with_greedy: Sequence[bool], sampling: _sampling.Sampling
    ) -> list[list[Answer]]:
        """For each prompt its samples, followed by its greedy answer."""
        if not prompts:
            return []
        ends = self.prompter.ends
        with inference(self.model):
            if max(map(len, prompts)) + sampling.max_tokens <= self._longest_in_tree:
                drawn = _sampling.draw(TreePass(self._tap), prompts, with_greedy, sampling, ends)
            else:
                drawn = [
                    _sampling.draw(PlainPass(self._tap), [prompt], [greedy], sampling, ends)[0]
                    for prompt, greedy in zip(prompts, with_greedy, strict=True)
                ]
            return [[self._drawn_answer(answer) for answer in answers] for answers in drawn]

    def read(self, prompts: Sequence[Tokens], replies: Sequence[list[Reply]]) -> list[list[Answer]]:
        """Each prompt's replies, as the model sees them after that prompt."""
        tokens = {reply.text: self.prompter.answer(reply.text)[0] for r in replies for reply in r}
        distinct = {
            (prompt, tokens[reply.text]): None
            for prompt, group in zip(prompts, replies, strict=True)
            for reply in group
            if tokens[reply.text]
        }
        sequences = [prompt + answer for prompt, answer in distinct]
        longest = max(map(len, sequences), default=0)
        self.require_room(longest, "the prompt and the longest answer")
        reader = TreePass if longest <= self._longest_in_tree else PlainPass
        with inference(self.model):
            lengths = [len(answer) for _, answer in distinct]
            states = reader(self._tap).read(sequences, lengths) if sequences else []
            arrays = dict(zip(distinct, map(self._arrays, states), strict=True))
        return [
            [
                Answer(
                    text,
                    tokens[text],
                    *arrays.get((prompt, tokens[text]), _NO_ARRAYS),
                    truncated,
                )
                for text, truncated in group
            ]
            for prompt, group in zip(prompts, replies, strict=True)
        ]

    def require_short(self, characters: int) -> None:
        if is_far_too_long(characters, self.context_length):
            raise ValueError(
                f"a text must fit the model's {self.context_length:,} tokens, got "
                f"{characters:,} characters"
            )

    def require_room(self, tokens: int, what: str) -> None:
        if self.context_length is not None and tokens > self.context_length:
            raise ValueError(
                f"{what} must fit the model's {self.context_length:,} tokens, got {tokens:,}"
            )

    def _drawn_answer(self, drawn: _sampling.Drawn) -> Answer:
        text = self.prompter.text(drawn.tokens)
        if not text:
            return Answer("", (), *_NO_ARRAYS, drawn.truncated)
        arrays = self._arrays(torch.stack(drawn.states))
        surprisal = drawn.surprisal / len(drawn.tokens)
        return Answer(text, drawn.tokens, *arrays, drawn.truncated, surprisal)

    def _project(self, states: torch.Tensor) -> torch.Tensor:
        # In float32: the squares of real states overflow float16.
        with torch.autocast(states.device.type, enabled=False):
            return states.float() @ self._projection.to(states.device)

    def _arrays(self, states: torch.Tensor) -> tuple[np.ndarray, np.ndarray, torch.Tensor | None]:
        projected = self._project(states)
        cloud = projected.cpu().numpy()  # for the words' plans
        if not np.isfinite(cloud).all():
            raise ValueError("the model's hidden states are not finite; try float32 or bfloat16")
        return cloud, states[-1].float().cpu().numpy(), projected if projected.is_cuda else None

    def _require_causal(self, tokens: Tokens, states: torch.Tensor) -> None:
        """A token must get the same state when it is generated as when the whole text is read."""
        steps = PlainPass(self._tap)
        steps.start([tokens[:3]])
        if not self._are_close(steps.step([0], [tokens[3]])[0][0], states[2], 0.01):
            raise ValueError(
                f"model must be a causal language model, but this {type(self.model).__name__} "
                "gives a token other states when generating it than when reading it"
            )

    def _are_close(self, found: torch.Tensor, expected: torch.Tensor, tol: float) -> bool:
        tol += 8 * torch.finfo(self.model.dtype).eps
        if found.shape != expected.shape:
            return False
        return not (found.float() - expected.float()).norm() > tol * expected.float().norm()

    def _window(self) -> float:
        """The longest sequence in which every layer sees every earlier token."""
        config = text_config(self.model)
        sizes = [getattr(config, name, None) for name in ("sliding_window", "attention_chunk_size")]
        # Some rotary embeddings change for the whole pass once any position goes beyond this.
        rope = getattr(config, "rope_parameters", None) or {}
        if rope.get("rope_type") == "longrope":
            sizes.append(rope.get("original_max_position_embeddings"))
        return min((size for size in sizes if size), default=math.inf)

    def _runs_trees(self, tokens: Tokens) -> bool:
        """Tries a small tree, and compares it with an ordinary pass."""
        if not takes_custom_masks(self.model):
            return False
        prompts = sorted([tokens[:2] + tokens[:1:-1], tokens])
        prompts = [prompt[: int(min(len(prompt), self._window() - 1))] for prompt in prompts]
        tree, plain = TreePass(self._tap), PlainPass(self._tap)
        plain.start(prompts[1:])
        expected = plain.step([0], [tokens[0]])
        try:
            tree.start(prompts)
            found = [result[1:] for result in tree.step([0, 1], [tokens[1], tokens[0]])]
        except (RuntimeError, ValueError, TypeError, LookupError, AttributeError):
            return False
        return all(self._are_close(*pair, 1e-4) for pair in zip(found, expected, strict=True))
