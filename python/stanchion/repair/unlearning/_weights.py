"""An optimiser's parameters as one vector, which is at least float32 whatever the model's type."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

Vector = list[Tensor]  # a part per parameter

_SUMMED_AT_ONCE = 2**20


def dot(xs: Vector, ys: Vector) -> float:
    """Short sums in the parts' own type, added up in float64."""
    sums: dict[torch.device, list[Tensor]] = {}
    for x, y in zip(xs, ys, strict=True):
        a, b = x.reshape(-1), y.reshape(-1)
        pieces = (
            [(a, b)]
            if len(a) <= _SUMMED_AT_ONCE
            else zip(a.split(_SUMMED_AT_ONCE), b.split(_SUMMED_AT_ONCE), strict=True)
        )
        sums.setdefault(x.device, []).extend(torch.dot(*piece) for piece in pieces)
    return sum(sum(torch.stack(parts).tolist()) for parts in sums.values())


def add_to(xs: Vector, factor: float, ys: Vector) -> None:
    torch._foreach_add_(xs, ys, alpha=factor)


class Weights:
    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self.parameters = [
            p for group in optimizer.param_groups for p in group["params"] if p.requires_grad
        ]
        if not self.parameters or not all(p.is_floating_point() for p in self.parameters):
            raise ValueError("optimizer must hold real parameters that require gradients")
        self._optimizer = optimizer
        self._masters = {p: p.detach().float() for p in self.parameters if p.element_size() < 4}

    def values(self) -> Vector:
        for parameter, master in self._masters.items():
            # The caller may have trained or loaded other weights meanwhile.
            is_current = master.to(parameter.dtype) == parameter
            torch.where(is_current, master, parameter.detach(), out=master)
        return [self._masters.get(parameter, parameter.data) for parameter in self.parameters]

    def gradient(self, loss: Tensor) -> Vector:
        """In memory of its own: autograd may give one tensor to several parameters."""
        found = torch.autograd.grad(loss, self.parameters, materialize_grads=True)
        parts, seen = [], set()
        for parameter, part in zip(self.parameters, found, strict=True):
            part = part.to_dense().to(torch.promote_types(part.dtype, torch.float32))
            # Fused optimisers pair entries by their place in memory.
            if part.untyped_storage().data_ptr() in seen or part.stride() != parameter.stride():
                part = torch.empty_like(parameter, dtype=part.dtype).copy_(part)
            parts.append(part)
            seen.add(part.untyped_storage().data_ptr())
        return parts

    @contextmanager
    def moved(self, factor: float, direction: Vector) -> Iterator[None]:
        """The model sees other weights, and then the very same ones as before."""
        shifted = torch._foreach_add(self.values(), direction, alpha=factor)
        with self._holding([v.to(p.dtype) for v, p in zip(shifted, self.parameters, strict=True)]):
            yield

    def step(self, gradient: Vector, factor: float, direction: Vector) -> None:
        """A move along `direction`, then the optimiser's, which takes the masters as parameters."""
        values = self.values()
        for parameter in self._masters:
            state = self._optimizer.state.get(parameter, {})
            state.update(
                {
                    k: v.float()
                    for k, v in state.items()
                    if torch.is_tensor(v) and v.dtype == parameter.dtype
                }
            )
        with self._holding(values):
            if factor:
                add_to(values, factor, direction)
            try:
                for parameter, part in zip(self.parameters, gradient, strict=True):
                    parameter.grad = part
                self._optimizer.step()
            except BaseException:
                add_to(values, -factor, direction)
                raise
            finally:
                self._optimizer.zero_grad()
        for parameter, master in self._masters.items():
            parameter.data.copy_(master)

    @contextmanager
    def _holding(self, values: Sequence[Tensor]) -> Iterator[None]:
        own = [parameter.data for parameter in self.parameters]
        try:
            for parameter, value in zip(self.parameters, values, strict=True):
                parameter.data = value
            yield
        finally:
            for parameter, value in zip(self.parameters, own, strict=True):
                parameter.data = value
