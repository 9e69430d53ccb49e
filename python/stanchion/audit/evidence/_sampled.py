"""Routing on several inputs, (aᵀx)(δᵀx), by sequential Monte Carlo.

Given either vector the other is Gaussian, so δ is integrated out and the moves are Gibbs steps.
"""

import numpy as np
from scipy import optimize, special

from stanchion._arrays import Floats
from stanchion.audit.evidence._design import Design, quadratic_terms
from stanchion.audit.evidence._posterior import Fit, moments

_RUNS, _PARTICLES, _MOVES = 8, 500, 3
_EFFECTIVE_SHARE = 0.8  # of the particles, after each rise in the likelihood's power


def routed(design: Design, scale: float, seed: int) -> Fit:
    sampler = _Sampler(design, scale, np.random.default_rng(seed))
    logs, gates, contrasts = map(np.array, zip(*(sampler.run() for _ in range(_RUNS)), strict=True))
    products = scale * np.einsum("rpi,rpj->rpij", gates, contrasts).reshape(
        -1, *sampler.pairs.shape[1:]
    )
    shares = special.softmax(logs)
    weights = np.repeat(shares / _PARTICLES, _PARTICLES)
    return Fit(
        float(special.logsumexp(logs) - np.log(_RUNS)),
        quadratic_terms,
        design.term_fits,
        *moments(np.einsum("kij,pij->pk", sampler.pairs, products), weights),
        (products + products.mT) / 2,
        weights,
        float(shares.std(ddof=1) * np.sqrt(_RUNS)),
    )


class _Sampler:
    """a and δ are standard normal here; the scale is in the likelihood."""

    def __init__(self, design: Design, scale: float, rng: np.random.Generator) -> None:
        self._size, self._rng = design.x.shape[1], rng
        first, second = np.triu_indices(self._size)
        self.pairs = np.zeros((len(first), self._size, self._size))
        self.pairs[range(len(first)), first, second] = self.pairs[
            range(len(first)), second, first
        ] = 1
        self._root, self._target = scale * np.tensordot(design.root, self.pairs, 1), design.target

    def run(self) -> tuple[float, Floats, Floats]:
        """The log evidence less the design's log_best, and equally weighted a and δ."""
        gates = self._rng.standard_normal((_PARTICLES, self._size))
        total, power = 0.0, 0.0
        while power < 1:
            power, logs = self._heated(gates, power)
            total += special.logsumexp(logs) - np.log(_PARTICLES)
            places = (np.arange(_PARTICLES) + self._rng.random()) / _PARTICLES
            gates = gates[special.softmax(logs).cumsum()[:-1].searchsorted(places)]
            for _ in range(_MOVES):
                gates = self._other(self._traded(gates, self._other(gates, power)), power)
        return total, gates, self._other(gates, 1.0)

    def _maps(self, vectors: Floats) -> Floats:
        """From the other vector to Rq."""
        return np.tensordot(vectors, self._root, (1, 1))

    def _heated(self, gates: Floats, power: float) -> tuple[float, Floats]:
        """The next power, and the particles' log weights for it."""
        axes, sizes, _ = np.linalg.svd(self._maps(gates), full_matrices=False)
        parts = self._target @ axes
        beyond = ((self._target - (axes @ parts[..., None])[..., 0]) ** 2).sum(1)

        def evidence(power: float) -> Floats:
            terms = power * parts**2 / (1 + power * sizes**2) + np.log1p(power * sizes**2)
            return np.asarray(-(terms.sum(1) + power * beyond) / 2)

        def surplus(log_rise: float) -> float:
            weights = special.softmax(evidence(power + np.exp(log_rise)) - now)
            return float(1 / (weights @ weights) - _EFFECTIVE_SHARE * _PARTICLES)

        now, most = evidence(power), np.log1p(-power)
        if surplus(most) >= 0:
            return 1.0, evidence(1.0) - now
        following = power + np.exp(optimize.brentq(surplus, -200, most, xtol=0.02))
        if following == power:
            raise FloatingPointError("noise is too small beside y for float64")
        return following, evidence(following) - now

    def _other(self, vectors: Floats, power: float) -> Floats:
        maps = self._maps(vectors)
        precision, pulls = power * maps.mT @ maps + np.eye(self._size), self._target @ maps
        noise = np.linalg.cholesky(precision) @ self._rng.standard_normal((*pulls.shape, 1))
        return np.asarray(np.linalg.solve(precision, power * pulls[..., None] + noise)[..., 0])

    def _traded(self, gates: Floats, contrasts: Floats) -> Floats:
        """δ after Metropolis steps along (ca, δ/c), which the likelihood cannot tell apart."""
        first, second = (gates**2).sum(1), (contrasts**2).sum(1)
        factors = np.ones(_PARTICLES)
        for jump in (3.0, 1.0, 0.3):
            tried = factors * np.exp(jump * self._rng.standard_normal(_PARTICLES))
            old, new = (first * c**2 + second / c**2 for c in (factors, tried))
            factors = np.where(
                new - old < 2 * self._rng.exponential(size=_PARTICLES), tried, factors
            )
        return contrasts / factors[:, None]
