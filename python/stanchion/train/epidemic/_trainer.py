"""A node's local steps, and its model as one vector. Simulated and real nodes share this."""

import hashlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from stanchion._arrays import Placement
from stanchion.train.epidemic._node import Node

Vector = NDArray[np.floating[Any]]

_EXHAUSTED = object()


class Trainer:
    def __init__(self, node: Node, index: int, seed: int) -> None:
        self._node, self._index, self._seed = node, index, seed
        self._batches: Iterator[Any] = iter(())
        named = {name: p for name, p in node.model.named_parameters() if p.requires_grad}
        self.parameters = list(named.values())
        if any(p.is_complex() for p in self.parameters):
            raise TypeError("the model's parameters must be real, got complex ones")
        self._sizes = [p.numel() for p in self.parameters]
        self._device = self.parameters[0].device
        self.work = Placement(self._device).gpu_or_host  # where to aggregate
        self.size = sum(self._sizes)
        is_double = any(p.dtype == torch.float64 for p in self.parameters)
        self.dtype = np.dtype("<f8" if is_double else "<f4")
        layout = [self.dtype.str, *((name, tuple(p.shape)) for name, p in named.items())]
        self.layout = hashlib.sha256(repr(layout).encode()).digest()

    def step(self, number: int, out: Vector) -> float:
        """Trains for one round, writes the model to `out`, and returns the mean loss."""
        node, gpus = self._node, [self._device.index] if self._device.type == "cuda" else []
        if not node.model.training:
            node.model.train()
        # Shuffling and dropout then do not depend on which other nodes share the process.
        seed = int(
            np.random.SeedSequence([self._index, number, 1, self._seed]).generate_state(1)[0]
        )
        with torch.random.fork_rng(gpus), torch.enable_grad():
            torch.default_generator.manual_seed(seed)
            for gpu in gpus:
                torch.cuda.default_generators[gpu].manual_seed(seed)
            total = sum(self._descend(number) for _ in range(node.local_steps))
        self.read(out)
        if not np.isfinite(out).all():
            raise self._diverged(number, "weights are")
        return total / node.local_steps

    def read(self, out: Vector) -> None:
        for parameter, part in self._parts(out):
            part.copy_(parameter)

    def write(self, vector: Vector | torch.Tensor) -> None:
        for parameter, part in self._parts(vector):
            parameter.copy_(part)

    def _parts(self, vector: Vector | torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        parts = torch.as_tensor(vector).split(self._sizes)
        for parameter, part in zip(self.parameters, parts, strict=True):
            yield parameter.detach(), part.view(parameter.shape)

    def _descend(self, number: int) -> float:
        node, batch = self._node, self._next_batch()
        losses = []

        def closure() -> Any:
            node.optimizer.zero_grad()
            loss = (node.loss or self._cross_entropy)(node.model, batch)
            losses.append(loss.item())
            if not np.isfinite(losses[-1]):
                raise self._diverged(number, "loss is")
            loss.backward()
            return loss

        node.optimizer.step(closure)
        return losses[0]

    def _next_batch(self) -> Any:
        if (batch := next(self._batches, _EXHAUSTED)) is _EXHAUSTED:
            self._batches = iter(self._node.data)
            if (batch := next(self._batches, _EXHAUSTED)) is _EXHAUSTED:
                raise ValueError(
                    f"data of node {self._index} must give batches each time it is started, as a "
                    "list or a DataLoader does, and gave none"
                )
        return batch

    def _cross_entropy(self, model: Any, batch: Any) -> torch.Tensor:
        if not isinstance(batch, tuple | list) or len(batch) != 2:
            raise ValueError(
                f"without `loss`, a batch must be (inputs, labels), got a {type(batch).__name__}"
            )
        inputs, labels = (part.to(self._device) for part in batch)
        return torch.nn.functional.cross_entropy(model(inputs), labels)

    def _diverged(self, number: int, what: str) -> FloatingPointError:
        return FloatingPointError(f"in round {number}, node {self._index}'s own {what} not finite")
