"""From one panel's ratings to occupations, bands and jaggedness."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from stanchion._arrays import Floats
from stanchion.audit.risk_reward._tasks import Task
from stanchion.common.statistics import Estimate, percentile_interval

LEVELS = ("low", "medium", "high")
THRESHOLDS = (2.5, 3.5)
SHIFT = 0.25
_TIE = 1e-9


@dataclass(frozen=True)
class RatedTask:
    task: Task
    reward: float
    risk: float
    weight: float
    usage: float | None


@dataclass(frozen=True)
class Occupation:
    code: str
    title: str
    reward: float
    risk: float
    net: float  # reward − risk_weight · risk
    is_pareto: bool
    riskiest_task: str
    rated_tasks: int
    tasks: int
    tasks_in_index: int | None


@dataclass(frozen=True)
class Band:
    """Each share is at the usual thresholds, and then with both 0.25 lower and 0.25 higher."""

    reward: str
    risk: str
    task_shares: tuple[float, float, float]
    usage_shares: tuple[float, float, float] | None  # of the usage that rated tasks match


@dataclass(frozen=True)
class Frontier:
    tasks: list[RatedTask]  # those with both a reward and a risk
    occupations: list[Occupation]  # the best net score first
    bands: list[Band]
    jaggedness: Estimate  # sd(risk)/sd(reward) over occupations; NaN if the reward is constant

    @property
    def sweet_spot(self) -> Band:
        """High reward and medium risk."""
        return self.band("high", "medium")

    def band(self, reward: str, risk: str) -> Band:
        if not {reward, risk} <= set(LEVELS):
            raise ValueError(f"levels must be low, medium or high, got {reward!r} and {risk!r}")
        return self.bands[len(LEVELS) * LEVELS.index(reward) + LEVELS.index(risk)]


class Levels(NamedTuple):
    """One entry per rating, since each rater of a crowd sees few of the tasks."""

    raters: np.ndarray  # numbered from 0
    tasks: np.ndarray
    values: Floats  # (2, ratings): rewards, then risks, with NaN for none

    def means(self, count: int) -> Floats:
        """(2, tasks)."""
        parts = np.nan_to_num(self.values), ~np.isnan(self.values)
        sums, counts = ([np.bincount(self.tasks, axis, count) for axis in part] for part in parts)
        return _means(np.array(sums, float), np.array(counts, float))


class Catalogue:
    """The tasks, which every panel's frontier shares."""

    def __init__(
        self, tasks: Sequence[Task], weights: Sequence[float], usage: Floats | None
    ) -> None:
        self._tasks, self._weights = tasks, np.array(weights)
        self._usage = np.full(len(tasks), np.nan) if usage is None else usage
        self._owners = np.unique([task.occupation for task in tasks], return_inverse=True)[1]
        self._sizes = np.bincount(self._owners)
        self._matched = None if usage is None else np.bincount(self._owners, usage >= 0)

    def frontier(self, levels: Levels, risk_weight: float, resamples: int, seed: int) -> Frontier:
        listed, places = np.unique(levels.tasks, return_inverse=True)
        own = levels._replace(tasks=places)
        means = own.means(len(listed))
        kept = np.flatnonzero(~np.isnan(means).any(0))
        kept = kept[self._owners[listed[kept]].argsort(kind="stable")]
        rated, means = listed[kept], means[:, kept]
        usage = self._usage[rated]
        tasks = [
            RatedTask(self._tasks[k], g, r, float(self._weights[k]), None if u != u else u)
            for k, (g, r), u in zip(rated.tolist(), means.T.tolist(), usage.tolist(), strict=True)
        ]
        return Frontier(
            tasks,
            self._occupations(rated, means, risk_weight),
            _bands(means, np.nan_to_num(usage)),
            self._jaggedness(rated, _by_task_and_rater(own, kept), resamples, seed),
        )

    def _occupations(self, rated: np.ndarray, means: Floats, price: float) -> list[Occupation]:
        owners, found = self._owners[rated], []
        rewards, risks = _scores(owners, self._weights[rated], means)
        spans = np.unique(owners, return_index=True, return_counts=True)
        for owner, first, count, reward, risk in zip(*spans, rewards, risks, strict=True):
            gains = np.array([rewards - reward, risk - risks])
            riskiest = self._tasks[rated[first + means[1, first : first + count].argmax()]]
            found.append(
                Occupation(
                    code=riskiest.occupation,
                    title=riskiest.title,
                    reward=float(reward),
                    risk=float(risk),
                    net=float(reward - price * risk),
                    is_pareto=not ((gains > -_TIE).all(0) & (gains > _TIE).any(0)).any(),
                    riskiest_task=riskiest.text,
                    rated_tasks=int(count),
                    tasks=int(self._sizes[owner]),
                    tasks_in_index=None if self._matched is None else int(self._matched[owner]),
                )
            )
        return sorted(found, key=lambda occupation: -occupation.net)

    def _jaggedness(self, rated: np.ndarray, table: Any, resamples: int, seed: int) -> Estimate:
        owners = np.unique(self._owners[rated], return_inverse=True)[1]
        weights = self._weights[rated]

        def ratio(chosen: Any, rater_counts: np.ndarray) -> float:
            means = _means(*(table @ rater_counts).reshape(2, 2, len(rated)))
            scores = _scores(owners[chosen], weights[chosen], means[:, chosen])
            reward, risk = scores.std(1) if scores.size else (0, 0)
            return float(risk / reward) if reward > _TIE else np.nan

        rng, raters = np.random.default_rng(seed), table.shape[1]
        bounds = owners.searchsorted(owners), owners.searchsorted(owners, "right")
        value = ratio(slice(None), np.ones(raters))
        draws = np.array(
            [
                ratio(rng.integers(*bounds), rng.multinomial(raters, [1 / raters] * raters))
                for _ in range(resamples if value > 0 else 0)
            ]
        )
        # Resampling adds noise to both deviations, which pulls the draws towards 1.
        if len(draws := draws[draws > 0]):
            draws *= value / np.median(draws)
        return percentile_interval(value, draws)


def _by_task_and_rater(levels: Levels, tasks: np.ndarray) -> Any:
    """Four sparse blocks of rows: the rewards, the risks, and whether each is given."""
    blocks = *np.nan_to_num(levels.values), *(1.0 * ~np.isnan(levels.values))
    places = levels.tasks, levels.raters
    return sparse.vstack([sparse.csr_array((block, places))[tasks] for block in blocks], "csr")


def _means(sums: Floats, counts: Floats) -> Floats:
    means: Floats = sums / np.where(counts, counts, np.nan)
    return means


def _scores(owners: np.ndarray, weights: Floats, means: Floats) -> Floats:
    """(2, occupations that have a task with both means)."""
    weights = weights * ~np.isnan(means).any(0)
    totals = np.bincount(owners, weights)
    sums = np.array([np.bincount(owners, weights * axis) for axis in np.nan_to_num(means)])
    scores: Floats = sums[:, totals > 0] / totals[totals > 0]
    return scores


def _bands(means: Floats, usage: Floats) -> list[Band]:
    placed = [np.digitize(means + _TIE, np.add(THRESHOLDS, s)) for s in (0, -SHIFT, SHIFT)]

    def shares(weights: Floats, reward: int, risk: int) -> tuple[float, float, float]:
        total = weights.sum() or np.nan
        usual, lower, higher = (
            float(weights[(g == reward) & (r == risk)].sum() / total) for g, r in placed
        )
        return usual, lower, higher

    return [
        Band(
            LEVELS[g],
            LEVELS[r],
            shares(np.ones(len(usage)), g, r),
            shares(usage, g, r) if usage.any() else None,
        )
        for g, r in product(range(len(LEVELS)), repeat=2)
    ]
