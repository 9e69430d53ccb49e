"""The abstract's claims, judged from the measurements, and their figure."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from stanchion.common.figures import new_figure
from stanchion.common.statistics import share
from stanchion.experiments._outcome import Claim
from stanchion.experiments.preferences._simulations import (
    CHOICES,
    DELAYED,
    IGNORED,
    KNOWN,
    MEAN,
    OURS,
    PAPERS,
    POPULATIONS,
    TWO_TYPES,
)

_COLOURS = {CHOICES: "C3", KNOWN: "C2", OURS: "C0", PAPERS: "C1", IGNORED: "C4", DELAYED: "C9"}


def pooled(measurements: dict[str, Any], population: str, what: str, method: str) -> dict[int, Any]:
    """By size, the values of all seeds."""
    runs = [run[population][what] for run in measurements["simulations"]]
    return {int(n): np.array([one[method] for run in runs for one in run[n]]) for n in runs[0]}


def _errors(measurements: dict[str, Any], population: str, method: str) -> dict[int, float]:
    found = pooled(measurements, population, "errors", method)
    return {size: float(np.sqrt(np.mean(errors**2))) for size, errors in found.items()}


def _cosines(measurements: dict[str, Any]) -> dict[str, dict[str, Any]]:
    return {
        f"{name.title()}, {target}": {k: np.array([run[k] for run in runs]) for k in runs[0]}
        for name, study in measurements["studies"].items()
        for target, runs in study["cosines"].items()
    }


def judge_claims(measurements: dict[str, Any]) -> list[Claim]:
    ours, theirs = (_errors(measurements, TWO_TYPES, method) for method in (OURS, CHOICES))
    few, many = min(ours), max(ours)
    limit = MEAN + pooled(measurements, TWO_TYPES, "errors", CHOICES)[many].mean()
    claims = [
        Claim.tested(
            "Choices alone stay on a bias floor",
            paper="the mean is not identified",
            measured=f"from {many:,} choices Bradley-Terry gives {limit:.3f}, for a mean of {MEAN}",
            holds=theirs[many] > theirs[few] / 2,
        ),
        Claim.tested(
            "With response times the estimate converges, from one choice each",
            paper="a theorem",
            measured=f"its error falls from {ours[few]:.3f} at {few:,} choices to {ours[many]:.3f} "
            f"at {many:,}",
            holds=ours[many] < ours[few] / 3 and ours[many] < theirs[many] / 3,
        ),
    ]
    claim, paper = "It beats Bradley-Terry on real data", "a cosine of 0.998 against 0.994"
    if not (cosines := _cosines(measurements)):
        return [*claims, Claim.not_testable(claim, paper=paper, reason="the quick run has none")]
    means = {name: (each[OURS].mean(), each[CHOICES].mean()) for name, each in cosines.items()}
    measured = "; ".join(f"{a:.4f} against {b:.4f} ({name})" for name, (a, b) in means.items())
    holds = all(a > b for a, b in means.values())
    return [
        *claims,
        Claim.tested(claim, paper=f"{paper}, on Amasino's", measured=measured, holds=holds),
    ]


def draw_figure(measurements: dict[str, Any]) -> Figure:
    figure, cosines = new_figure(13, 4.4), _cosines(measurements)
    errors, coverage, *studies = figure.subplots(1, 2 + bool(cosines))
    for method in (CHOICES, KNOWN, OURS, PAPERS):
        for population, style in zip(POPULATIONS, ("o-", "x:", "+--"), strict=True):
            found = _errors(measurements, population, method)
            label = method if population == TWO_TYPES else None
            errors.loglog([*found], [*found.values()], style, color=_COLOURS[method], label=label)
    errors.set(xlabel="choices", ylabel="root mean square error")
    errors.set_title("Two types (solid), normal (dotted), skewed (dashed)")
    errors.legend()

    for shift, method in zip((-0.3, -0.1, 0.1, 0.3), (KNOWN, OURS, DELAYED, PAPERS), strict=True):
        shares = {
            f"{population}\n{size:,}": share(hits.astype(float))
            for population in POPULATIONS
            for size, hits in pooled(measurements, population, "coverage", method).items()
        }
        values, low, high = np.array([[s.value, s.low, s.high] for s in shares.values()]).T
        places = np.arange(len(shares)) + shift
        coverage.plot(places, values, "o", color=_COLOURS[method], label=method)
        coverage.vlines(places, low, high, color=_COLOURS[method])
    coverage.axhline(0.95, color="grey", linestyle="--")
    coverage.set_xticks(range(len(shares)), list(shares), size=8)
    coverage.set_title("Intervals that hold the true mean")
    coverage.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    coverage.legend()

    for axes in studies:
        for shift, method in zip((-0.2, 0, 0.2), (CHOICES, OURS, IGNORED), strict=True):
            angles = np.degrees(np.arccos([by_method[method] for by_method in cosines.values()]))
            places = np.arange(len(cosines)) + shift
            axes.plot(places, angles.mean(1), "o", color=_COLOURS[method], label=method)
            axes.vlines(places, angles.min(1), angles.max(1), color=_COLOURS[method])
        axes.set_xticks(range(len(cosines)), [name.replace(", ", "\n") for name in cosines])
        axes.set(ylim=(0, None), ylabel="degrees; lines span the seeds")
        axes.set_title("Angle to the mean of people's own fits")
        axes.legend()
    return figure
