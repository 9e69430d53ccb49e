"""One weight matrix's singular components: each task's, their shares, and their merge."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

# Of the largest singular value. Components are stored in float32, so less is rounding.
_NEGLIGIBLE, _DEPENDENT = 1e-6, 1e-5


class Components(NamedTuple):
    """Σ values[k] · left[k]ᵀ right[k]. Within a task, the values fall."""

    left: Tensor
    values: Tensor
    right: Tensor

    @classmethod
    def of(cls, change: Tensor, most: int, noise: float = 0.0) -> Self:
        """The `most` leading ones above the `noise`, through the smaller Gram matrix in float64."""
        wide = change if len(change) <= change.shape[1] else change.T
        squares, vectors = torch.linalg.eigh(wide @ wide.T)
        values = squares.flip(0)[:most].clamp(min=0).sqrt()
        values = values[values > max(noise, _NEGLIGIBLE * float(values[0]))]
        short = vectors.T.flip(0)[: len(values)]
        long = short @ wide / values[:, None]
        return cls(short, values, long) if wide is change else cls(long, values, short)

    @classmethod
    def of_product(cls, left: Tensor, right: Tensor, most: int) -> Self:
        """Of left @ right, in time that is linear in its sides."""
        (q, r), (z, s) = torch.linalg.qr(left), torch.linalg.qr(right.T)
        core = cls.of(r @ s.T, most)
        return cls(core.left @ q.T, core.values, core.right @ z.T)

    @classmethod
    def stacked(cls, parts: Sequence[Self]) -> Self:
        return cls(*(torch.cat(tensors) for tensors in zip(*parts, strict=True)))

    def at(self, rows: slice | Tensor) -> Self:
        return type(self)(*(tensor[rows] for tensor in self))

    def to(self, dtype: torch.dtype) -> Self:
        return type(self)(*(tensor.to(dtype) for tensor in self))

    def product(self) -> Tensor:
        return self.left.T * self.values @ self.right


def allocate(tasks: Sequence[Components], rank: int) -> list[Components]:
    """An equal share each, and a spare place each for those whose next value is largest."""
    share = rank // len(tasks)
    spare = rank - sum(min(share, len(task.values)) for task in tasks) if rank % len(tasks) else 0
    waiting = [k for k, task in enumerate(tasks) if len(task.values) > share]
    winners = sorted(waiting, key=lambda k: -float(tasks[k].values[share]))[:spare]
    return [task.at(slice(share + (k in winners))) for k, task in enumerate(tasks)]


def _polar(rows: Tensor) -> Tensor:
    """Q of rows = H·Q. Where rows are dependent, it leaves out what an SVD would invent."""
    squares, axes = torch.linalg.eigh(rows @ rows.T)
    sizes = squares.clamp(min=0).sqrt()
    inverses = torch.where(sizes > _DEPENDENT * sizes[-1], 1 / sizes, 0)
    return torch.matmul(axes * inverses @ axes.T, rows)


def orthogonalised(components: Components) -> Tensor:
    left, values, right = components
    return Components(_polar(left), values, _polar(right)).product()


def refined(tasks: Sequence[Components], steps: int, rate: float) -> Tensor:
    """Adam on WUDI's loss Σ‖(X − τ)τᵀ‖²/‖τ‖², from the plain sum of the tasks' components."""
    left, values, right = stack = Components.stacked(tasks).to(torch.float32)
    weights = torch.cat([2 * task.values**2 / task.values.square().sum() for task in tasks]).float()
    # The gradient is X·G − C, since a task's own right vectors are orthonormal.
    pull = left.T * (values * weights) @ right
    factors = [right.T * weights, right]
    if 2 * len(values) > right.shape[1]:
        factors = [factors[0] @ factors[1]]
    update = stack.product()
    optimizer = torch.optim.Adam([update], rate, fused=True)
    for _ in range(steps):
        update.grad = torch.linalg.multi_dot([update, *factors]) - pull
        optimizer.step()
    update.grad = None
    return update.double()
