"""For each fact, the shifts of the subject's state that make the model give the new answer."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import partial
from itertools import accumulate, chain, compress, pairwise
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stanchion._options import check_integer, check_number
from stanchion.repair.editing._network import Network
from stanchion.repair.editing._passes import passes_over
from stanchion.repair.editing._prompts import LINES_PER_STEP, Request
from stanchion.repair.editing._subjects import two_rows

_NORMALISED_REACH = 3  # an output that is normalised must turn far to move the layer's


@dataclass(frozen=True, kw_only=True)
class Descent:
    """How targets are searched for. Lengths are shares of the states' norms, to suit any model.

    The defaults depend on whether the model grows, and on whether it is asked in a chat.

    Attributes:
        max_steps: Of Adam; by default 10 to 16. A new neuron whose fact a chat model would not
            yet write gets up to three times as many.
        tol: A fact stops once its loss, times the tokens in its answer, is below this.
        step_length: Of the first step, which sets the learning rate.
        max_length: Of all layers' shifts together.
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
    """A `Descent` with all of its values, and the weights of the loss's other two terms."""

    max_steps: int
    tol: float
    step_length: float
    max_length: float
    decay: float
    drift: float
    overtime: int = 1  # times `max_steps`, for facts that the model would not yet write

    def descent(self) -> Descent:
        return Descent(**{field.name: getattr(self, field.name) for field in fields(Descent)})


# By whether the model grows, and is asked in a chat. A new neuron's shift reaches no other
# subject, so it may be long. A chat model must also be brought to answer at once.
_DEFAULTS = {
    (False, False): Limits(10, 0.5, 0.1, 0.6, 0.01, 0.0625),
    (False, True): Limits(16, 0.3, 0.35, 2, 0.5, 0.0625),
    (True, False): Limits(12, 0.1, 0.2, 1.5, 0.01, 0.0625),
    (True, True): Limits(16, 0.3, 0.45, 3, 0.05, 0.2, 3),
}


def limits_of(descent: object, *, is_chat: bool, grows: bool = False) -> Limits:
    if descent is not None and not isinstance(descent, Descent):
        raise TypeError(f"descent must be a Descent, got {descent!r}")
    given = {name: value for name, value in vars(descent or Descent()).items() if value is not None}
    return _DEFAULTS[grows, is_chat]._replace(**given)


def find_shifts(
    network: Network, layers: Sequence[int], groups: Sequence[Sequence[Request]], limits: Limits
) -> tuple[Tensor, Tensor]:
    """The shifts that each group's requests share, (groups, layers, width); and the states with
    them, as `two_rows` of each group's first request."""
    with torch.inference_mode(False), torch.no_grad():
        batch = _Batch(network, layers, groups, limits.drift)
        norms, owners = batch.norms, batch.groups
        shares = norms.new_zeros(len(groups), len(layers), network.width, requires_grad=True)
        adam = torch.optim.Adam([shares], lr=limits.step_length / shares[0].numel() ** 0.5)
        found, is_open = torch.zeros_like(shares), np.ones(len(groups), dtype=bool)
        lengths = np.array([len(r.lines[0].answer) for group in groups for r in group])
        # One shift for several answers takes more steps to find.
        steps = limits.max_steps * np.minimum([*map(len, groups)], 3)
        for step in range(limits.overtime * steps.max()):
            with torch.enable_grad():
                losses, is_written = batch.losses(shares * norms, is_open[owners], step)
                total = losses.sum() + limits.decay * shares.flatten(1).norm(dim=1).sum()
            is_missed = ~(losses.detach().cpu().numpy() * lengths < limits.tol)
            is_open &= np.bincount(owners, is_missed) > 0
            is_open &= step < steps * np.where(np.bincount(owners, ~is_written), limits.overtime, 1)
            if not is_open.any():
                break
            (shares.grad,) = torch.autograd.grad(total, shares)
            adam.step()
            shares.renorm_(2, 0, limits.max_length)
            found[is_open] = shares[is_open]
        shifts, states = (found * norms).cpu(), batch.states(found * norms).cpu()
    if not states.isfinite().all():
        raise ValueError(f"the targets overflow in {network.model.dtype}; use float32 or bfloat16")
    return shifts, states


class _Batch:
    """Lines go by their numbers: for each request, its own and then its probes."""

    def __init__(
        self,
        network: Network,
        layers: Sequence[int],
        groups: Sequence[Sequence[Request]],
        drift: float,
    ) -> None:
        requests, self._drift = [*chain(*groups)], drift
        self.groups = np.repeat(range(len(groups)), [*map(len, groups)])  # of each request
        self._lines = [line for request in requests for part in request for line in part]
        ends = pairwise([0, *accumulate(len(part) for request in requests for part in request)])
        parts = [range(*each) for each in ends]
        self._asked, self._probes = parts[::2], parts[1::2]
        self._requests = np.repeat(range(len(requests)), [sum(map(len, r)) for r in requests])
        self._passes = passes_over(
            network, layers, self._lines, self.groups[self._requests].tolist()
        )
        device = network.site(layers[0]).weight.device
        unshifted = torch.zeros(len(groups), len(layers), network.width, device=device)
        self.norms = self.states(unshifted).mean(2).norm(dim=2, keepdim=True)
        self.norms *= _NORMALISED_REACH if network.is_normalised else 1
        self._before: dict[int, Tensor] = {}  # what follows each probe; step 0 reads the first
        if later := [k for own in self._probes for k in own[1:]]:
            logs = self._passes.logits(unshifted, later).log_softmax(1)
            self._keep_before(later, logs)

    def states(self, shifts: Tensor) -> Tensor:
        """At the subjects: (groups, layers, 2 rows, width)."""
        firsts = [self._asked[k] for k in np.unique(self.groups, return_index=True)[1]]
        found = self._passes.states(shifts, [*chain(*firsts)])
        return two_rows(found.split([*map(len, firsts)])).transpose(1, 2)

    def losses(
        self, shifts: Tensor, is_open: NDArray[np.bool_], step: int
    ) -> tuple[Tensor, NDArray[np.bool_]]:
        """Of the open requests, and 0 for the others; and whether each one's own line is greedy.

        Step 0 must be with no shift.
        """
        tensor, lines = partial(torch.as_tensor, device=shifts.device), self._lines
        turns = [_taking_turns(own, step) for own in compress(self._asked, is_open)]
        probes = [own[step % len(own)] for own in compress(self._probes, is_open)]
        asked = [*chain(*turns)]
        tokens = [token for k in asked for token in lines[k].answer]
        weights = [
            1 / (len(own) * len(lines[k].answer))
            for own in turns
            for k in own
            for _ in lines[k].answer
        ]
        logs = self._passes.logits(shifts, asked + probes).log_softmax(1)
        answers, following = logs.tensor_split([len(tokens)])
        if not step:
            self._keep_before(probes, following.detach().clone())
        surprise = -answers.gather(1, tensor(tokens)[:, None])[:, 0] * tensor(weights)
        before = torch.cat([self._before[k] for k in probes])
        drift = (following.exp() * (following - before)).sum(1)
        rows = [k for k in asked + probes for _ in lines[k].answer or [0]]
        # The first token decides whether the new answer is blurted out.
        shares = [0.15 if n else 1 for k in probes for n in range(len(lines[k].answer) or 1)]
        terms = torch.cat([surprise, self._drift * tensor(shares) * drift])
        losses = terms.new_zeros(len(is_open)).index_add(0, tensor(self._requests[rows]), terms)
        is_lost = answers.argmax(1).cpu().numpy() != tokens
        lost = np.array(rows[: len(tokens)])[is_lost]
        return losses, ~np.isin([own[0] for own in self._asked], lost)

    def _keep_before(self, probes: list[int], logs: Tensor) -> None:
        counts = [len(self._lines[k].answer) or 1 for k in probes]
        self._before.update(zip(probes, logs.split(counts), strict=True))


def _taking_turns(lines: Sequence[int], step: int) -> list[int]:
    """The fact's own line and a few of the others, so that many wordings cost no more than few."""
    own, *others = lines
    count = min(LINES_PER_STEP - 1, len(others))
    return [own, *(others[(step * count + k) % len(others)] for k in range(count))]
