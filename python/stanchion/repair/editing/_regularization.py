"""The default λ. It comes from the keys of fixed subjects, so it does not depend on the facts."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy import linalg

from stanchion.repair.editing._facts import Fact
from stanchion.repair.editing._locator import Locator

# kᵀC⁻¹k / λ for a typical subject. A lone edit reaches q / (1 + q) of its target in each layer.
_LEVERAGE, _CHAT_LEVERAGE = 1.3, 3
_LEVERAGE_ALONE = 6  # where no layer can make up for what those below it missed
_SUBJECTS = (
    "The Eiffel Tower, Lake Victoria, Mount Kilimanjaro, The Sydney Opera House, Buenos Aires, "
    "The Rosetta Stone, Moby-Dick, The Trans-Siberian Railway, Machu Picchu, Reykjavik, "
    "The Hubble Space Telescope, The Ming dynasty, Oxford University, The Amazon River, Apollo 11, "
    "Kuala Lumpur"
)


def default_regularization(locator: Locator, moments: Sequence[NDArray[np.float32]]) -> float:
    keys = locator.keys(Fact(name, name, "is") for name in _SUBJECTS.split(", ")).keys.mean(2)
    typical = []
    for moment, rows in zip(moments, keys.swapaxes(0, 1), strict=True):
        factor = linalg.cho_factor(moment.astype(np.float64), overwrite_a=True)
        typical.append(np.median((rows.T * linalg.cho_solve(factor, rows.T)).sum(0)))
    usual = _CHAT_LEVERAGE if locator.chat else _LEVERAGE
    leverage = usual if locator._network.is_additive else _LEVERAGE_ALONE
    return rounded(float(np.median(typical)) / leverage)


def rounded(value: float) -> float:
    """To three digits, so that it can be typed again."""
    return float(f"{value:.3g}")
