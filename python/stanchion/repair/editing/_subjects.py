"""The keys and states at the subjects' last tokens, read one layer after another."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stanchion.common.lm.batching import passes
from stanchion.common.lm.products import quick_products
from stanchion.common.lm.tree import TokenTree
from stanchion.repair.editing._network import Inputs, Network, states_of
from stanchion.repair.editing._prompts import Line, Request


def two_rows(by_line: Sequence[Tensor]) -> Tensor:
    """For each request, that of its own line and the mean of the others; or its one line twice."""
    return torch.stack([torch.stack([own[0], own[-len(own) + 1 :].mean(0)]) for own in by_line])


class _Pass:
    def __init__(self, network: Network, lines: Sequence[Line]) -> None:
        rows = [line.before + line.after[:1] for line in lines]
        self._network, self._rows, self._tree = network, rows, None
        if network.takes_tree([row] for row in rows):
            self._tree = TokenTree()
            self._nodes = [self._tree.plant(row)[-1] for row in rows]
        else:
            longest = max(map(len, rows))
            self._nodes = [k * longest + len(row) - 1 for k, row in enumerate(rows)]
        self.kept: tuple[int, Any] = (-1, None)  # a block, and its output

    def inputs(self) -> Inputs:
        network = self._network
        return network.padded(self._rows) if self._tree is None else network.inputs(self._tree)

    def pick(self, values: Tensor) -> Tensor:
        return values[self._nodes].float().cpu()


class Ascent:
    """Layers must be read in rising order. The one just read may be changed before the next."""

    def __init__(self, network: Network, requests: Sequence[Request]) -> None:
        self._network = network
        batches = passes(requests, lambda request: sum(len(x.before) + 1 for x in request.lines))
        self._passes = [_Pass(network, [x for r in batch for x in r.lines]) for batch in batches]
        self._counts = [len(request.lines) for request in requests]

    def read(self, layer: int) -> tuple[Tensor, Tensor]:
        """For each request, `two_rows` of the edited map's input and of the states to shift."""
        network, keys, states = self._network, [], []
        for batch in self._passes:
            # Blocks of other kinds may hand more than their output to later ones.
            below = [layer - 1] if layer - 1 > batch.kept[0] and network.is_additive else []
            with network.resumed_after(*batch.kept), quick_products(network.model.device):
                outputs, inputs = network.read(
                    batch.inputs(), [*below, network.shifted_at(layer)], [layer]
                )
            if below:
                batch.kept = layer - 1, outputs[0]
            keys.append(batch.pick(inputs[0]))
            states.append(batch.pick(states_of(outputs[-1])))
        return (
            two_rows(torch.cat(keys).split(self._counts)),
            two_rows(torch.cat(states).split(self._counts)),
        )
