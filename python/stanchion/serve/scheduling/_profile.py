"""The step-time model, fitted to measurements."""

import warnings
from pathlib import Path

import numpy as np
from scipy import optimize

from stanchion.common.files.fields import key_of
from stanchion.common.files.tables import read_table
from stanchion.serve.scheduling._kernels import Model, Table, numbers_in, steps_from_kernels

_STEPS = ("prefill_tokens", "prefill_context", "decode_requests", "decode_context", "seconds")
_DENSE = ("layer", "tokens", "time_us")
_FEWEST_STEPS = 6
_POOR_FIT = 0.15


def fit_step(
    path: Path, model: Model, *, kv_tokens: int, slots: int, step_tokens: int
) -> tuple[tuple[float, ...], tuple[float, float]]:
    """`Hardware`'s step and experts, by relative error. Times never fall as the work grows."""
    is_dense = key_of(next(read_table(path, _STEPS, _DENSE)).fields, "time_us") is not None
    steps, share = steps_from_kernels(path, model) if is_dense else (numbers_in(path, _STEPS), 0.0)
    chunk, context, decodes, each, seconds = steps.T
    tokens, read = chunk + decodes, decodes * each
    is_possible = (
        (tokens <= step_tokens) & (decodes <= slots) & (read + context + chunk <= kv_tokens)
    )
    is_possible &= (tokens > 0) & (seconds > 0)
    pairs, experts = chunk * (context + chunk / 2), 1 - (1 - share) ** tokens
    columns = np.array([np.ones_like(tokens), tokens, read, pairs, experts])
    terms = (columns / np.maximum(seconds, 1e-300)).T
    # Mixed steps often outnumber the others, and would bend the fit for plain decoding.
    is_mixed = is_possible & (chunk > 0) & (read > 0)
    is_pure = is_possible & ~is_mixed
    if is_pure.sum() < _FEWEST_STEPS or not (chunk[is_pure].any() and read[is_pure].any()):
        raise ValueError(
            f"{path} must have at least {_FEWEST_STEPS} steps within the server's limits that only "
            f"prefill or only decode, and some of each; got {is_pure.sum()}"
        )
    a, b, c, d, e, f, h = _fit_pure_steps(terms[is_pure], tokens[is_pure])
    fitted = np.maximum(terms[:, :2] @ [a, b], terms[:, :2] @ [c, d]) + terms[:, 2:] @ [e, f, h]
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
    *step, h = (float(f"{value:.4g}") for value in (a, b, c, d, e, f, g, h))
    return tuple(step), (h, share)


def _fit_pure_steps(terms: Table, tokens: Table) -> tuple[float, ...]:
    """A line in n, and a steeper one from the best knee on. `terms` are divided by the times."""

    def fitted(knee: float) -> tuple[float, tuple[float, ...]]:
        design = np.column_stack([terms, terms[:, 0] * np.maximum(tokens - knee, 0)])
        scales = np.maximum(np.linalg.norm(design, axis=0), 1e-300)
        solution, error = optimize.nnls(design / scales, np.ones(len(design)))
        a, b, e, f, h, steeper = solution / scales
        return error, (a, b, a - steeper * knee, b + steeper, e, f, h)

    return min(map(fitted, np.geomspace(1, tokens.max(), 200)))[1]
