"""Two loops that draw the same answers: one that saves a CPU's arithmetic, and one for a GPU."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from stanchion.common.lm.batching import Tokens, sent
from stanchion.common.lm.choosing import Noise, choose, require_finite
from stanchion.common.lm.messages import Sampling

Ends = Callable[[Tokens, int], bool]

_GREEDY = -1


class Steps(Protocol):
    def start(self, prompts: Sequence[Tokens]) -> Tensor: ...
    def step(self, parents: Any, tokens: Any) -> tuple[Tensor, Tensor]: ...


@dataclass(frozen=True)
class Drawn:
    tokens: Tokens = ()
    states: Tensor = field(default_factory=lambda: torch.empty(0))  # a row for each token
    surprisal: float = 0.0  # summed over the tokens, at temperature 1
    truncated: bool = False


@dataclass(frozen=True)
class _Branch:
    prompt: int
    members: list[int]  # the samples' numbers, and perhaps _GREEDY
    tokens: Tokens = ()
    states: tuple[Tensor, ...] = ()
    surprisal: float = 0.0

    def ended(self, *, truncated: bool) -> Drawn:
        states = torch.stack(self.states) if self.states else torch.empty(0)
        return Drawn(self.tokens, states, self.surprisal, truncated)

    def extended(self, members: list[int], token: int, state: Tensor, cost: float) -> "_Branch":
        tokens, states = (*self.tokens, token), (*self.states, state)
        return _Branch(self.prompt, members, tokens, states, self.surprisal + cost)


def draw(
    steps: Steps,
    prompts: Sequence[Tokens],
    with_greedy: Sequence[bool],
    sampling: Sampling,
    ends: Ends,
) -> list[list[Drawn]]:
    """For each prompt its samples, followed by its greedy answer (empty, unless asked for).

    Only `sampling` shapes them, and none of the model's own settings. At temperature 0, all of
    them are greedy. Samples that agree so far are one branch, which is computed once.
    """
    results = [[Drawn()] * (sampling.samples + 1) for _ in prompts]
    branches = [
        _Branch(prompt, [*range(sampling.samples), *[_GREEDY] * greedy])
        for prompt, greedy in enumerate(with_greedy)
    ]
    logits = steps.start(prompts)
    source, device = Noise(prompts, sampling, logits.shape[1]), logits.device
    while True:
        live = [(row, b, member) for row, b in enumerate(branches) for member in b.members]
        noise = None
        if sampling.temperature:
            own = {prompt: source.next(prompt) for prompt in {b.prompt for b in branches}}
            noise = sent(np.array([own[b.prompt][member] for _, b, member in live]), device)
        rows = sent([row for row, _, _ in live], device)
        is_greedy = sent([member == _GREEDY for _, _, member in live], device)
        tokens, costs = (each.tolist() for each in choose(logits, rows, is_greedy, noise, sampling))
        forks: dict[tuple[int, int, float], list[int]] = defaultdict(list)
        for (row, branch, member), token, cost in zip(live, tokens, costs, strict=True):
            require_finite(token)
            has_ended = ends(branch.tokens, token)
            if has_ended or len(branch.tokens) == sampling.max_tokens:
                results[branch.prompt][member] = branch.ended(truncated=not has_ended)
            else:
                forks[row, token, cost].append(member)
        if not forks:
            return results
        states, logits = steps.step([fork[0] for fork in forks], [fork[1] for fork in forks])
        branches = [
            branches[row].extended(members, token, state, cost)
            for ((row, token, cost), members), state in zip(forks.items(), states, strict=True)
        ]


def draw_in_lanes(
    steps: Steps,
    prompts: Sequence[Tokens],
    with_greedy: Sequence[bool],
    sampling: Sampling,
    ends: Ends,
) -> list[list[Drawn]]:
    """As `draw`, with a lane for each answer. The host waits once a step, to see which have ended.

    A lane that has ended runs on, until half of the prompts are done and are dropped together.
    """
    count, width = sampling.samples, sampling.samples + any(with_greedy)
    logits, lanes = steps.start(prompts), np.arange(len(prompts) * width)
    source, device = Noise(prompts, sampling, logits.shape[1]), logits.device
    written: list[Tokens] = [()] * len(lanes)
    is_live = (lanes % width < count) | np.repeat(with_greedy, width)
    is_cut = np.zeros_like(is_live)
    numbers = torch.arange(len(lanes), device=device)
    parents: Tensor | None = numbers // width
    rows, totals = numbers // width, torch.zeros(len(lanes), device=device)
    kept = torch.empty(len(lanes), 0)
    for length in range(sampling.max_tokens + 1):
        noise = None
        if sampling.temperature:  # drawn while the GPU is still busy with the step
            own = np.array([source.next(prompt) for prompt in lanes[::width] // width])
            noise = sent(own[:, np.arange(width) % count], device).flatten(0, 1)
        tokens, costs = choose(logits, rows, numbers % width == count, noise, sampling)
        for lane, token in zip(lanes.tolist(), tokens.tolist(), strict=True):
            if is_live[lane]:
                require_finite(token)
                goes_on = not ends(written[lane], token)
                is_cut[lane] = goes_on and length == sampling.max_tokens
                is_live[lane] = goes_on and length < sampling.max_tokens
                written[lane] += (token,) * int(is_live[lane])
        is_open = is_live[lanes].reshape(-1, width).any(1).repeat(width)
        if not is_open.any():
            break
        totals.index_add_(0, numbers, costs.where(sent(is_live[lanes], device), 0))
        if is_open.mean() <= 0.5:
            lanes, places = lanes[is_open], sent(np.flatnonzero(is_open), device)
            numbers, tokens, parents = numbers[places], tokens[places], rows[places]
        states, logits = steps.step(parents, tokens.clamp(min=0))
        if not length:
            kept = states.new_empty(len(written), sampling.max_tokens, states.shape[1])
        kept[numbers.to(kept.device), length] = states
        parents, rows = None, torch.arange(len(lanes), device=device)
    parts = zip(written, kept, totals.tolist(), is_cut.tolist(), strict=True)
    drawn = [Drawn(own, held[: len(own)], total, cut) for own, held, total, cut in parts]
    absent = [Drawn()] * (width == count)
    return [drawn[first : first + width] + absent for first in range(0, len(drawn), width)]
