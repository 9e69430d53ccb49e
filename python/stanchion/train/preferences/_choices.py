"""The Bradley-Terry fit, which sees the choices alone."""

import warnings

import numpy as np
import sklearn
from scipy import linalg, special
from sklearn.linear_model import LogisticRegression

from stanchion._arrays import Floats

_FLAT = 1e-4  # the chance of the other choice, for the rows that a direction concerns
_FIRST_ROWS = 20_000  # give a start, from which all rows need only two steps


def bradley_terry(signed: Floats) -> Floats:
    """The θ that maximises ∏ σ(row·θ), or NaN if there is none. The rows are overwritten."""
    lengths = np.sqrt(np.einsum("ij,ij->j", signed, signed) / len(signed))
    signed /= lengths
    if len(signed) == 1 or (len(lengths) == 1 and not np.ptp(np.abs(signed))):
        odds = special.logit(np.mean(signed > 0))
        return np.asarray((odds if np.isfinite(odds) else np.nan) / lengths)
    signed[::2] *= -1  # with their labels, so that there are two classes even if all chose alike
    labels, step = np.resize([False, True], len(signed)), len(signed) // _FIRST_ROWS | 1
    model = LogisticRegression(C=np.inf, fit_intercept=False, solver="newton-cholesky", tol=1e-7)
    # It would warn of separation. If some rows cannot be separated, neither can all.
    with warnings.catch_warnings(action="ignore"), sklearn.config_context(assume_finite=True):
        some = signed[::step]
        model.warm_start = step > 1 and _is_bounded(some, model.fit(some, labels[::step]).coef_[0])
        found = model.fit(signed, labels).coef_[0]
    return np.asarray(
        found / lengths * (1 if model.warm_start or _is_bounded(signed, found) else np.nan)
    )


def _is_bounded(rows: Floats, found: Floats) -> bool:
    """Along a direction that separates the choices, the likelihood has lost its curvature."""
    chances = special.expit(rows @ found)
    curvature = (rows.T * (chances * (1 - chances))) @ rows
    return bool(linalg.eigvalsh(curvature - _FLAT * rows.T @ rows)[0] > 0)
