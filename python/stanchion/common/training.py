"""What the methods' small training loops share."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stanchion.common.progress import track


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Leaves the caller's random state as it was."""
    with torch.random.fork_rng(range(torch.cuda.device_count())):
        torch.manual_seed(seed)
        yield


@contextmanager
def inference(model: torch.nn.Module) -> Iterator[None]:
    """No dropout and no gradients; the modules' modes are put back afterwards."""
    training = [module for module in model.modules() if module.training]
    try:
        for module in training:
            module.training = False
        with torch.no_grad():
            yield
    finally:
        for module in training:
            module.training = True


def placed(inputs: Any, weight: Tensor) -> Any:
    """An array as a tensor that a model with this weight takes. Other inputs stay as they are."""
    if isinstance(inputs, np.ndarray) and inputs.dtype.kind in "biuf":
        inputs = torch.tensor(inputs)
    if not isinstance(inputs, Tensor):
        return inputs
    are_floats = inputs.is_floating_point() and weight.is_floating_point()
    return inputs.to(weight.device, weight.dtype if are_floats else inputs.dtype)


def shuffled_batches(count: int, size: int, seed: int) -> Iterator[list[int]]:
    """Row numbers, epoch after epoch, in batches of nearly equal sizes up to `size`."""
    rng = np.random.default_rng(seed)
    while True:
        for rows in np.array_split(rng.permutation(count), -(-count // size)):
            yield rows.tolist()


def descend(
    parameters: Iterable[Any],
    loss_of: Callable[[list[int]], Tensor],
    count: int,
    *,
    epochs: int,
    batch_size: int,
    rate: float,
    seed: int,
    weight_decay: float = 0.0,
    warm_up: float = 0.0,
    description: str | None = None,
) -> None:
    """AdamW on parameters or their groups, for batches of `count` rows.

    With a share of the steps to `warm_up`, the rate rises and then falls.
    """
    optimizer = torch.optim.AdamW(parameters, rate, weight_decay=weight_decay, fused=True)
    groups = [(group, group["lr"]) for group in optimizer.param_groups]
    trained = [parameter for group, _ in groups for parameter in group["params"]]
    steps, batches = epochs * -(-count // batch_size), shuffled_batches(count, batch_size, seed)
    shown = track(
        range(steps), description or "", total=steps, unit="step", progress=bool(description)
    )
    with seeded(seed), torch.enable_grad():
        for step in shown:
            if warm_up:
                rising, falling = (step + 1) / (warm_up * steps), (1 - step / steps) / (1 - warm_up)
                for group, peak in groups:
                    group["lr"] = peak * min(1, rising, falling)
            if not (loss := loss_of(next(batches))).isfinite():
                raise FloatingPointError(
                    f"the loss is {loss.item()} at step {step}; lower the rate"
                )
            optimizer.zero_grad()
            loss.backward(inputs=trained)
            optimizer.step()
    optimizer.zero_grad()
