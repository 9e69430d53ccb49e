"""Users' numbers as float64 arrays."""

from typing import Any

import numpy as np

from stanchion.common.statistics import Floats


def as_array(name: str, values: Any, shape: tuple[int, ...] | None = None) -> Floats:
    try:
        array = np.asarray(values, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be an array of numbers: {error}") from None
    if shape is not None and array.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, got {array.shape}")
    return array


def as_finite(name: str, values: Any, shape: tuple[int, ...] | None = None) -> Floats:
    array = as_array(name, values, shape)
    if not (is_finite := np.isfinite(array)).all():
        place = np.argwhere(~is_finite)[0].tolist()
        raise ValueError(f"{name} must be finite, got {array[tuple(place)]} at {place}")
    return array
