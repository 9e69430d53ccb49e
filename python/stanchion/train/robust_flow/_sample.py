"""Samples from a trained field."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stanchion._options import check_integer
from stanchion.common.training import placed, seeded
from stanchion.train.robust_flow._path import Field, as_labels, evaluating, for_field, velocity


def sample(
    field: Field,
    shape: Sequence[int],
    labels: Any = None,
    *,
    steps: int = 25,
    batch_size: int = 1024,
    seed: int = 0,
) -> Tensor:
    """Carries normal noise of this `shape`, whose first side counts the samples, to t = 1.

    Each of the midpoint rule's `steps` calls the field twice. The result is on the CPU.
    """
    if not isinstance(shape, Sequence) or not shape:
        raise TypeError(f"shape must be like (samples, 1, 28, 28), got {shape!r}")
    length, size = 1 / check_integer("steps", steps, 1), check_integer("batch_size", batch_size, 1)
    with evaluating(field), seeded(seed):
        noise = torch.randn([check_integer("shape", side, 1) for side in shape])
        given, found = as_labels(labels, len(noise)), []
        for rows in torch.arange(len(noise)).split(size):
            x = for_field(field, noise[rows])
            y = None if given is None else placed(given[rows], x)
            for step in range(steps):
                t = x.new_full((len(x),), step * length)
                middle = x + length / 2 * velocity(field, t, x, y)
                x = x + length * velocity(field, t + length / 2, middle, y)
            found.append(x.cpu())
    return torch.cat(found)
