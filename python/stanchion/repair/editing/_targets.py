"""For each fact, the shifts of the subject's state that make the model give the new answer."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, chain, compress, pairwise
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stanchion._options import check_integer, check_number
from stanchion.repair.editing._network import Network
from stanchion.repair.editing._passes import Passes, TreePasses
from stanchion.repair.editing._prompts import LINES_PER_STEP, Request
from stanchion.repair.editing._subjects import two_rows

KL_WEIGHT = 0.0625
DECAY, CHAT_DECAY = 0.01, 0.5
_NORMALISED_REACH = 3  # an output that is normalised must turn far to move the layer's


@dataclass(frozen=True, kw_only=True)
class Descent:
    """How targets are searched for. Lengths are shares of the states' norms, to suit any model.

    A chat model must also be brought to answer at once, and so its defaults go further.

    Attributes:
        max_steps: Of Adam; by default 10, and in a chat 16.
        tol: A fact stops once its loss, times the tokens in its answer, is below this: 0.5 or 0.3.
        step_length: Of the first step, which sets the learning rate: 0.1 or 0.35.
        max_length: Of all layers' shifts together: 0.6 or 2.
    """

    max_steps: int | None = None
    tol: float | None = None
    step_length: float | None = None
    max_length: float | None = None

    def __post_init__(self) -> None:
        if self.max_steps is not None:
            check_integer("max_steps", self.max_steps, 1)
        for name in ("tol", "step_length", "max_length"):
            if (value := getattr(self, name)) is not None:
                check_number(name, value, "[0, inf)" if name == "tol" else "(0, inf)")


class Limits(NamedTuple):
    """A `Descent` with all of its values."""

    max_steps: int
    tol: float
    step_length: float
    max_length: float


def limits_of(descent: object, *, is_chat: bool) -> Limits:
    if descent is not None and not isinstance(descent, Descent):
        raise TypeError(f"descent must be a Descent, got {descent!r}")
    given = {name: value for name, value in vars(descent or Descent()).items() if value is not None}
    return (Limits(16, 0.3, 0.35, 2) if is_chat else Limits(10, 0.5, 0.1, 0.6))._replace(**given)


def find_shifts(
    network: Network,
    layers: Sequence[int],
    requests: Sequence[Request],
    descent: Limits,
    decay: float,
) -> tuple[Tensor, Tensor]:
    """The shifts, (requests, layers, width); and the states with them, as `two_rows`."""
    with torch.inference_mode(False), torch.no_grad():
        batch = _Batch(network, layers, requests)
        norms = batch.norms
        shares = norms.new_zeros(len(requests), len(layers), network.width, requires_grad=True)
        adam = torch.optim.Adam([shares], lr=descent.step_length / shares[0].numel() ** 0.5)
        found, is_open = torch.zeros_like(shares), np.ones(len(requests), dtype=bool)
        lengths = np.array([len(request.lines[0].answer) for request in requests])
        for step in range(descent.max_steps):
            with torch.enable_grad():
                losses = batch.losses(shares * norms, is_open, step)
                total = (losses + decay * shares.flatten(1).norm(dim=1)).sum()
            is_open = is_open & ~(losses.detach().cpu().numpy() * lengths < descent.tol)
            if not is_open.any():
                break
            (shares.grad,) = torch.autograd.grad(total, shares)
            adam.step()
            shares.renorm_(2, 0, descent.max_length)
            found[is_open] = shares[is_open]
    return (found * norms).cpu(), batch.states(found * norms).cpu()


class _Batch:
    def __init__(
        self, network: Network, layers: Sequence[int], requests: Sequence[Request]
    ) -> None:
        self._lines = [line for lines, probe in requests for line in (*lines, probe)]
        counts = [len(lines) + 1 for lines, _ in requests]
        self._numbers = [range(*ends) for ends in pairwise([0, *accumulate(counts)])]
        self._owners = np.repeat(range(len(requests)), counts)
        route = TreePasses if network.takes_tree(self._lines) else Passes
        self._passes = route(network, layers, self._lines, self._owners.tolist())
        device = network.site(layers[0]).weight.device
        unshifted = torch.zeros(len(requests), len(layers), network.width, device=device)
        self.norms = self.states(unshifted).mean(2).norm(dim=2, keepdim=True)
        self.norms *= _NORMALISED_REACH if network.is_normalised else 1
        self._probes_before: Tensor | None = None

    def states(self, shifts: Tensor) -> Tensor:
        """At the subjects: (requests, layers, 2 rows, width)."""
        found = self._passes.states(shifts, [k for own in self._numbers for k in own[:-1]])
        return two_rows(found.split([len(own) - 1 for own in self._numbers])).transpose(1, 2)

    def losses(self, shifts: Tensor, is_open: NDArray[np.bool_], step: int) -> Tensor:
        """Of the open requests, and 0 for the others. The first call must be with no shift."""
        tensor, lines = partial(torch.as_tensor, device=shifts.device), self._lines
        numbers = [*compress(self._numbers, is_open)]
        turns = [_taking_turns(own[:-1], step) for own in numbers]
        asked, probes = [*chain(*turns)], [own[-1] for own in numbers]
        tokens = [token for k in asked for token in lines[k].answer]
        weights = [
            1 / (len(own) * len(lines[k].answer))
            for own in turns
            for k in own
            for _ in lines[k].answer
        ]
        logs = self._passes.logits(shifts, asked + probes).log_softmax(1)
        answers, following = logs.split([len(tokens), len(probes)])
        if self._probes_before is None:
            self._probes_before = following.detach().clone()
        surprise = -answers.gather(1, tensor(tokens)[:, None])[:, 0] * tensor(weights)
        drift = (following.exp() * (following - self._probes_before[tensor(is_open)])).sum(1)
        owners = self._owners[[*(k for k in asked for _ in lines[k].answer), *probes]]
        terms = torch.cat([surprise, KL_WEIGHT * drift])
        return terms.new_zeros(len(shifts)).index_add(0, tensor(owners), terms)


def _taking_turns(lines: Sequence[int], step: int) -> list[int]:
    """The fact's own line and a few of the others, so that many wordings cost no more than few."""
    own, *others = lines
    count = min(LINES_PER_STEP - 1, len(others))
    return [own, *(others[(step * count + k) % len(others)] for k in range(count))]
