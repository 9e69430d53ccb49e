"""A population's mean preference, from anonymous choices and the time that each took."""

from stanchion.train.preferences._diffusion import simulate, weight
from stanchion.train.preferences._estimate import Group, Preference, estimate
from stanchion.train.preferences._loss import reward_loss
from stanchion.train.preferences._table import Choices
from stanchion.train.preferences._timing import Timing, fit_timing

__all__ = [
    "Choices",
    "Group",
    "Preference",
    "Timing",
    "estimate",
    "fit_timing",
    "reward_loss",
    "simulate",
    "weight",
]
