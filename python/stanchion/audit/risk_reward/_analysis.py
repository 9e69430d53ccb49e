"""The whole analysis: people and models apart, and every rater alone."""

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from stanchion._arrays import Floats
from stanchion._options import check_integer, check_number
from stanchion.audit.risk_reward._agreement import Agreement, agreement, agreement_of_counts
from stanchion.audit.risk_reward._frontier import Catalogue, Frontier, Levels
from stanchion.audit.risk_reward._plot import draw_frontiers
from stanchion.audit.risk_reward._ratings import KINDS, Rating
from stanchion.audit.risk_reward._tasks import Task, Weighting, filled, index_of, weights_of
from stanchion.audit.risk_reward._usage import Usage

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_AXES = ("reward", "risk")
_Given = dict[int, tuple[float, float]]  # a rater's reward and risk, by task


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
    weighting: Weighting = "importance",
    risk_weight: float = 1.0,
    resamples: int = 1000,
    seed: int = 0,
) -> Analysis:
    """Occupations' scores, bands and jaggedness. Ratings of other tasks only get a warning.

    Args:
        weighting: Of an occupation's tasks: O*NET's "importance", "type" (2 for core tasks and 1
            for supplemental ones) or "equal".
        risk_weight: The λ of the net score, reward − λ · risk.
    """
    index, stated = index_of(tasks), weights_of(tasks, weighting)
    shares = np.array([usage.by_task.get(key, np.nan) for key in index]) if usage else None
    catalogue = Catalogue(tasks, filled(tasks, stated), shares)
    options = (
        check_number("risk_weight", risk_weight, "[0, inf)"),
        check_integer("resamples", resamples, 0),
        check_integer("seed", seed, 0),
    )
    kinds, given = _by_rater(ratings, index)
    raters = {}
    for name, own in given.items():
        levels = _levels([own])
        unscored = int(np.isnan(levels.values).any(0).sum())
        raters[name] = Rater(kinds[name], len(own), unscored, catalogue.frontier(levels, *options))
    stacks = {
        kind: _levels([own for name, own in given.items() if kinds[name] == kind])
        for kind in KINDS
        if kind in kinds.values()
    }
    panels = {kind: catalogue.frontier(stack, *options) for kind, stack in stacks.items()}
    if not any(panel.tasks for panel in panels.values()):
        raise ValueError("no task has both a reward and a risk")
    agreements = {
        kind: {
            axis: _agreement(s.tasks, given) for axis, given in zip(_AXES, s.values, strict=True)
        }
        for kind, s in stacks.items()
    }
    if len(stacks) > 1:
        means = [stack.means(len(index)) for stack in stacks.values()]
        rounded = np.floor(np.stack(means, axis=1) + 0.5)
        agreements["between"] = dict(zip(_AXES, map(agreement, rounded), strict=True))
    unmatched = None if usage is None else usage.unmatched
    return Analysis(panels, raters, agreements, stated.count(None), unmatched)


def _levels(raters: list[_Given]) -> Levels:
    return Levels(
        np.repeat(range(len(raters)), [len(own) for own in raters]),
        np.array([task for own in raters for task in own]),
        np.array([pair for own in raters for pair in own.values()], float).T,
    )


def _agreement(tasks: NDArray[Any], given: Floats) -> Agreement:
    """From counts, since a table of raters by tasks could be huge and nearly empty."""
    is_rated = ~np.isnan(given)
    values, places = np.unique(given[is_rated], return_inverse=True)
    counts = np.zeros((tasks.max() + 1, len(values)))
    np.add.at(counts, (tasks[is_rated], places), 1)
    return agreement_of_counts(counts, values)


def _by_rater(
    ratings: Iterable[Rating], index: dict[tuple[str, str], int]
) -> tuple[dict[str, str], dict[str, _Given]]:
    kinds: dict[str, str] = {}
    given: dict[str, _Given] = {}
    strangers = []
    for rating in ratings:
        name, k = rating.rater, index.get((rating.occupation, rating.task_id))
        if k is None:
            strangers.append(f"{rating.task_id} of {rating.occupation}")
            continue
        if kinds.setdefault(name, rating.rater_kind) != rating.rater_kind:
            raise ValueError(f"the rater {name!r} is given as both human and model")
        if k in given.setdefault(name, {}):
            raise ValueError(f"{name!r} rated task {rating.task_id} of {rating.occupation} twice")
        given[name][k] = rating.reward or np.nan, rating.risk or np.nan
    if not given:
        raise ValueError("no rating is of one of the tasks; use the O*NET release that was rated")
    if strangers:
        message = f"{len(strangers):,} ratings are of other tasks, such as {strangers[0]}"
        warnings.warn(f"{message}, and are left out", stacklevel=3)
    return kinds, given
