"""Backward and forward transfer through each interface, and where that places the forgetting."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from stanchion._arrays import Floats
from stanchion.audit.forgetting._features import BACKBONE, PROBES
from stanchion.common.figures import new_figure

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_NEGLIGIBLE_POINTS = 2
_PERMUTATIONS = 2000


@dataclass(frozen=True)
class Transfer:
    """One interface's scores, in percent. What is undefined or was not measured is NaN."""

    runs: Floats  # [seed, k, i] is the score on task i after training task k
    untrained: Floats | None = None

    @property
    def scores(self) -> Floats:
        return np.asarray(np.mean(self.runs, axis=0))

    @property
    def final(self) -> float:
        """The mean over the tasks that were trained."""
        return float(self._trained[-1].mean())

    @property
    def spread(self) -> float:
        """The range of `final` over the seeds."""
        return float(np.ptp(np.asarray(self.runs)[:, -1, : len(self.scores)].mean(1)))

    @property
    def bwt(self) -> float:
        return float(_bwt(self._trained))

    @property
    def operational_fwt(self) -> float:
        """The paper's: how much training on a task adds to its score."""
        return float(_operational_fwt(self._trained))

    @property
    def gem_fwt(self) -> float:
        """GEM's: a task's score just before it is trained, less the untrained model's."""
        if self.untrained is None:
            return np.nan
        return float(_mean(self._trained.diagonal(1) - self.untrained[1 : len(self.scores)]))

    @property
    def _trained(self) -> Floats:
        return self.scores[:, : len(self.scores)]


def _mean(values: Any) -> Any:
    return values.mean(-1) if values.shape[-1] else np.nan


def _bwt(scores: Any) -> Any:
    return _mean((scores[..., -1, :] - scores.diagonal(0, -2, -1))[..., :-1])


def _operational_fwt(scores: Any) -> Any:
    return _mean(scores.diagonal(0, -2, -1)[..., 1:] - scores.diagonal(1, -2, -1))


@dataclass(frozen=True)
class Tradeoff:
    correlation: float  # of BWT and operational FWT, over the runs
    by_chance: float  # its mean when each cell is shuffled among the runs
    p_value: float  # of a correlation as low


def tradeoff(runs: Sequence[Transfer], *, seed: int = 0) -> Tradeoff:
    """Whether runs that learn more also forget more, beyond what the shared diagonal implies."""
    shapes = {run._trained.shape for run in runs}
    if len(runs) < 3 or len(shapes) != 1 or shapes == {(1, 1)}:
        raise ValueError("runs must be three or more, each of as many tasks, and of at least two")
    scores, rng = np.array([run._trained for run in runs]), np.random.default_rng(seed)

    def correlation(scores: Any) -> float:
        with np.errstate(invalid="ignore", divide="ignore"):
            return float(np.corrcoef(_bwt(scores), _operational_fwt(scores))[0, 1])

    found = correlation(scores)
    null = np.array([correlation(rng.permuted(scores, axis=0)) for _ in range(_PERMUTATIONS)])
    chance = np.nan if np.isnan(found) else (1 + np.sum(null <= found)) / (1 + _PERMUTATIONS)
    return Tradeoff(found, float(null.mean()), float(chance))


@dataclass(frozen=True)
class Report(Mapping[str, Transfer]):
    """A `Transfer` for each interface. A clustering also has NAME_ari and NAME_nmi."""

    _transfers: dict[str, Transfer]

    def __getitem__(self, name: str) -> Transfer:
        return self._transfers[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._transfers)

    def __len__(self) -> int:
        return len(self._transfers)

    @property
    def verdict(self) -> str:
        """Where the forgetting is, by the head's BWT against a probe's."""
        probe = next((self[name] for name in PROBES if name in self), None)
        if probe is None or "head" not in self or np.isnan(probe.bwt):
            return "To place the forgetting takes the head, a probe, and two tasks"
        lost, deep = -self["head"].bwt + 0, -probe.bwt + 0
        place = "is mostly in the head" if deep < lost / 2 else "is mostly in the backbone"
        place = "is slight" if max(lost, deep) < _NEGLIGIBLE_POINTS else place
        return (
            f"The forgetting {place}: the head loses {lost:.1f} points, and a new probe {deep:.1f}"
        )

    def __str__(self) -> str:
        lines = [f"{'':18}{'final':>7}{'spread':>8}{'BWT':>8}{'FWT':>8}{'GEM FWT':>9}"]
        lines += [
            f"{name:18}{t.final:7.1f}{t.spread:8.1f}{t.bwt:8.1f}{t.operational_fwt:8.1f}{t.gem_fwt:9.1f}"
            for name, t in self.items()
        ]
        return "\n".join([*lines, self.verdict])

    def plot(self) -> "Figure":
        figure = new_figure(10.5, 4.2)
        course, losses = figure.subplots(1, 2)
        names = [n for n in self if not n.endswith(("_ari", "_nmi"))]
        for k, name in enumerate(names):
            scores, colour = self[name].scores, f"C{k}"
            means = [row[: k + 1].mean() for k, row in enumerate(scores)]
            style = "o:" if name in BACKBONE else "o--" if name in PROBES else "o-"
            course.plot(range(1, len(scores) + 1), means, style, color=colour)
            losses.bar_label(
                losses.barh(name, 0 - self[name].bwt, color=colour), fmt="%.1f", padding=3
            )
        course.set(
            xlabel="tasks trained",
            ylabel="mean score on them",
            ylim=(0, 102),
            xticks=range(1, len(scores) + 1),
        )
        losses.set(xlabel="points lost on earlier tasks (−BWT)")
        losses.margins(x=0.12)
        losses.invert_yaxis()
        figure.suptitle(self.verdict)
        return figure
