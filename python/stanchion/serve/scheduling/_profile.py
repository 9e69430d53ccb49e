"""The step-time model, fitted to measurements."""

import warnings
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scipy import optimize

from stanchion._options import check_integer
from stanchion.common.files.fields import count_of, key_of, number_of, text_of
from stanchion.common.files.tables import read_table

Table = NDArray[np.float64]

_STEPS = ("prefill_tokens", "prefill_context", "decode_requests", "decode_context", "seconds")
_DENSE = ("layer", "tokens", "time_us")
_FEWEST_STEPS = 6
_POOR_FIT = 0.15


def fit_step(
    path: Path, layers: int | None, *, kv_tokens: int, slots: int, step_tokens: int
) -> tuple[float, ...]:
    """Minimises the relative error, with times that never fall as the work grows."""
    is_dense = key_of(next(read_table(path, _STEPS, _DENSE)).fields, "time_us") is not None
    if is_dense and layers is None:
        raise ValueError(f"{path} times single kernels, so the model's layers must be given")
    steps = (
        _from_kernels(path, check_integer("layers", layers, 1))
        if is_dense
        else _numbers(path, _STEPS)
    )
    chunk, context, decodes, each, seconds = steps.T
    tokens, read = chunk + decodes, decodes * each
    is_possible = (
        (tokens <= step_tokens) & (decodes <= slots) & (read + context + chunk <= kv_tokens)
    )
    is_possible &= (tokens > 0) & (seconds > 0)
    columns = np.array([np.ones_like(tokens), tokens, read, chunk * (context + chunk / 2)])
    terms = (columns / np.maximum(seconds, 1e-300)).T
    # Mixed steps often outnumber the others, and would bend the fit for plain decoding.
    is_mixed = is_possible & (chunk > 0) & (read > 0)
    is_pure = is_possible & ~is_mixed
    if is_pure.sum() < _FEWEST_STEPS or not (chunk[is_pure].any() and read[is_pure].any()):
        raise ValueError(
            f"{path} must have at least {_FEWEST_STEPS} steps within the server's limits that only "
            f"prefill or only decode, and some of each; got {is_pure.sum()}"
        )
    a, b, c, d, e, f = _fit_pure_steps(terms[is_pure], tokens[is_pure])
    fitted = np.maximum(terms[:, :2] @ [a, b], terms[:, :2] @ [c, d]) + terms[:, 2:] @ [e, f]
    reads, misses = terms[is_mixed, 2], 1 - fitted[is_mixed]
    g = max(0, reads @ misses / (reads @ reads)) if is_mixed.any() else 0
    error = np.abs(fitted + g * terms[:, 2] * is_mixed - 1)[is_possible].mean()
    if not is_dense and (left_out := np.sum(~is_possible)):
        message = (
            f"{left_out:,} of the steps are empty or past the server's limits, and are left out"
        )
        warnings.warn(f"{message}. Is decode_context per request?", stacklevel=3)
    if not is_dense and error > _POOR_FIT:
        warnings.warn(f"the fit misses the steps' times by {error:.0%} on average", stacklevel=3)
    return tuple(float(f"{value:.4g}") for value in (a, b, c, d, e, f, g))


def _fit_pure_steps(terms: Table, tokens: Table) -> tuple[float, ...]:
    """A line in n, and a steeper one from the best knee on. `terms` are divided by the times."""

    def fitted(knee: float) -> tuple[float, tuple[float, ...]]:
        design = np.column_stack([terms, terms[:, 0] * np.maximum(tokens - knee, 0)])
        scales = np.maximum(np.linalg.norm(design, axis=0), 1e-300)
        solution, error = optimize.nnls(design / scales, np.ones(len(design)))
        a, b, e, f, steeper = solution / scales
        return error, (a, b, a - steeper * knee, b + steeper, e, f)

    return min(map(fitted, np.geomspace(1, tokens.max(), 200)))[1]


def _from_kernels(path: Path, layers: int) -> Table:
    """Whole steps, as sums of the kernels' times."""

    def beside(name: str) -> Path:
        before, found, after = path.name.rpartition("dense")
        if not found:
            raise ValueError(
                f"{path} must have 'dense' in its name, for its companions to be found"
            )
        return path.with_name(before + name + after)

    def totals(file: Path, size: str, calls: dict[str | None, int], usual: int) -> Table:
        names = (text_of(row, "layer") for _, row in read_table(file, ["layer"]))
        sums: Counter[float] = Counter()
        for name, (count, time) in zip(names, _numbers(file, [size, "time_us"]), strict=True):
            sums[count] += time * calls.get(name, usual)
        return np.array(sorted(sums.items())).T

    dense = totals(
        path, "tokens", {"embedding": 1, "final_layernorm": 1, "layernorm": 2 * layers}, layers
    )
    heads = totals(beside("per_sequence"), "sequences", {}, 1)
    steps = _numbers(
        beside("attention"), ["prefill_chunk", "kv_prefill", "n_decode", "kv_decode", "time_us"]
    )
    chunk, _, decodes, _, attention = steps.T
    rest = np.interp(chunk + decodes, *dense) + np.interp(decodes + (chunk > 0), *heads)
    steps[:, 4] = (layers * attention + rest) / 1e6
    return steps


def _numbers(path: Path, names: Sequence[str]) -> Table:
    rows = []
    for place, fields in read_table(path, names):
        try:
            row = {name: count_of(fields, name) for name in names[:-1]}
            row[names[-1]] = number_of(fields, names[-1])
            for name in (names[-1], *(["decode_context"] if row.get("decode_requests") else [])):
                if row[name] is None:
                    raise ValueError(f"{name} is missing")
            rows.append([value or 0.0 for value in row.values()])
            if min(rows[-1]) < 0:
                raise ValueError(f"{names[int(np.argmin(rows[-1]))]} must not be negative")
        except ValueError as error:
            raise ValueError(f"{path}, {place}: {error}") from None
    return np.array(rows)
