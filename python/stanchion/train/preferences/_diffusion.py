"""Brownian motion with drift, stopped at ±b: its density, its weight, and exact samples.

Times u are in units of b². Each series has a form for short times, and one for long times.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import special

from stanchion._arrays import Floats
from stanchion._options import check_integer, check_number
from stanchion.train.preferences._inputs import finite, positive

_SWITCH = 0.64  # on either side, the fifth term is below float64's precision
_SLOWEST = np.pi**2 / 8  # the rate at which the density decays without drift


def weight(times: Any, *, boundary: float) -> Floats:
    """w(t), such that the mean of choice · w(time) is a labeller's drift, whatever that is.

    >>> weight([0.1, 1.0], boundary=1).round(6)
    array([9.      , 0.155195])
    """
    size = check_number("boundary", boundary, "(0, inf)")
    return weight_of(positive("times", times).ravel(), size).reshape(np.shape(times))


def weight_of(times: Floats, boundary: float) -> Floats:
    u = times / boundary**2
    weights, is_short = np.empty_like(u), u < _SWITCH
    short, long = u[is_short], u[~is_short]
    _, b, c, d = terms = _terms(0.5 / short)
    weights[is_short] = ((1 + 9 * b + 25 * c + 49 * d) / short - (1 + b + c + d)) / _sum(terms)
    first = np.exp(-3 * _SLOWEST * long)
    numerator = 1 - 4 * np.exp(-12 * _SLOWEST * long) + 9 * np.exp(-32 * _SLOWEST * long)
    weights[~is_short] = 2 * np.pi * first * numerator / _sum(_terms(_SLOWEST * long))
    return weights / boundary


def log_density(u: Floats) -> Floats:
    """Of the time at which motion without drift first reaches ±1."""
    rate = _rate(u)
    scale = np.where(u < _SWITCH, np.log(2 / np.pi / u**3) / 2, np.log(np.pi / 2))
    return np.asarray(scale - rate + np.log(_sum(_terms(rate))))


def simulate(
    drifts: Any, *, boundary: float, delay: float = 0.0, seed: int = 0
) -> tuple[NDArray[np.int64], Floats]:
    """A choice of ±1 and its time for each drift, drawn by rejection and with no time steps."""
    size = check_number("boundary", boundary, "(0, inf)")
    pause = check_number("delay", delay, "[0, inf)")
    # Not the seed's own stream, from which the drifts may have been drawn.
    rng = np.random.default_rng(check_integer("seed", seed, 0)).spawn(1)[0]
    pulls = size * finite("drifts", drifts).ravel()
    choices = np.where(rng.random(len(pulls)) < special.expit(2 * pulls), 1, -1)

    def propose(speeds: Floats) -> tuple[Floats, Floats]:
        u = _from_first_term(speeds, rng)
        return u, _sum(_terms(_rate(u)))

    times = pause + size**2 * _by_rejection(propose, np.abs(pulls), rng)
    return choices.reshape(np.shape(drifts)), times.reshape(np.shape(drifts))


def _rate(u: Floats) -> Floats:
    return np.where(u < _SWITCH, 0.5 / u, _SLOWEST * u)


def _terms(rate: Floats) -> tuple[Any, ...]:
    """exp(−((2k + 1)² − 1)·rate), for k from 0 to 3."""
    second = np.exp(-8 * np.minimum(rate, 10))  # later ones would be slow subnormal numbers
    third = second * second * second
    return 1.0, second, third, third * third


def _sum(terms: tuple[Any, ...]) -> Floats:
    return np.asarray(terms[0] - 3 * terms[1] + 5 * terms[2] - 7 * terms[3])


def _by_rejection(propose: Any, speeds: Floats, rng: np.random.Generator) -> Floats:
    """`propose` gives a time for each speed, and the chance of keeping it."""
    u, waiting = np.empty_like(speeds), np.arange(len(speeds))
    while len(waiting):
        u[waiting], chances = propose(speeds[waiting])
        waiting = waiting[rng.random(len(waiting)) >= chances]
    return u


def _from_first_term(speeds: Floats, rng: np.random.Generator) -> Floats:
    """It bounds the density: an inverse Gaussian below the switch, and an exponential above."""
    rate, root = _SLOWEST + speeds**2 / 2, _SWITCH**0.5
    long_mass = np.log(np.pi / 2 / rate) - _SWITCH * rate
    short_mass = np.log(2) + np.logaddexp(
        special.log_ndtr(root * speeds - 1 / root) - speeds,
        special.log_ndtr(-root * speeds - 1 / root) + speeds,
    )

    def propose_short(speeds: Floats) -> tuple[Floats, Floats]:
        is_fast = speeds * _SWITCH >= 1
        u = rng.standard_normal(len(speeds)) ** -2
        u[is_fast] = rng.wald(1 / speeds[is_fast], 1)
        return u, np.where(u < _SWITCH, np.where(is_fast, 1, np.exp(-(speeds**2) * u / 2)), 0)

    u = _SWITCH + rng.standard_exponential(len(speeds)) / rate
    is_short = rng.random(len(speeds)) < special.expit(short_mass - long_mass)
    u[is_short] = _by_rejection(propose_short, speeds[is_short], rng)
    return u
