"""The abstract's claims, judged from the measurements, and pictures of the samples."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from stanchion.common.figures import new_figure
from stanchion.experiments._outcome import Claim
from stanchion.experiments.robust_flow._problems import Problem
from stanchion.experiments.robust_flow._runs import (
    AVERAGE,
    FILTERED,
    HUBER,
    ORACLE,
    OURS,
    PLAIN,
    SHOWN_DIGITS,
    SHOWN_POINTS,
)

_METHODS = (PLAIN, HUBER, FILTERED, AVERAGE, OURS, ORACLE)


def judge_claims(found: dict[str, Any]) -> list[Claim]:
    def mean(scenario: str, method: str, what: str = "w2") -> float:
        return float(np.mean([run[what] for run in found[scenario][method]]))

    def wins(rival: str, scenarios: Any) -> int:
        return sum(mean(scenario, OURS) < mean(scenario, rival) for scenario in scenarios)

    corrupted = [scenario for scenario in found if AVERAGE in found[scenario]]
    noisy, wrong = "digits, noisy", "digits, wrong labels"
    by_score = mean(noisy, OURS, "auroc_corrupted")
    by_margin = mean(wrong, OURS, "auroc_mislabelled")
    plain, ours, oracle = (mean(wrong, m, "class_accuracy") for m in (PLAIN, OURS, ORACLE))
    return [
        Claim.tested(
            "Residuals tell corrupted samples from clean ones",
            paper="at intermediate to late times",
            measured=f"the AUROC for noisy digits is {by_score:.3f}",
            holds=by_score >= 0.97,
        ),
        Claim.tested(
            "TRS improves on plain flow matching",
            paper="W2 falls from 1.199 to 0.434",
            measured="W2 goes "
            + "; ".join(
                f"from {mean(s, PLAIN):.2f} to {mean(s, OURS):.2f} ({s})" for s in corrupted
            ),
            holds=wins(PLAIN, corrupted) == len(corrupted),
        ),
        Claim.tested(
            "CCS undoes 40% wrong labels",
            paper="the classes' W2 falls by about 87%",
            measured=f"on digits its AUROC is {by_margin:.3f}, and {ours:.1%} of samples are of "
            f"their class: {plain:.1%} with plain training, and {oracle:.1%} with the oracle",
            holds=by_margin >= 0.97 and ours >= oracle - 0.02,
        ),
        *(
            Claim.tested(
                f"It improves on a robust baseline ({rival})",
                paper="stated in the abstract, for other baselines",
                measured=f"its W2 is lower in {wins(rival, found)} of {len(found)} problems",
                holds=2 * wins(rival, found) > len(found),
            )
            for rival in (HUBER, FILTERED)
        ),
        Claim.not_testable(
            "It helps with real noisy labels",
            paper="stated in the abstract",
            reason="all wrong labels here are drawn at random",
        ),
    ]


def draw_figure(found: dict[str, Any], problems: dict[str, Problem]) -> Figure:
    figure = new_figure(12, 12.4)
    figure.suptitle("The first seed's samples, and means over all seeds")
    grid = figure.subplots(len(found), 1 + len(_METHODS))
    for (scenario, methods), (first, *others) in zip(found.items(), grid, strict=True):
        problem = problems[scenario]
        _show(first, *_some_data(problem), "training data")
        first.set_ylabel(scenario)
        for axes, method in zip(others, _METHODS, strict=True):
            if not (runs := methods.get(method)):
                axes.set_axis_off()
                continue
            title = f"{method}\nW2 {np.mean([run['w2'] for run in runs]):.2f}"
            if problem.labels is not None:
                title += f", {np.mean([run['class_accuracy'] for run in runs]):.0%} in class"
            samples, labels = map(np.array, runs[0]["shown"].values())
            _show(axes, samples, None if problem.labels is None else labels, title)
    return figure


def _some_data(problem: Problem) -> tuple[Any, Any]:
    """Digits are in the order of their given labels, as the generated ones are."""
    data, labels = problem.data.numpy(), problem.labels
    if data.ndim == 2 or labels is None:
        count = SHOWN_POINTS if data.ndim == 2 else SHOWN_DIGITS
        return data[:count], None if labels is None else labels[:count]
    return data[[np.flatnonzero(labels == k % 10)[k // 10] for k in range(SHOWN_DIGITS)]], None


def _show(axes: Axes, samples: Any, labels: Any, title: str) -> None:
    if samples.ndim == 2:
        colours = "C0" if labels is None else [f"C{label}" for label in labels.tolist()]
        axes.scatter(samples[:, 0], samples[:, 1], s=3, c=colours, linewidths=0)
        reach = 5.2 if labels is None else 3
        axes.set(xlim=(-reach, reach), ylim=(-reach, reach), aspect="equal")
    else:
        rows = [np.hstack(row) for row in samples.reshape(-1, 5, *samples.shape[-2:])]
        axes.imshow(np.vstack(rows), cmap="gray_r", vmin=-1, vmax=1)
    axes.set(xticks=[], yticks=[])
    axes.set_title(title, fontsize=9)
