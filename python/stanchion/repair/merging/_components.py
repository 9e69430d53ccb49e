"""One weight matrix's singular components: each task's, their shares, and their merge."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

# Of the largest singular value. Components are stored in float32, so less is rounding.
_NEGLIGIBLE, _DEPENDENT = 1e-6, 1e-5

# A Gram matrix squares the spread of the values. Within this spread, float32 keeps three digits
# of the smallest, and more of the others. Small matrices cost little, and get float64 anyway.
_NARROW_SPREAD, _SMALL = 100, 128
_STRIP = 256


class Components(NamedTuple):
    """Σ values[k] · left[k]ᵀ right[k]. Within a task, the values fall."""

    left: Tensor
    values: Tensor
    right: Tensor

    @classmethod
    def of(cls, change: Tensor, most: int, noise: float = 0.0) -> Self:
        """The `most` leading ones above the `noise`, through the smaller Gram matrix."""
        is_wide = len(change) <= change.shape[1]
        wide = change if is_wide else change.T
        wide = wide.double() if len(wide) <= _SMALL else wide
        values, short = _spectrum(wide)
        floor = max(noise, _NEGLIGIBLE * float(values[0]))
        least = max(floor, float(values[:most][-1]))
        if wide.dtype != torch.float64 and least * _NARROW_SPREAD < values[0]:
            values, short = _spectrum(wide := wide.double())
        count = int((values[:most] > floor).sum())
        values, short = values[:count], short[:count]
        long = short / values[:, None] @ wide
        return cls(short, values, long) if is_wide else cls(long, values, short)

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

    def to(self, kind: torch.dtype | torch.device | str) -> Self:
        return type(self)(*(tensor.to(kind) for tensor in self))

    def times(self, weight: float) -> Self:
        left = -self.left if weight < 0 else self.left
        return type(self)(left, abs(weight) * self.values, self.right)

    def product(self) -> Tensor:
        return self.left.T * self.values @ self.right


def allocate(tasks: Sequence[Components], rank: int) -> list[Components]:
    """An equal share each, and a spare place each for those whose next value is largest."""
    share = rank // len(tasks)
    spare = rank - sum(min(share, len(task.values)) for task in tasks) if rank % len(tasks) else 0
    waiting = [k for k, task in enumerate(tasks) if len(task.values) > share]
    winners = sorted(waiting, key=lambda k: -float(tasks[k].values[share]))[:spare]
    return [task.at(slice(share + (k in winners))) for k, task in enumerate(tasks)]


def _spectrum(rows: Tensor) -> tuple[Tensor, Tensor]:
    """The singular values, falling, and their left vectors as rows."""
    gram = rows.new_zeros(len(rows), len(rows))
    for first in range(0, len(rows), _STRIP):  # only the lower triangle is read
        end = first + _STRIP
        gram[first:end, :end] = rows[first:end] @ rows[:end].T
    squares, vectors = torch.linalg.eigh(gram)
    return squares.flip(0).clamp(min=0).sqrt(), vectors.T.flip(0)


def _inverse_root(rows: Tensor) -> Tensor:
    """H⁻¹ of rows = H·Q. Where rows are dependent, it leaves out what an SVD would invent."""
    # A stack that is nearly square has a few tiny singular values by chance.
    is_roomy = _SMALL < len(rows) < 0.75 * rows.shape[1]
    sizes, axes = _spectrum(rows if is_roomy else rows.double())
    if is_roomy and sizes[-1] * _NARROW_SPREAD < sizes[0]:
        sizes, axes = _spectrum(rows.double())
    inverses = torch.where(sizes > _DEPENDENT * sizes[0], 1 / sizes, 0)
    if len(rows) > _SMALL and inverses.max() < 1e4:  # which magnifies the rounding
        axes, inverses = axes.to(rows.dtype), inverses.to(rows.dtype)
    return axes.T * inverses @ axes


def orthogonalised(components: Components) -> Tensor:
    left, values, right = components
    if left.shape[1] > right.shape[1]:
        return orthogonalised(Components(right, values, left)).T
    # The long vectors are multiplied only once.
    first, second = _inverse_root(left), _inverse_root(right)
    short = (first @ left.to(first)).T * values.to(first)
    return short.to(second) @ second @ right.to(second)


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
