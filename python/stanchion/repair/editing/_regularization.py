"""The default λ. It comes from the keys of fixed subjects, so it does not depend on the facts."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy import linalg

from stanchion._options import check_number
from stanchion.repair.editing._facts import Fact
from stanchion.repair.editing._locator import Locator

# kᵀC⁻¹k / λ for a typical subject. A lone edit reaches q / (1 + q) of its target in each layer.
_LEVERAGE = 2.0
_SUBJECTS = (
    "The Eiffel Tower, Lake Victoria, Mount Kilimanjaro, The Sydney Opera House, Buenos Aires, "
    "The Rosetta Stone, Moby-Dick, The Trans-Siberian Railway, Machu Picchu, Reykjavik, "
    "The Hubble Space Telescope, The Ming dynasty, Oxford University, The Amazon River, Apollo 11, "
    "Kuala Lumpur"
)


def derive(locator: Locator, moments: Sequence[NDArray[np.float32]]) -> tuple[float, ...]:
    keys = locator.keys(Fact(name, name, "is") for name in _SUBJECTS.split(", ")).vectors
    found = []
    for moment, rows in zip(moments, keys.swapaxes(0, 1), strict=True):
        factor = linalg.cho_factor(moment.astype(np.float64), overwrite_a=True)
        leverages = (rows.T * linalg.cho_solve(factor, rows.T)).sum(0)
        # Three digits, so that it can be typed again and rounding does not change it.
        found.append(float(f"{np.median(leverages) / _LEVERAGE:.3g}"))
    return tuple(found)


def per_layer(regularization: float | Sequence[float], layers: int) -> tuple[float, ...]:
    is_many = isinstance(regularization, Sequence | np.ndarray)
    values = list(regularization) if is_many else [regularization]  # type: ignore[arg-type]
    if len(values) not in (1, layers):
        raise ValueError(f"regularization must be one number, or {layers}, got {len(values)}")
    checked = tuple(check_number("regularization", value, "(0, inf)") for value in values)
    return checked * (layers // len(checked))
