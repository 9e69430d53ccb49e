"""Passes over many facts' lines, with shifts at their subjects."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import DynamicCache

from stanchion.common.lm.tree import ROOT, TokenTree
from stanchion.repair.editing._network import Inputs, Network, states_of, with_states
from stanchion.repair.editing._prompts import Line

Nodes = NDArray[np.intp]


class _Layout(NamedTuple):
    inputs: Inputs
    paths: list[Nodes]  # each chosen line's tokens in the pass, from its subject's last one
    start: Any = None  # the output of the first edited block, if the pass can start there


class Passes:
    """Each line in a row of its own, which any model can read. Lines go by their numbers."""

    def __init__(
        self, network: Network, layers: Sequence[int], lines: list[Line], owners: list[int]
    ) -> None:
        self._network, self._layers, self._lines, self._owners = network, layers, lines, owners

    def states(self, shifts: Tensor, chosen: Sequence[int]) -> Tensor:
        """At the subjects, with the shifts: (lines, layers, width)."""
        layout, network = self._layout(chosen, only_subjects=True), self._network
        with self._shifted(shifts, chosen, layout):
            outputs, _ = network.read(layout.inputs, [*map(network.shifted_at, self._layers)])
        at = [path[0] for path in layout.paths]
        return torch.stack([states_of(each)[at].float().to(shifts.device) for each in outputs], 1)

    def keys(self, shifts: Tensor, chosen: Sequence[int]) -> Tensor:
        """At the subjects, with the lower layers' shifts: (lines, layers, features)."""
        layout = self._layout(chosen, only_subjects=True)._replace(start=None)
        with self._shifted(shifts, chosen, layout):
            _, keys = self._network.read(layout.inputs, [], self._layers)
        at = [path[0] for path in layout.paths]
        return torch.stack([each[at].float().cpu() for each in keys], 1)

    def logits(self, shifts: Tensor, chosen: Sequence[int]) -> Tensor:
        """Those that give each line's answer or, if it has none, its next token."""
        layout = self._layout(chosen, only_subjects=False)
        lengths = (len(self._lines[k].answer) or 1 for k in chosen)
        at = np.concatenate([p[-n:] for p, n in zip(layout.paths, lengths, strict=True)])
        with self._shifted(shifts, chosen, layout):
            return self._network.logits(layout.inputs, at).to(shifts.device)

    def _layout(self, chosen: Sequence[int], *, only_subjects: bool) -> _Layout:
        lines = [self._lines[k] for k in chosen]
        rows = [x.before + (x.after[:1] if only_subjects else _read(x)) for x in lines]
        longest, pairs = max(map(len, rows)), enumerate(zip(lines, rows, strict=True))
        paths = [k * longest + np.arange(len(line.before), len(row)) for k, (line, row) in pairs]
        return _Layout(self._network.padded(rows), paths)

    @contextmanager
    def _shifted(self, shifts: Tensor, chosen: Sequence[int], layout: _Layout) -> Iterator[None]:
        owners = {
            int(path[0]): self._owners[k] for k, path in zip(chosen, layout.paths, strict=True)
        }

        def shift(move: Tensor, _: Any, __: Any, output: Any) -> Any:
            rows = torch.as_tensor([*owners], device=states_of(output).device)
            return with_states(output, lambda states: states.index_add(0, rows, move.to(states)))

        network, start = self._network, layout.start
        resumed = nullcontext() if start is None else network.resumed_after(self._layers[0], start)
        with resumed, ExitStack() as hooks:
            for layer, move in zip(self._layers, shifts[[*owners.values()]].unbind(1), strict=True):
                module = network.shifted_at(layer)
                hooks.enter_context(module.register_forward_hook(partial(shift, move)))
            yield


class TreePasses(Passes):
    """The lines as one tree. What no shift reaches is computed once: the tokens before the
    subjects, and the layers below the first edited one. The other nodes are numbered from zero."""

    def __init__(
        self, network: Network, layers: Sequence[int], lines: list[Line], owners: list[int]
    ) -> None:
        super().__init__(network, layers, lines, owners)
        self._tree = tree = TokenTree()
        stems = [[ROOT, *tree.plant(line.before)][-1] for line in lines]
        self._fixed = len(tree)
        self._paths = [
            np.array(tree.plant(_read(line), stem, owner)) - self._fixed
            for line, stem, owner in zip(lines, stems, owners, strict=True)
        ]
        self._sight, self._cache, self._start = tree.sight(), _FixedPast(), None
        fixed = slice(self._fixed)
        inputs = network.inputs(tree, fixed, self._sight[fixed, fixed], self._cache)
        network.read(inputs, [len(network.blocks) - 1])
        if network.is_additive:
            own = self._inputs(np.arange(len(tree) - self._fixed))
            (self._start,), _ = network.read(own, layers[:1])

    def _layout(self, chosen: Sequence[int], *, only_subjects: bool) -> _Layout:
        paths = [self._paths[k][: 1 if only_subjects else None] for k in chosen]
        nodes = np.unique(np.concatenate(paths))
        start = None if self._start is None else with_states(self._start, lambda s: s[nodes])
        return _Layout(self._inputs(nodes), [np.searchsorted(nodes, p) for p in paths], start)

    def _inputs(self, own_nodes: Nodes) -> Inputs:
        nodes = own_nodes + self._fixed
        sight = self._sight[nodes][:, np.concatenate([np.arange(self._fixed), nodes])]
        return self._network.inputs(self._tree, nodes, sight, self._cache)


def passes_over(
    network: Network, layers: Sequence[int], lines: list[Line], owners: list[int]
) -> Passes:
    return (TreePasses if network.takes_tree(lines) else Passes)(network, layers, lines, owners)


def _read(line: Line) -> tuple[int, ...]:
    return line.after + line.answer[:-1]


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
