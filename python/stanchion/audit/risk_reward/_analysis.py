"""The whole analysis: people and models apart, and every rater alone."""

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from stanchion._options import check_integer, check_number
from stanchion.audit.risk_reward._agreement import Agreement, agreement
from stanchion.audit.risk_reward._frontier import Catalogue, Frontier
from stanchion.audit.risk_reward._plot import draw_frontiers
from stanchion.audit.risk_reward._ratings import KINDS, Rating
from stanchion.audit.risk_reward._tasks import Task, Weighting, filled, index_of, weights_of
from stanchion.audit.risk_reward._usage import Usage
from stanchion.common.statistics import Floats

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_AXES = ("reward", "risk")


@dataclass(frozen=True)
class Rater:
    kind: str
    ratings: int
    unscored: int  # ratings that lack the reward or the risk
    frontier: Frontier


@dataclass(frozen=True)
class Analysis:
    panels: dict[str, Frontier]  # "human" and "model", as far as there are such raters
    raters: dict[str, Rater]
    # For "reward" and "risk": within each panel, and under "between" of the two panels' means.
    agreement: dict[str, dict[str, Agreement]]
    imputed_weights: int
    unmatched_usage: float | None

    def plot(self) -> "Figure":
        """For each panel, the occupations' frontier and the tasks around the sweet spot."""
        return draw_frontiers(self.panels)


def analyze(
    tasks: Sequence[Task],
    ratings: Iterable[Rating],
    *,
    usage: Usage | None = None,
    weights: Weighting = "importance",
    risk_weight: float = 1.0,
    resamples: int = 1000,
    seed: int = 0,
) -> Analysis:
    """Occupations' scores, bands and jaggedness. Ratings of other tasks only get a warning.

    Args:
        weights: Of an occupation's tasks: O*NET's "importance", "type" (2 for core tasks and 1 for
            supplemental ones) or "equal".
        risk_weight: The λ of the net score, reward − λ · risk.
    """
    index, stated = index_of(tasks), weights_of(tasks, weights)
    shares = np.array([usage.by_task.get(key, np.nan) for key in index]) if usage else None
    catalogue = Catalogue(tasks, filled(tasks, stated), shares)
    options = (
        check_number("risk_weight", risk_weight, "[0, inf)"),
        check_integer("resamples", resamples, 0),
        check_integer("seed", seed, 0),
    )
    kinds, levels, given = _by_rater(ratings, index)
    raters = {
        name: Rater(
            kinds[name],
            len(given[name]),
            int(np.isnan(own[:, [*given[name]]]).any(0).sum()),
            catalogue.frontier(own[:, None], *options),
        )
        for name, own in levels.items()
    }
    stacks = {
        kind: np.stack([levels[name] for name in levels if kinds[name] == kind], axis=1)
        for kind in KINDS
        if kind in kinds.values()
    }
    panels = {kind: catalogue.frontier(stack, *options) for kind, stack in stacks.items()}
    if not any(panel.tasks for panel in panels.values()):
        raise ValueError("no task has both a reward and a risk")
    agreements = {
        kind: dict(zip(_AXES, map(agreement, s), strict=True)) for kind, s in stacks.items()
    }
    if len(stacks) > 1:
        means = [np.ma.masked_invalid(stack).mean(1).filled(np.nan) for stack in stacks.values()]
        rounded = np.floor(np.stack(means, axis=1) + 0.5)
        agreements["between"] = dict(zip(_AXES, map(agreement, rounded), strict=True))
    unmatched = None if usage is None else usage.unmatched
    return Analysis(panels, raters, agreements, stated.count(None), unmatched)


def _by_rater(
    ratings: Iterable[Rating], index: dict[tuple[str, str], int]
) -> tuple[dict[str, str], dict[str, Floats], dict[str, set[int]]]:
    kinds: dict[str, str] = {}
    levels: dict[str, Floats] = {}
    given: dict[str, set[int]] = {}
    strangers = []
    for rating in ratings:
        name, k = rating.rater, index.get((rating.occupation, rating.task_id))
        if k is None:
            strangers.append(f"{rating.task_id} of {rating.occupation}")
            continue
        if kinds.setdefault(name, rating.rater_kind) != rating.rater_kind:
            raise ValueError(f"the rater {name!r} is given as both human and model")
        if name not in levels:
            levels[name], given[name] = np.full((2, len(index)), np.nan), set()
        if k in given[name]:
            raise ValueError(f"{name!r} rated task {rating.task_id} of {rating.occupation} twice")
        given[name].add(k)
        levels[name][:, k] = rating.reward or np.nan, rating.risk or np.nan
    if not levels:
        raise ValueError("no rating is of one of the tasks; use the O*NET release that was rated")
    if strangers:
        message = f"{len(strangers):,} ratings are of other tasks, such as {strangers[0]}"
        warnings.warn(f"{message}, and are left out", stacklevel=3)
    return kinds, levels, given
