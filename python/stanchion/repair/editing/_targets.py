"""For each fact, the shifts of the subject's state that make the model give the new answer.

Only the tokens from the subject's last one onward, above the first edited layer, depend on the
shifts. Everything else is computed once, and many facts share each pass.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import DynamicCache

from stanchion._options import check_integer, check_number
from stanchion.common.lm.tree import ROOT, TokenTree
from stanchion.repair.editing._network import Inputs, Network, states_of, with_states
from stanchion.repair.editing._prompts import Line, Request

KL_WEIGHT = 0.0625
DECAY = 0.01


@dataclass(frozen=True, kw_only=True)
class Descent:
    """How targets are searched for. Lengths are shares of the states' norms, to suit any model.

    Attributes:
        max_steps: Of Adam.
        tol: A fact stops once its loss, times the tokens in its answer, is below this.
        step_length: Of the first step; it sets the learning rate.
        max_length: Of all layers' shifts together.
    """

    max_steps: int = 10
    tol: float = 0.5
    step_length: float = 0.1
    max_length: float = 0.6

    def __post_init__(self) -> None:
        check_integer("max_steps", self.max_steps, 1)
        check_number("tol", self.tol, "[0, inf)")
        check_number("step_length", self.step_length, "(0, inf)")
        check_number("max_length", self.max_length, "(0, inf)")


def checked_descent(descent: object) -> Descent:
    if descent is not None and not isinstance(descent, Descent):
        raise TypeError(f"descent must be a Descent, got {descent!r}")
    return descent or Descent()


def find_shifts(
    network: Network, layers: Sequence[int], requests: Sequence[Request], descent: Descent
) -> tuple[Tensor, Tensor]:
    """The shifts, (requests, layers, width); and the states with them, for two lines each."""
    with torch.inference_mode(False), torch.no_grad():
        batch = _Batch(network, layers, requests)
        norms = batch.norms
        shares = norms.new_zeros(len(requests), len(layers), network.width, requires_grad=True)
        adam = torch.optim.Adam([shares], lr=descent.step_length / shares[0].numel() ** 0.5)
        found, is_open = torch.zeros_like(shares), np.ones(len(requests), dtype=bool)
        lengths = np.array([len(request.lines[0].answer) for request in requests])
        for _ in range(descent.max_steps):
            with torch.enable_grad():
                losses = batch.losses(shares * norms, is_open)
                total = (losses + DECAY * shares.flatten(1).norm(dim=1)).sum()
            is_open = is_open & ~(losses.detach().cpu().numpy() * lengths < descent.tol)
            if not is_open.any():
                break
            (shares.grad,) = torch.autograd.grad(total, shares)
            adam.step()
            shares.renorm_(2, 0, descent.max_length)
            found[is_open] = shares[is_open]
    return (found * norms).cpu(), batch.states(found * norms).cpu()


class _FixedPast(DynamicCache):
    """Keeps the keys and values of the first pass, and puts them before those of each later one."""

    def __init__(self) -> None:
        super().__init__()
        self._past: dict[int, tuple[Tensor, Tensor]] = {}

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        if layer_idx not in self._past:
            return self._past.setdefault(layer_idx, (key_states, value_states))
        keys, values = self._past[layer_idx]
        return torch.cat([keys, key_states], 2), torch.cat([values, value_states], 2)

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self._past[layer_idx][0].shape[2] if layer_idx in self._past else 0


class _Batch:
    """Requests as one tree: first the fixed nodes, which no shift reaches, then each one's own.

    Own nodes are numbered from zero.
    """

    def __init__(
        self, network: Network, layers: Sequence[int], requests: Sequence[Request]
    ) -> None:
        self._network, self._layers, self._tree = network, layers, TokenTree()
        for request in requests:
            for line in (*request.lines, request.probe):
                self._tree.plant(line.before)
        self._fixed = len(self._tree)
        self._plant_own_nodes(requests)
        self._sight, self._cache = self._tree.sight(), _FixedPast()
        fixed = slice(self._fixed)
        inputs = network.inputs(self._tree, fixed, self._sight[fixed, fixed], self._cache)
        network.read(inputs, [len(network.blocks) - 1])
        (self._output,), _ = network.read(self._inputs(np.arange(len(self._owners))), layers[:1])
        device = states_of(self._output).device
        unshifted = torch.zeros(len(requests), len(layers), network.width, device=device)
        self.norms = self.states(unshifted).mean(2).norm(dim=2, keepdim=True)
        self._probes_before: Tensor | None = None

    def states(self, shifts: Tensor) -> Tensor:
        """The edited layers' outputs at the subjects: (requests, layers, 2 lines, width)."""
        nodes, at = np.unique(self._subjects, return_inverse=True)
        with self._shifted(shifts, nodes):
            outputs, _ = self._network.read(self._inputs(nodes), self._layers)
        states = [states_of(output).float().to(shifts.device) for output in outputs]
        return torch.stack(states, 1)[at.reshape(-1, 2)].transpose(1, 2)

    def losses(self, shifts: Tensor, is_open: NDArray[np.bool_]) -> Tensor:
        """Of the open requests, and 0 for the others. The first call must be with no shift."""
        tensor = partial(torch.as_tensor, device=shifts.device)
        nodes = np.flatnonzero(is_open[self._owners])
        asked = is_open[self._owners[self._answers]]
        read = np.concatenate([self._answers[asked], self._probes[is_open]])
        with self._shifted(shifts, nodes):
            logits = self._network.logits(self._inputs(nodes), np.searchsorted(nodes, read))
        answers, probes = (
            logits.to(shifts.device).log_softmax(1).split([asked.sum(), is_open.sum()])
        )
        if self._probes_before is None:
            self._probes_before = probes.detach().clone()
        surprise = -answers.gather(1, tensor(self._tokens[asked, None]))[:, 0]
        drift = (probes.exp() * (probes - self._probes_before[tensor(is_open)])).sum(1)
        terms = torch.cat(
            [surprise * tensor(self._weights[asked].astype(np.float32)), KL_WEIGHT * drift]
        )
        return terms.new_zeros(len(shifts)).index_add(0, tensor(self._owners[read]), terms)

    def _plant_own_nodes(self, requests: Sequence[Request]) -> None:
        def plant(line: Line, owner: int) -> list[int]:
            below = [ROOT, *self._tree.plant(line.before)][-1]
            path = self._tree.plant(line.after + line.answer[:-1], below, owner)
            return [node - self._fixed for node in path]

        owners: list[int] = []
        subjects, probes, answers = [], [], []
        for owner, (lines, probe) in enumerate(requests):
            paths = [plant(line, owner) for line in lines]
            subjects.append([paths[0][0], paths[-1][0]])
            probes.append(plant(probe, owner)[0])
            owners += [owner] * (len(self._tree) - self._fixed - len(owners))
            for path, (_, _, answer) in zip(paths, lines, strict=True):
                weights = [1 / (len(lines) * len(answer))] * len(answer)
                answers += list(zip(path[-len(answer) :], answer, weights, strict=True))
        self._owners, self._subjects, self._probes = map(np.array, (owners, subjects, probes))
        self._answers, self._tokens, self._weights = map(np.array, zip(*answers, strict=True))
        self._is_shifted = np.isin(np.arange(len(owners)), [*self._subjects.flat, *probes])

    def _inputs(self, own_nodes: NDArray[np.intp]) -> Inputs:
        nodes = own_nodes + self._fixed
        sight = self._sight[nodes][:, np.concatenate([np.arange(self._fixed), nodes])]
        return self._network.inputs(self._tree, nodes, sight, self._cache)

    @contextmanager
    def _shifted(self, shifts: Tensor, nodes: NDArray[np.intp]) -> Iterator[None]:
        """For a pass over these own nodes."""
        at = np.flatnonzero(self._is_shifted[nodes])
        moves = shifts[self._owners[nodes[at]]].unbind(1)

        def shift(move: Tensor, _: Any, __: Any, output: Any) -> Any:
            rows = torch.as_tensor(at, device=states_of(output).device)
            return with_states(output, lambda states: states.index_add(0, rows, move.to(states)))

        network, start = self._network, with_states(self._output, lambda states: states[nodes])
        with network.resumed_after(self._layers[0], start), ExitStack() as hooks:
            for layer, move in zip(self._layers, moves, strict=True):
                block = network.blocks[layer]
                hooks.enter_context(block.register_forward_hook(partial(shift, move)))
            yield
