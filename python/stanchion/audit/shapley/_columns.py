"""Users' arrays and data frames as one float matrix, in which a category is its level's number."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from stanchion._arrays import Floats, Labels, as_array

Rows = Any  # a two-dimensional array or a pandas data frame
Function = Callable[[Rows], Any]

CELLS_AT_ONCE = 2**21


class UnknownLevel(ValueError):
    pass


@dataclass(frozen=True)
class Columns:
    names: list[Any]
    dtypes: list[Any] | None  # None for arrays
    levels: dict[int, list[Any]]
    array_dtype: str = "float64"

    @classmethod
    def of(cls, tables: dict[str, Rows], categorical: Sequence[Any]) -> Self:
        """The first table gives the names, the background the types, and all of them levels."""
        (name, first), *others = ((name, _table(name, rows)) for name, rows in tables.items())
        is_frame = hasattr(first, "columns")
        names = list(first.columns if is_frame else range(first.shape[1]))
        if len(set(names)) < len(names):
            raise ValueError(f"{name} must name each column once, got {names}")
        if isinstance(categorical, str) or not set(categorical) <= set(names):
            raise ValueError(f"categorical must be a list from {names}, got {categorical!r}")
        plain = cls(names, list(first.dtypes) if is_frame else None, {})
        parts = {name: first} | {other: plain._aligned(other, rows) for other, rows in others}
        # A row that was typed by hand has types by accident, such as object for a None.
        known, levels = parts.pop("background"), {}
        for k, column in enumerate(names):
            kind = known[column].dtype.kind if is_frame else "f"
            if kind in "mMc":
                raise TypeError(f"column {column!r} must hold real numbers or categories")
            if column in categorical or kind not in "iuf":
                is_listed = is_frame and known[column].dtype == "category"
                listed = known[column].cat.categories.tolist() if is_listed else []
                seen = (level for part in (known, *parts.values()) for level in _present(part, k))
                levels[k] = [*dict.fromkeys([*listed, *seen])]
        if is_frame:
            columns = zip(known.dtypes, *(part.dtypes for part in parts.values()), strict=True)
            return cls(
                names, [_widest(getattr(d, "subtype", d), rest) for d, *rest in columns], levels
            )
        given = [getattr(rows, "dtype", None) for rows in tables.values()]
        dtype = _widest(getattr(tables["background"], "dtype", None), given)
        is_kept = isinstance(dtype, np.dtype) and dtype.kind in "iuf"
        return cls(names, None, levels, str(dtype) if is_kept else "float64")

    def with_levels_of(self, name: str, rows: Rows) -> Self:
        """With any new levels after the known ones."""
        table = self._aligned(name, rows)
        levels = {
            k: [*dict.fromkeys([*own, *_present(table, k)])] for k, own in self.levels.items()
        }
        return replace(self, levels=levels)

    def is_typed_alike(self, rows: Rows) -> bool:
        """Whether f may be given this frame as it is."""
        if self.dtypes is None or rows.columns.tolist() != self.names:
            return False
        return all(
            own == other and (own != "category" or own.categories.equals(other.categories))
            for own, other in zip(self.dtypes, rows.dtypes, strict=True)
        )

    @cached_property
    def is_category(self) -> Labels:
        return np.isin(np.arange(len(self.names)), list(self.levels))

    def encode(self, name: str, rows: Rows) -> Floats:
        """Missing values become NaN."""
        table = self._aligned(name, rows)
        if not self.levels:
            is_array = self.dtypes is None
            matrix: Floats = table if is_array else table.to_numpy(float, na_value=np.nan)
        else:
            cells = table if self.dtypes is None else table.to_numpy(object, na_value=np.nan)
            matrix = np.empty(cells.shape)
            matrix[:, ~self.is_category] = as_array(name, cells[:, ~self.is_category])
            for k, codes in self._codes.items():
                try:
                    matrix[:, k] = [codes[x] if x == x else np.nan for x in cells[:, k].tolist()]
                except KeyError as error:
                    raise UnknownLevel(
                        f"{name} has the unknown category {error} in column {self.names[k]!r}"
                    ) from None
        if np.isinf(matrix).any():
            column = self.names[np.isinf(matrix).any(0).argmax()]
            raise ValueError(f"{name} must be finite or missing, got inf in column {column!r}")
        return matrix

    def decode(self, matrix: Floats) -> Rows:
        if self.dtypes is None:
            rows = matrix.copy()  # f may write to its input
            for k, levels in self.levels.items():
                rows[:, k] = np.array([*levels, np.nan])[_positions(matrix[:, k])]
            is_exact = self.array_dtype[0] == "f" or _fits(rows, self.array_dtype)
            return rows.astype(self.array_dtype, copy=False) if is_exact else rows
        import pandas

        columns = {name: self._column(k, matrix[:, k]) for k, name in enumerate(self.names)}
        return pandas.DataFrame(columns, copy=True)

    def predict(self, f: Function, matrix: Floats) -> Floats:
        step = max(1, CELLS_AT_ONCE // len(self.names))
        parts = (matrix[first : first + step] for first in range(0, len(matrix), step))
        return np.concatenate([outputs_of(f, self.decode(part)) for part in parts])

    def to_json(self) -> dict[str, Any]:
        dtypes = self.dtypes and [
            [dtype.categories.tolist(), dtype.ordered] if dtype == "category" else str(dtype)
            for dtype in self.dtypes
        ]
        for value in (*self.names, *(x for levels in self.levels.values() for x in levels)):
            if not isinstance(value, str | int | float):
                raise TypeError(f"saved names and categories must be text or numbers: {value!r}")
        return {
            "names": self.names,
            "array_dtype": self.array_dtype,
            "dtypes": dtypes,
            "levels": list(self.levels.items()),
        }

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Self:
        if dtypes := saved["dtypes"]:
            from pandas import CategoricalDtype
            from pandas.api.types import pandas_dtype

            dtypes = [
                pandas_dtype(d) if isinstance(d, str) else CategoricalDtype(*d) for d in dtypes
            ]
        return cls(saved["names"], dtypes, dict(saved["levels"]), saved["array_dtype"])

    @cached_property
    def _codes(self) -> dict[int, dict[Any, int]]:
        return {k: {x: n for n, x in enumerate(levels)} for k, levels in self.levels.items()}

    def _aligned(self, name: str, rows: Rows) -> Rows:
        table = _table(name, rows)
        if hasattr(table, "columns") != (self.dtypes is not None):
            kind = "an array" if self.dtypes is None else "a data frame"
            raise TypeError(f"{name} must be {kind} like the other rows, got {type(rows).__name__}")
        if table.shape[1] != len(self.names):
            raise ValueError(f"{name} must have {len(self.names)} columns, got {table.shape[1]}")
        if self.dtypes is None or table.columns.tolist() == self.names:
            return table
        if missing := [column for column in self.names if column not in table]:
            raise ValueError(f"{name} lacks the column {missing[0]!r}")
        return table[self.names]

    def _column(self, k: int, values: Floats) -> Any:
        """In the user's type, unless that would lose something, as for the mean of integers."""
        import pandas

        dtype, is_missing = (self.dtypes or [])[k], np.isnan(values)
        has_no_gap = isinstance(dtype, np.dtype) and dtype.kind in "iub"
        if k not in self.levels:
            if dtype.kind == "f":
                return pandas.array(values, dtype)
            present = values if has_no_gap else values[~is_missing]
            fits = _fits(present, str(dtype).lower().split("[")[0])
            return pandas.array(values, dtype) if fits else values
        levels = self.levels[k]
        if dtype == "category":
            new = [level for level in levels if level not in dtype.categories]
            dtype = pandas.CategoricalDtype([*dtype.categories, *new], dtype.ordered)
        elif has_no_gap and is_missing.any():
            dtype = np.dtype(object if dtype.kind == "b" else float)
        taken = pandas.array(levels, dtype).take(_positions(values), allow_fill=True)
        return pandas.Series(taken, dtype=dtype)


def outputs_of(f: Function, rows: Rows) -> Floats:
    outputs = as_array("what f returns", f(rows))
    if outputs.shape not in ((len(rows),), (len(rows), 1)):
        raise ValueError(
            f"f must return one number for each of {len(rows)} rows, got shape {outputs.shape}; "
            "of several classes, pick one"
        )
    if not np.isfinite(outputs).all():
        raise FloatingPointError("f must return finite numbers, on mixtures of rows too")
    return outputs.reshape(-1)


def _table(name: str, rows: Rows) -> Rows:
    if type(rows).__name__ == "Series":
        raise TypeError(f"{name} must be a data frame, such as frame.iloc[[0]], got a Series")
    try:
        table = rows if hasattr(rows, "iloc") else np.atleast_2d(as_array(name, rows))
    except TypeError as error:
        raise TypeError(f"{error}; text needs a data frame") from None
    if table.ndim != 2 or 0 in table.shape:
        raise ValueError(f"{name} must have rows and columns, got shape {table.shape}")
    return table


def _present(table: Rows, k: int) -> list[Any]:
    if isinstance(table, np.ndarray):
        return [*np.unique(table[~np.isnan(table[:, k]), k]).tolist()]
    listed = table.iloc[:, k].dropna().unique()
    return [level.item() if isinstance(level, np.generic) else level for level in listed]


def _fits(values: Floats, integers: str) -> bool:
    with np.errstate(invalid="ignore"):
        return np.array_equal(values.astype(integers), values)


def _widest(dtype: Any, others: list[Any]) -> Any:
    """A narrow background must not round the rows, or f would be explained somewhere else."""
    floats = [each for each in (dtype, *others) if isinstance(each, np.dtype) and each.kind == "f"]
    return np.result_type(*floats) if floats and floats[0] is dtype else dtype


def _positions(codes: Floats) -> Any:
    return np.nan_to_num(codes, nan=-1).astype(np.intp)
