"""One step of retain-orthogonal surrogate unlearning (ROSU)."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from stanchion._options import check_integer, check_number
from stanchion.repair.unlearning._weights import Vector, Weights, add_to, dot

Loss = Callable[[], Tensor]

_LEAST_PULL = 1e-2  # stands in for a retain gradient that has vanished


@dataclass(frozen=True)
class Step:
    """What a step saw before it moved."""

    forget_loss: float
    retain_loss: float
    coupling: float  # the cosine of the two gradients
    surrogate_loss: float | None  # the retain loss at the perturbed point, if that was visited
    length: float  # of the amplified move
    reached: bool  # whether the forget loss was at the `Unlearner`'s `stop_loss`, if it has one


class Unlearner:
    """Steps that raise a forget loss in the direction that leaves a retain loss unchanged.

    Args:
        model: Its batch-norm statistics follow the retain batches alone.
        optimizer: Any whose step needs no closure. Half-precision parameters get float32 masters.
        radius: ρ, the length of the perturbation.
        amplification: κ. Each step also moves κ times the learning rate along that direction.
        growth: Replaces κ: the move raises the forget loss by this share, to first order, but not
            past `stop_loss`. It needs a positive loss, and no tuning to the model or optimiser.
        passes: 3 gradients for the transported update, or 2 to hand on the plain retain gradient.
        stop_loss: While the forget loss is at least this, steps only lower the retain loss.
        tol: So they do if less than this share of the forget gradient is orthogonal to the other.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        *,
        radius: float = 1e-3,
        amplification: float = 1.0,
        growth: float | None = None,
        passes: int = 3,
        stop_loss: float | None = None,
        tol: float = 1e-4,
    ) -> None:
        if isinstance(optimizer, torch.optim.LBFGS | torch.optim.SparseAdam):
            raise TypeError(
                f"optimizer must take one dense gradient a step, got {type(optimizer).__name__}"
            )
        self._radius = check_number("radius", radius, "(0, inf)")
        self._amplification = check_number("amplification", amplification, "[0, inf)")
        self._growth = None if growth is None else check_number("growth", growth, "(0, inf)")
        self._passes = check_integer("passes", passes, 2, 3)
        self._tol = check_number("tol", tol, "[0, 1)")
        self._stop = (
            math.inf if stop_loss is None else check_number("stop_loss", stop_loss, "(-inf, inf)")
        )
        self._optimizer, self._weights = optimizer, Weights(optimizer)
        self._norms = [m for m in model.modules() if getattr(m, "track_running_stats", False)]
        self._gpus = sorted({p.device.index for p in self._weights.parameters if p.is_cuda})

    def step(self, forget_loss: Loss, retain_loss: Loss) -> Step:
        """Each function computes its loss on one batch, without calling `backward`.

        `retain_loss` is called twice, with the same dropout. An error leaves the model as it was,
        but for whatever the optimiser's own step had done by then.
        """
        return self._step(forget_loss, retain_loss, None)

    def _step(self, forget_loss: Loss, retain_loss: Loss, push: float | None) -> Step:
        """With a `push`, the optimiser gets the direction, at that multiple of its gradient."""
        rate, statistics = self._rate(), [b for norm in self._norms for b in norm.buffers()]
        with _restored(statistics, only_on_error=True), torch.enable_grad():
            with _restored(statistics):
                forget, q = self._evaluate("forget_loss", forget_loss)
            random_state = (
                torch.get_rng_state(),
                [torch.cuda.get_rng_state(gpu) for gpu in self._gpus],
            )
            retain, g = self._evaluate("retain_loss", retain_loss)
            ff, fr, rr = dot(q, q), dot(q, g), dot(g, g)
            _require_finite(forget_loss=forget + ff, retain_loss=retain + rr)
            coupling = max(-1.0, min(1.0, fr / (ff**0.5 * rr**0.5))) if ff and rr else 0.0
            add_to(q, -fr / rr if rr else 0, g)
            size, surrogate, length = dot(q, q) ** 0.5, None, 0.0
            if forget < self._stop and size > self._tol * ff**0.5:
                length = self._length(forget, size, rate) if push is None else 0.0
                if self._passes == 3:
                    with _restored(statistics), self._replaying(*random_state):
                        surrogate, g = self._transported(retain_loss, q, size, g, rr)
                if push is not None:
                    add_to(g, -push * max(rr**0.5, _LEAST_PULL) / size, q)
            self._weights.step(g, length and length / size, q)
        return Step(forget, retain, coupling, surrogate, length, forget >= self._stop)

    def _transported(
        self, retain_loss: Loss, q: Vector, size: float, g: Vector, rr: float
    ) -> tuple[float, Vector]:
        """v = g̃ + (ρ/‖q‖)(P g̃ − u(u·g̃)), with the retain gradient g̃ at θ + ρu."""
        factor = self._radius / size
        with self._weights.moved(factor, q):
            loss, v = self._evaluate("retain_loss", retain_loss)
        along_g, along_q = dot(v, g) / rr if rr else 0, dot(v, q) / size**2
        _require_finite(retain_loss=loss + along_g + along_q)
        torch._foreach_mul_(v, 1 + factor)
        add_to(v, -factor * along_g, g)
        add_to(v, -factor * along_q, q)
        return loss, v

    def _length(self, loss: float, slope: float, rate: float) -> float:
        if self._growth is None:
            return self._amplification * rate
        if loss < 0:
            raise ValueError(f"forget_loss must not be negative if growth is given, got {loss}")
        return min(self._growth * loss, self._stop - loss) / slope

    def _rate(self) -> float:
        rates = {float(group["lr"]) for group in self._optimizer.param_groups}
        if len(rates) > 1 and self._growth is None and self._amplification:
            raise ValueError(
                f"optimizer must have one learning rate unless growth is given, got {sorted(rates)}"
            )
        return rates.pop()

    def _evaluate(self, name: str, compute: Loss) -> tuple[float, Vector]:
        loss = compute() if callable(compute) else None
        if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.requires_grad:
            raise TypeError(f"{name} must be a function that returns one number with a gradient")
        torch.clear_autocast_cache()  # whose copies would hide the next change of the weights
        return loss.item(), self._weights.gradient(loss)

    @contextmanager
    def _replaying(self, host: Tensor, gpus: list[Tensor]) -> Iterator[None]:
        with torch.random.fork_rng(self._gpus):
            torch.set_rng_state(host)
            for gpu, state in zip(self._gpus, gpus, strict=True):
                torch.cuda.set_rng_state(state, gpu)
            yield


def _require_finite(**values: float) -> None:
    for name, value in values.items():
        if not math.isfinite(value):
            raise FloatingPointError(f"{name} and its gradient must be finite; take smaller steps")


@contextmanager
def _restored(tensors: list[Tensor], *, only_on_error: bool = False) -> Iterator[None]:
    copies, has_failed = [tensor.clone() for tensor in tensors], True
    try:
        yield
        has_failed = False
    finally:
        if has_failed or not only_on_error:
            for tensor, copy in zip(tensors, copies, strict=True):
                tensor.copy_(copy)
