"""The evidences that have a closed form, or need one integral."""

from functools import cache

import numpy as np
from scipy import linalg, special

from stanchion._arrays import Floats
from stanchion.audit.evidence._design import Design, quadratic_terms, triangular
from stanchion.audit.evidence._posterior import Fit, moments
from stanchion.audit.evidence._priors import Prior

_NEGLIGIBLE = 25  # nats below the peak
_MOST_HALVINGS = 45
_MOST_NODES = 1000  # beyond these, what still changes is rounding


def linear(design: Design) -> Fit:
    log_ratio = -float(design.target @ design.target) / 2
    return Fit(
        log_ratio, lambda x: x[:, :0], design.term_fits[:, :0], np.empty(0), np.empty((0, 0))
    )


def smooth(design: Design, size: float) -> Fit:
    """Each quadratic term is Gaussian, with the mean square that routing gives it."""
    first, second = np.triu_indices(design.x.shape[1])
    scales, count = size * np.where(first == second, 1, np.sqrt(2)), len(first)
    factor = triangular(np.c_[design.root * scales, design.target], np.eye(count, count + 1))
    spread = scales[:, None] * linalg.solve_triangular(factor[:-1, :-1], np.eye(count))
    log_ratio = -(factor[-1, -1] ** 2) / 2 - np.log(abs(factor.diagonal()[:-1])).sum()
    mean = spread @ factor[:-1, -1]
    return Fit(float(log_ratio), quadratic_terms, design.term_fits, mean, spread @ spread.T)


def routed(design: Design, prior: Prior) -> Fit:
    """By the tanh-sinh rule on each piece, whose ends may be singular or hold all of its mass."""
    root, target = design.root.item(), design.target.item()
    breaks = np.unique(prior._breaks(target / root, 1 / abs(root)))[:, None]
    steps = np.arange(-900, 901) / 256
    inner, lengths = np.pi * np.sinh(steps), np.diff(breaks, axis=0)
    near = special.expit(-abs(inner))  # to the nearer end, as a share of the piece
    q = np.where(steps < 0, breaks[:-1] + lengths * near, breaks[1:] - lengths * near).ravel()
    widths = (lengths * near * (1 - near) * np.pi * np.cosh(steps) / 256).ravel()
    logs = prior._log_density(q) + np.log(widths) - (root * q - target) ** 2 / 2
    weights = special.softmax(logs)
    log_ratio = float(special.logsumexp(logs))
    return Fit(
        log_ratio, quadratic_terms, design.term_fits, *moments(q[:, None], weights), q, weights
    )


def sigmoid(design: Design, scale: float) -> Fit:
    """Given the gate's slope the model is linear, so only that slope's log is integrated."""
    x = design.x[:, 0]

    @cache
    def given(log_slope: float) -> Floats:
        """The integrand's log, δ's mean and variance, and the term's linear fit."""
        slope = np.exp(log_slope)
        found = design.fit_term(x * np.tanh(slope / 2 * x) / 2, scale)
        found[0] += np.log(2 / np.pi / scale) / 2 - slope**2 / scale / 2 + log_slope
        return found

    highest = np.log(scale * (100 + design.y @ design.y / design.noise**2)) / 2
    lowest = np.log(scale / (1 + (design.root.item() * scale) ** 2)) / 2 - _NEGLIGIBLE
    nodes, step, log_ratio = np.arange(float(np.floor(lowest)), float(highest + 1)), 1.0, np.inf
    for _ in range(_MOST_HALVINGS):
        logs, means, variances, *fits = np.array([given(node) for node in nodes]).T
        earlier, log_ratio = log_ratio, float(special.logsumexp(logs) + np.log(step))
        if abs(log_ratio - earlier) < 1e-7 or len(nodes) > _MOST_NODES:
            break
        centres, step = nodes[logs > logs.max() - _NEGLIGIBLE], step / 2
        nodes = np.unique(centres[:, None] + step * np.arange(-2, 3))
    else:
        raise FloatingPointError("the integral over the gate's slope did not converge")
    slopes, weights, z = np.exp(nodes), special.softmax(logs), np.linspace(-7, 7, 281)
    mean, covariance = moments(np.diag(means), weights)
    return Fit(
        log_ratio,
        lambda rows: rows * np.tanh(slopes / 2 * rows) / 2,
        np.array(fits),
        mean,
        covariance + np.diag(weights * variances),
        (slopes / 4 * (means + z[:, None] * np.sqrt(variances))).ravel(),
        np.outer(special.softmax(-z * z / 2), weights).ravel(),
    )
