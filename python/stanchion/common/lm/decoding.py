"""The one decoder. Samples that agree so far are one branch, computed once."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.functional import pad

from stanchion.common.lm.batching import Tokens
from stanchion.common.lm.messages import Sampling

_GREEDY = -1


class Steps(Protocol):
    def start(self, prompts: Sequence[Tokens]) -> torch.Tensor: ...
    def step(self, parents: list[int], tokens: list[int]) -> tuple[torch.Tensor, torch.Tensor]: ...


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
    steps: Steps,
    prompts: Sequence[Tokens],
    with_greedy: Sequence[bool],
    sampling: Sampling,
    ends: Callable[[Tokens, int], bool],
) -> list[list[Drawn]]:
    """For each prompt its samples, followed by its greedy answer (empty, unless asked for).

    Only `sampling` shapes them, and none of the model's own settings. At temperature 0, all of
    them are greedy.
    """
    # The random numbers depend on the prompt alone, not on its place in a file or batch.
    generators = [np.random.default_rng([sampling.seed, *prompt]) for prompt in prompts]
    results = [[Drawn()] * (sampling.samples + 1) for _ in prompts]
    branches = [
        _Branch(prompt, [*range(sampling.samples), *[_GREEDY] * greedy], Drawn())
        for prompt, greedy in enumerate(with_greedy)
    ]
    logits = steps.start(prompts)
    while True:
        live = [(row, b, member) for row, b in enumerate(branches) for member in b.members]
        shape = (sampling.samples, 2, math.isqrt(logits.shape[1] - 1) + 1)
        noise = {p: generators[p].standard_exponential(shape) for p in {b.prompt for b in branches}}
        tokens, surprisals = _choose(
            logits,
            [row for row, _, _ in live],
            [member == _GREEDY or not sampling.temperature for _, _, member in live],
            np.array([noise[branch.prompt][member] for _, branch, member in live], np.float32),
            sampling,
        )
        forks: dict[tuple[int, int, float], list[int]] = defaultdict(list)
        for (row, branch, member), token, surprisal in zip(live, tokens, surprisals, strict=True):
            drawn = branch.drawn
            has_ended = ends(drawn.tokens, token)
            if has_ended or len(drawn.tokens) == sampling.max_tokens:
                results[branch.prompt][member] = replace(drawn, truncated=not has_ended)
            else:
                forks[row, token, surprisal].append(member)
        if not forks:
            return results
        states, logits = steps.step([fork[0] for fork in forks], [fork[1] for fork in forks])
        branches = [
            _Branch(branches[row].prompt, members, _extend(branches[row].drawn, token, state, cost))
            for ((row, token, cost), members), state in zip(forks.items(), states, strict=True)
        ]


def _extend(drawn: Drawn, token: int, state: torch.Tensor, surprisal: float) -> Drawn:
    return Drawn((*drawn.tokens, token), (*drawn.states, state), drawn.surprisal + surprisal)


def _choose(
    logits: torch.Tensor,
    rows: list[int],
    is_greedy: list[bool],
    noise: NDArray[np.float32],
    sampling: Sampling,
) -> tuple[list[int], list[float]]:
    """A token from each of these rows of the logits, and its surprisal."""
    log_probabilities = logits.float().log_softmax(dim=-1)
    if log_probabilities[:, 0].isnan().any():
        raise ValueError("the model's logits are not finite; try float32 or bfloat16")
    tokens = log_probabilities.argmax(dim=-1)[rows]
    if not all(is_greedy):
        sampled = _sample(log_probabilities, rows, noise, sampling)
        tokens = torch.where(torch.tensor(is_greedy, device=logits.device), tokens, sampled)
    return tokens.tolist(), (-log_probabilities[rows, tokens]).tolist()


def _sample(
    log_probabilities: torch.Tensor, rows: list[int], noise: NDArray[np.float32], sampling: Sampling
) -> torch.Tensor:
    probabilities = (log_probabilities / sampling.temperature).softmax(dim=-1)
    if sampling.top_p < 1:
        ranked, order = probabilities.sort(descending=True)
        ranked[ranked.cumsum(dim=-1) - ranked >= sampling.top_p] = 0
        probabilities.scatter_(1, order, ranked)

    # The largest probability divided by exponential noise is an exact sample. Unlike a search of
    # the cumulative sums, it is hardly ever tipped by rounding, which differs between batches.
    # Choosing a block of tokens first needs noise for only twice the root of the vocabulary.
    side, device = noise.shape[-1], probabilities.device
    blocks = pad(probabilities, (0, side * side - probabilities.shape[1])).unflatten(
        1, (side, side)
    )
    outer, inner = torch.as_tensor(noise, device=device).unbind(dim=1)
    block = (blocks.sum(dim=-1)[rows] / outer).argmax(dim=-1)
    return torch.add(block * side, (blocks[rows, block] / inner).argmax(dim=-1))
