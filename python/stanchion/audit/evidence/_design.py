"""The data, reduced to what the likelihood needs. The linear part is integrated out."""

from functools import cached_property

import numpy as np
from scipy import linalg

from stanchion._arrays import Floats

_BLOCK_ROWS = 8192


def linear_terms(x: Floats) -> Floats:
    return np.column_stack([np.ones(len(x)), x])


def quadratic_terms(x: Floats) -> Floats:
    first, second = np.triu_indices(x.shape[1])
    return x[:, first] * x[:, second]


def triangular(*blocks: Floats) -> Floats:
    """R of the stacked rows' QR factorisation."""
    return np.asarray(np.linalg.qr(np.vstack(blocks), mode="r"))


class Design:
    """The log likelihood of quadratic terms q is log_best − ‖Rq − r‖²/2.

    Models are compared with that best fit and not with the line, whose misfit can be so large that
    their differences would be lost in it. The linear terms have standard normal priors.
    """

    def __init__(self, x: Floats, y: Floats, noise: float | None) -> None:
        self.x, self.y, size = x, y, x.shape[1] + 1
        columns = size * (size + 1) // 2 + 1
        factor = np.zeros((columns, columns))
        for first in range(0, len(y), _BLOCK_ROWS):
            rows = np.s_[first : first + _BLOCK_ROWS]
            block = np.column_stack([linear_terms(x[rows]), quadratic_terms(x[rows]), y[rows]])
            factor = triangular(factor, block)
        if not np.isfinite(factor).all():
            raise ValueError("x and y are too large to square; use standardize")
        self.noise = _residual_noise(factor, len(y)) if noise is None else noise
        factor = triangular(factor / self.noise, np.eye(size, columns))
        self.linear_root = factor[:size, :size]
        self.root, self.target = factor[size:-1, size:-1], factor[size:-1, -1]
        fits = linalg.solve_triangular(self.linear_root, factor[:size, size:])
        self.term_fits, self.line = fits[:, :-1], fits[:, -1]
        self._least_misfit = factor[-1, -1] ** 2
        self.log_best = float(
            -len(y) * np.log(np.sqrt(2 * np.pi) * self.noise)
            - np.log(abs(self.linear_root.diagonal())).sum()
            - self._least_misfit / 2
        )

    def fit_term(self, term: Floats, scale: float) -> Floats:
        """For any other term, whose coefficient has the prior variance `scale`.

        Gives the log evidence less log_best, the coefficient's mean and variance, and the term's
        own linear fit.
        """
        (terms, misses), precision = self._residuals, self.noise**-2
        fit = linalg.cho_solve((self.linear_root, False), precision * (terms @ term))
        rest = term - fit @ terms
        variance = 1 / (precision * (rest @ rest) + fit @ fit + 1 / scale)
        mean = variance * (precision * (rest @ misses) + fit @ self.line)
        left, line = misses - mean * rest, self.line - mean * fit
        misfit = precision * (left @ left) + line @ line + mean**2 / scale - self._least_misfit
        return np.array([(np.log(variance / scale) - misfit) / 2, mean, variance, *fit])

    @cached_property
    def _residuals(self) -> tuple[Floats, Floats]:
        terms = np.ascontiguousarray(linear_terms(self.x).T)
        return terms, self.y - self.line @ terms


def _residual_noise(factor: Floats, rows: int) -> float:
    """Of the least-squares quadratic."""
    lengths = np.linalg.norm(factor, axis=0)
    terms, target = factor[:, :-1] / np.where(lengths, lengths, 1)[:-1], factor[:, -1]
    fit, _, rank, _ = np.linalg.lstsq(terms, target, 1e-12)
    if (miss := np.linalg.norm(terms @ fit - target)) <= 1e-12 * lengths[-1] or rows <= rank:
        raise ValueError(f"noise must be given, since a quadratic fits all {rows} points exactly")
    return float(miss / np.sqrt(rows - rank))
