"""The straight path from noise at t = 0 to data at t = 1, and the user's field on it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from stanchion.common.training import inference, placed

Field = Callable[..., Tensor]  # field(t, x) or field(t, x, labels), with t of shape (batch,)
Source = Callable[[Tensor], Tensor]

_LARGEST = 1e18  # whose square float32 still holds


def noise_seed(*numbers: int) -> int:
    """Not the user's seed itself, whose draws may be the very ones that made the data."""
    return int(np.random.SeedSequence(numbers).generate_state(1)[0])


def velocity(field: Field, t: Tensor, x: Tensor, labels: Tensor | None) -> Tensor:
    found = field(t, x) if labels is None else field(t, x, labels)
    if getattr(found, "shape", None) != x.shape:
        got = tuple(found.shape) if isinstance(found, Tensor) else type(found).__name__
        raise ValueError(f"field must return a tensor of x's shape, {tuple(x.shape)}, got {got}")
    return found


def between(noise: Tensor, data: Tensor, t: Tensor) -> Tensor:
    return torch.lerp(noise, data, t.reshape(-1, *[1] * (data.ndim - 1)))


def residuals(predicted: Tensor, target: Tensor) -> Tensor:
    """Each sample's mean square, in at least float32."""
    dtype = torch.promote_types(predicted.dtype, torch.float32)
    return (predicted.to(dtype) - target).square().reshape(len(target), -1).mean(1)


def for_field(field: Field, values: Tensor) -> Tensor:
    """With the device and precision of the field's weights, if it has any."""
    weight = next(field.parameters(), None) if isinstance(field, nn.Module) else None
    return values if weight is None else placed(values, weight)


@contextmanager
def evaluating(field: Field) -> Iterator[None]:
    with inference(field) if isinstance(field, nn.Module) else torch.no_grad():
        yield


def as_labels(labels: Any, count: int) -> Tensor | None:
    """Classes become int64. Other conditions, such as embeddings, stay as they are."""
    if labels is None:
        return None
    if not isinstance(labels, Tensor):
        if (array := np.asarray(labels)).dtype.kind not in "biuf":
            raise TypeError(f"labels must be numbers, got {array.dtype}")
        labels = torch.tensor(array.copy())
    if labels.shape[:1] != (count,):
        raise ValueError(f"labels must have {count} rows, got shape {tuple(labels.shape)}")
    return labels.long() if are_classes(labels) else labels.detach()  # type: ignore[no-any-return]


def are_classes(labels: Tensor | None) -> bool:
    return labels is not None and labels.ndim == 1 and not labels.is_floating_point()


class Samples:
    """An array, which may be mapped from disk, or a dataset; read a batch at a time."""

    def __init__(self, field: Field, data: Any, labels: Any, count: int) -> None:
        if hasattr(data, "iloc"):
            data = data.to_numpy()
        if not hasattr(data, "__getitem__") or not hasattr(data, "__len__"):
            raise TypeError(f"data must be an array or a dataset, got {type(data).__name__}")
        if len(data) != count:
            raise ValueError(f"data must have the loss's {count} samples, got {len(data)}")
        self._field, self._data, self.labels = field, data, as_labels(labels, count)
        self.is_array = isinstance(data, Tensor | np.ndarray)

    def batch(self, rows: Tensor) -> tuple[Tensor, Tensor | None]:
        if isinstance(self._data, Tensor):
            values = self._data[rows].detach()
        elif isinstance(self._data, np.ndarray):
            values = torch.from_numpy(self._data[rows.numpy()])
        else:
            values = torch.stack([_sample_of(self._data[row]) for row in rows.tolist()])
        if not values.is_floating_point():
            raise TypeError(f"data must be floats, scaled to about [-1, 1], got {values.dtype}")
        values = for_field(self._field, values)
        if self.labels is None:
            return values, None
        return values, placed(self.labels[rows], values)

    def finite_batch(self, rows: Tensor) -> tuple[Tensor, Tensor | None]:
        data, labels = self.batch(rows)
        if not data.abs().max().item() < _LARGEST:
            sizes = data.reshape(len(rows), -1).abs().nan_to_num(torch.inf, torch.inf).amax(1)
            raise FloatingPointError(
                f"sample {rows[int(sizes.argmax())]} is not finite, or is huge"
            )
        return data, labels


def _sample_of(item: Any) -> Tensor:
    """A dataset's item may begin with the sample, and go on with a label."""
    if isinstance(item, Mapping):
        raise TypeError(f"data's items must be samples, or begin with one, got a dict of {[*item]}")
    is_record = isinstance(item, list) and getattr(item[0], "ndim", 0) > 0
    return torch.as_tensor(item[0] if is_record or isinstance(item, tuple) else item)
