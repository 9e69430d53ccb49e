"""Choices, times, features and labels as arrays, and what can be wrong with them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import linalg

from stanchion._arrays import Floats, as_floats

LONGEST_MEDIAN = 200  # seconds. Times in milliseconds lie above it, and single decisions below.
_COLLINEAR = 1e-6  # of a column's length. Less than this is the rounding of a saved table.


def finite(name: str, values: Any) -> Floats:
    if isinstance(values, list | tuple) or hasattr(values, "iloc"):
        try:
            values = np.asarray(values, dtype=np.float64)
        except (TypeError, ValueError) as error:
            raise TypeError(f"{name} must hold numbers: {error}") from None
    array = as_floats(name, values).astype(np.float64, copy=False)
    _require(name, "be finite", array, np.isfinite(array))
    return array


def positive(name: str, values: Any) -> Floats:
    array = finite(name, values)
    _require(name, "be positive", array, array > 0)
    return array


def as_seconds(times: Any, min_time: float | None) -> Floats:
    if getattr(getattr(times, "dtype", None), "kind", None) == "m":
        times = np.asarray(times) / np.timedelta64(1, "s")
    seconds = finite("times", times)
    if not min_time:
        _require("times", "be positive, or left out with min_time", seconds, seconds > 0)
    if seconds.ndim != 1 or not seconds.size:
        raise ValueError(f"times must be a list of seconds, got shape {seconds.shape}")
    if np.mean(seconds > LONGEST_MEDIAN) > 0.5:
        raise ValueError(
            f"times must be in seconds, but look like milliseconds: their median is "
            f"{np.median(seconds):g}"
        )
    return seconds


def as_signs(choices: Any, count: int) -> Floats:
    values = finite("choices", choices)
    if values.shape != (count,):
        raise ValueError(f"choices must be one for each time, {count}, got shape {values.shape}")
    other = -1 if (values == -1).any() else 0
    rule = "be all ±1, all 0 or 1, or booleans (leave out ties)"
    _require("choices", rule, values, (values == 1) | (values == other))
    return np.where(values == 1, 1.0, -1.0)


def as_features(features: Any, count: int) -> tuple[Floats, list[str]]:
    """A column each, and their names in messages."""
    if isinstance(features, dict):
        columns = [finite(f"features[{name!r}]", values) for name, values in features.items()]
        if len(shapes := {column.shape for column in columns}) != 1:
            raise ValueError(f"features must be columns of one length, got shapes {shapes}")
        matrix = np.column_stack(columns)
    else:
        matrix = finite("features", features)
        matrix = matrix[:, None] if matrix.ndim == 1 else matrix
    if matrix.ndim != 2 or len(matrix) != count or not matrix.size:
        raise ValueError(f"features must have a row for each time, {count}, got {matrix.shape}")
    names = features if isinstance(features, dict) else getattr(features, "columns", None)
    numbered = (f"column {k}" for k in range(matrix.shape[1]))
    return matrix, list(numbered if names is None else map(repr, names))


def as_codes(name: str, labels: Any, count: int) -> tuple[list[Any], NDArray[np.intp]]:
    """The distinct labels, in the order of their first rows, and each row's number among them."""
    rows = labels.tolist() if hasattr(labels, "tolist") else list(labels)
    if len(rows) != count:
        raise ValueError(f"{name} must be one for each time, {count}, got {len(rows)}")
    numbers: dict[Any, int] = {}
    codes = np.fromiter((numbers.setdefault(row, len(numbers)) for row in rows), np.intp, count)
    if any(label is None or (label != label) is not False for label in numbers):
        raise ValueError(f"{name} must have no missing value")
    return list(numbers), codes


def dependence(gram: Floats, names: list[str]) -> str | None:
    """Which feature adds nothing to the earlier ones, in words, from their inner products."""
    if not (lengths := gram.diagonal() ** 0.5).all():
        return f"{names[lengths.argmin()]} is 0 in every row"
    cosines = gram / lengths / lengths[:, None]
    factor, failed_at = linalg.lapack.dpotrf(cosines)
    rests = factor.diagonal()[: failed_at - 1 if failed_at else None]
    column = int(np.argmax(np.append(rests, 0) < _COLLINEAR))
    if column == len(names):
        return None
    mix = np.abs(linalg.solve(cosines[:column, :column], cosines[:column, column]))
    others = ", ".join(names[k] for k in np.flatnonzero(mix > 1e-3 * mix.max()))
    return f"{names[column]} follows from {others}"


def _require(name: str, rule: str, values: Floats, is_right: Any) -> None:
    if not is_right.all():
        place = np.unravel_index(is_right.argmin(), values.shape)
        where = f" at row {place[0]}" if place else ""
        raise ValueError(f"{name} must {rule}, got {values[place]:g}{where}")
