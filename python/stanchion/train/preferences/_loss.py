"""A reward model's loss. It uses its arguments' own methods, so torch is not imported."""

from typing import TYPE_CHECKING, Any

import numpy as np

from stanchion._options import check_number
from stanchion.train.preferences._diffusion import weight_of
from stanchion.train.preferences._inputs import finite, positive

if TYPE_CHECKING:
    from torch import Tensor


def reward_loss(
    chosen: "Tensor",
    rejected: "Tensor",
    times: Any,
    *,
    boundary: float,
    delay: float = 0.0,
    min_time: float = 0.0,
) -> "Tensor":
    """The mean of (chosen − rejected − w(time − delay))², over clicks of `min_time` or more.

    At its minimum, the difference of two rewards is the population's mean preference.

    Args:
        chosen, rejected: The model's reward for each pair's two options, of shape (n,) or (n, 1).
        boundary, delay, min_time: From `fit_timing`, on all of the data.
    """
    size = check_number("boundary", boundary, "(0, inf)")
    pause = check_number("delay", delay, "[0, inf)")
    times = (finite if min_time else positive)("times", times).ravel()
    for name, rewards in {"chosen": chosen, "rejected": rejected}.items():
        if not hasattr(rewards, "new_tensor"):
            raise TypeError(f"{name} must be a tensor, got {type(rewards).__name__}")
        if rewards.shape not in (times.shape, (*times.shape, 1)) or not times.size:
            raise ValueError(
                f"{name} must have a reward for each time, {len(times)}, got shape "
                f"{tuple(rewards.shape)}"
            )
    rows = np.flatnonzero(times >= check_number("min_time", min_time, "[0, inf)"))
    if (times[rows] <= pause).any():
        raise ValueError(f"times must exceed the delay of {pause:g}, got {times[rows].min():g}")
    first, second = (
        r.ravel() if r.element_size() > 2 else r.ravel().float() for r in (chosen, rejected)
    )
    gaps = (first - second)[rows]
    misses = gaps - gaps.new_tensor(weight_of(times[rows] - pause, size))
    return misses.square().sum() / max(len(rows), 1)
