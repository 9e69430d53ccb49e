"""The keys and states at the subjects' last tokens, read one layer after another."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stanchion.common.lm.batching import passes
from stanchion.common.lm.tree import TokenTree
from stanchion.repair.editing._network import Network, states_of
from stanchion.repair.editing._prompts import Request


class _Pass:
    def __init__(self, requests: Sequence[Request]) -> None:
        self.tree = TokenTree()
        # A request with one line counts it twice.
        self.nodes = torch.tensor(
            [
                [self.tree.plant(line.before + line.after[:1])[-1] for line in (ls[0], ls[-1])]
                for ls, _ in requests
            ]
        )
        self.kept: tuple[int, Any] = (-1, None)  # a block, and its output

    def pick(self, values: Tensor) -> Tensor:
        return values[self.nodes].float().cpu()


class Ascent:
    """Layers must be read in rising order. The one just read may be changed before the next."""

    def __init__(self, network: Network, requests: Sequence[Request]) -> None:
        self._network = network
        batches = passes(requests, lambda request: sum(len(x.before) + 1 for x in request.lines))
        self._passes = [_Pass(batch) for batch in batches]

    def read(self, layer: int) -> tuple[Tensor, Tensor]:
        """Per request and line, the input of the layer's edited map, and the layer's output."""
        network, keys, states = self._network, [], []
        for batch in self._passes:
            below = [layer - 1] if layer - 1 > batch.kept[0] else []
            with network.resumed_after(*batch.kept):
                outputs, inputs = network.read(network.inputs(batch.tree), [*below, layer], [layer])
            if below:
                batch.kept = layer - 1, outputs[0]
            keys.append(batch.pick(inputs[0]))
            states.append(batch.pick(states_of(outputs[-1])))
        return torch.cat(keys), torch.cat(states)
