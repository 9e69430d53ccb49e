"""The abstract's claims, judged from the measurements, and their figure."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from stanchion.common.figures import new_figure
from stanchion.experiments._outcome import Claim
from stanchion.experiments.unlearning._classifier import OURS, RETRAINED

_ACCURACIES = ("retain", "forget", "test")


def gaps(runs: list[dict[str, Any]], method: str) -> Any:
    """(seeds, accuracies), in points."""
    return 100 * np.abs([[run[method][k] - run[RETRAINED][k] for k in _ACCURACIES] for run in runs])


def _swept(measurements: dict[str, Any], method: str, what: str) -> Any:
    return np.mean(
        [[point[method][what] for point in run] for run in measurements["sweep"]], axis=0
    )


def judge_claims(measurements: dict[str, Any]) -> list[Claim]:
    coupling = _swept(measurements, OURS, "coupling")
    ours, plain = (_swept(measurements, method, "surrogate") for method in (OURS, "min-max"))
    kept, lost = (_swept(measurements, method, "retain_loss") for method in (OURS, "min-max"))
    largest = {
        name: gaps(runs, OURS).mean(0).max() for name, runs in measurements["classifier"].items()
    }
    claims = [
        Claim.tested(
            "With aligned gradients, ROSU's surrogate harms the retain loss less than min-max's",
            paper="a theorem",
            measured=f"at a cosine of {coupling[-1]:.2f} it rises by {ours[-1]:.1%}, against "
            f"{plain[-1]:.1%}",
            holds=bool(ours[-1] < plain[-1]),
        ),
        Claim.tested(
            "With nearly orthogonal gradients, the two are nearly equal",
            paper="a theorem",
            measured=f"at a cosine of {coupling[0]:.2f} it rises by {ours[0]:.1%}, against "
            f"{plain[0]:.1%}",
            holds=bool(abs(plain[0] - ours[0]) < (plain[-1] - ours[-1]) / 4),
        ),
        Claim.tested(
            "The gains are clearest under high coupling",
            measured=f"after unlearning, the retain loss is {kept[-1]:.3f} against "
            f"{lost[-1]:.3f} at the "
            f"highest coupling, and {kept[0]:.3f} against {lost[0]:.3f} at the lowest",
            holds=bool(lost[-1] - kept[-1] > max(0, lost[0] - kept[0])),
        ),
        Claim.tested(
            "It stays near retraining elsewhere",
            measured="its largest mean gap in accuracy is "
            + " and ".join(f"{gap:.1f} points for {name}" for name, gap in largest.items()),
            holds=bool(max(largest.values()) <= 2),
        ),
    ]
    claim = "It is competitive on TOFU"
    if "tofu" not in measurements:
        return [
            *claims,
            Claim.not_testable(claim, reason="the quick run leaves it out"),
        ]
    own, other = (
        {
            k: float(np.mean([run[m][k] for run in measurements["tofu"]]))
            for k in ("statistic", "retain_loss")
        }
        for m in (OURS, "gradient difference")
    )
    measured = (
        f"its mean KS statistic is {own['statistic']:.2f}, at a retain loss of "
        f"{own['retain_loss']:.2f}; gradient difference has {other['statistic']:.2f}, at "
        f"{other['retain_loss']:.2f}"
    )
    holds = (
        own["statistic"] <= other["statistic"] + 0.1
        and own["retain_loss"] <= 1.1 * other["retain_loss"]
    )
    return [*claims, Claim.tested(claim, measured=measured, holds=holds)]


def draw_figure(measurements: dict[str, Any]) -> Figure:
    figure = new_figure(13, 4.4)
    bars, surrogate, end = figure.subplots(1, 3, width_ratios=[4, 3, 3])
    for k, (scenario, runs) in enumerate(measurements["classifier"].items()):
        methods = [method for method in runs[0] if method != RETRAINED]
        sizes = np.array([gaps(runs, m).mean(1) for m in methods])
        places = np.arange(len(methods)) + (k - 0.5) * 0.4
        bars.barh(places, sizes.mean(1), 0.4, label=scenario, color=f"C{k + 2}")
        bars.hlines(places, sizes.min(1), sizes.max(1), color="black", linewidth=1)
    bars.set_yticks(range(len(methods)), methods)
    bars.set_xscale("symlog", linthresh=2, linscale=1)
    bars.set_xticks([0, 1, 2, 5, 10, 30, 100], ["0", "1", "2", "5", "10", "30", "100"])
    bars.set(ylim=(len(methods) - 0.5, -0.5), xlim=(0, 100), xlabel="points; lines span the seeds")
    bars.set_title("Mean gap to retraining's three accuracies")
    coupling = _swept(measurements, OURS, "coupling")
    for axes, what, title in [
        (surrogate, "surrogate", "Rise of the retain loss at the surrogate"),
        (end, "retain_loss", "Retain loss after unlearning"),
    ]:
        for method in (OURS, "min-max"):
            axes.plot(coupling, _swept(measurements, method, what), "o-", label=method)
        axes.set(xlabel="cosine of the two gradients", title=title)
    surrogate.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    for axes in figure.axes:
        axes.legend()
    return figure
