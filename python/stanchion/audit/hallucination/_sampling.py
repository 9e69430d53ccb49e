"""Drawing many answers at once. Samples that agree so far are one branch, computed once."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch

from stanchion.audit.hallucination._answers import Tokens

_GREEDY = -1


class Decoder(Protocol):
    def start(self, prompts: Sequence[Tokens]) -> torch.Tensor: ...
    def step(self, parents: list[int], tokens: list[int]) -> tuple[torch.Tensor, torch.Tensor]: ...


@dataclass(frozen=True)
class Sampling:
    samples: int
    temperature: float
    top_p: float
    max_tokens: int
    seed: int


@dataclass(frozen=True)
class Drawn:
    tokens: Tokens = ()
    states: tuple[torch.Tensor, ...] = ()
    surprisal: float = 0.0  # summed over the tokens, at temperature 1
    truncated: bool = False


@dataclass(frozen=True)
class _Branch:
    prompt: int
    members: list[int]  # the samples' numbers, and perhaps _GREEDY
    drawn: Drawn


def draw(
    decoder: Decoder,
    prompts: Sequence[Tokens],
    with_greedy: Sequence[bool],
    sampling: Sampling,
    ends: Callable[[Tokens, int], bool],
) -> list[list[Drawn]]:
    """For each prompt its samples, followed by its greedy answer (empty, unless asked for)."""
    # The random numbers depend on the prompt alone, not on its place in a file or batch.
    generators = [np.random.default_rng([sampling.seed, *prompt]) for prompt in prompts]
    results = [[Drawn()] * (sampling.samples + 1) for _ in prompts]
    branches = [
        _Branch(prompt, [*range(sampling.samples), *[_GREEDY] * greedy], Drawn())
        for prompt, greedy in enumerate(with_greedy)
    ]
    logits = decoder.start(prompts)
    while True:
        uniforms = np.array([rng.random(sampling.samples, np.float32) for rng in generators])
        tokens, surprisals = _choose(logits, uniforms[[b.prompt for b in branches]], sampling)
        forks: dict[tuple[int, int, float], list[int]] = defaultdict(list)
        for row, branch in enumerate(branches):
            drawn = branch.drawn
            for member in branch.members:
                token = tokens[row][member]
                has_ended = ends(drawn.tokens, token)
                if has_ended or len(drawn.tokens) == sampling.max_tokens:
                    finished = Drawn(drawn.tokens, drawn.states, drawn.surprisal, not has_ended)
                    results[branch.prompt][member] = finished
                else:
                    forks[row, token, surprisals[row][member]].append(member)
        if not forks:
            return results
        states, logits = decoder.step([fork[0] for fork in forks], [fork[1] for fork in forks])
        branches = [
            _Branch(branches[row].prompt, members, _extend(branches[row].drawn, token, state, cost))
            for ((row, token, cost), members), state in zip(forks.items(), states, strict=True)
        ]


def _extend(drawn: Drawn, token: int, state: torch.Tensor, surprisal: float) -> Drawn:
    return Drawn((*drawn.tokens, token), (*drawn.states, state), drawn.surprisal + surprisal)


def _choose(
    logits: torch.Tensor, uniforms: np.typing.NDArray[np.float32], sampling: Sampling
) -> tuple[list[list[int]], list[list[float]]]:
    """For each row, a token per uniform number and then the likeliest; and their surprisals."""
    log_probabilities = logits.float().log_softmax(dim=-1)
    if log_probabilities[:, 0].isnan().any():
        raise ValueError("the model's logits are not finite; try float32 or bfloat16")
    probabilities = (log_probabilities / sampling.temperature).softmax(dim=-1)
    if sampling.top_p < 1:
        ranked, order = probabilities.sort(descending=True)
        ranked[ranked.cumsum(dim=-1) - ranked >= sampling.top_p] = 0
        probabilities.scatter_(1, order, ranked)
    cumulative = probabilities.cumsum(dim=-1)
    # In (0, total], so that a token without probability is never chosen.
    levels = (1 - torch.from_numpy(uniforms).to(logits.device)) * cumulative[:, -1:]
    sampled = torch.searchsorted(cumulative, levels)
    tokens = torch.cat([sampled, log_probabilities.argmax(dim=-1, keepdim=True)], dim=1)
    return tokens.tolist(), (-log_probabilities.gather(1, tokens)).tolist()
