"""The abstract's claims, judged from the measurements, and their figure."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from stanchion.common.figures import new_figure
from stanchion.experiments._outcome import Claim
from stanchion.experiments.merging._runs import OURS, SEPARATE


def _table(measurements: dict[str, Any], method: str, what: str = "accuracies") -> Any:
    """(seeds, tasks)."""
    return np.array([run["methods"][method][what] for run in measurements["runs"]])


def judge_claims(measurements: dict[str, Any]) -> list[Claim]:
    tables = {method: _table(measurements, method) for method in measurements["runs"][0]["methods"]}
    means = {method: table.mean() for method, table in tables.items()}
    worst = {method: table.min(1).mean() for method, table in tables.items()}
    others = [method for method in tables if OURS not in method and method != SEPARATE]
    best, fairest = (max(others, key=scores.__getitem__) for scores in (means, worst))
    naive = _table(measurements, "pairwise TSV", "by_arrival").mean(0)
    restored = max(run["differences"]["from weights"] for run in measurements["runs"])
    return [
        Claim.tested(
            "A naive continual merge loses the balance of tasks",
            measured=f"pairwise TSV gives the first task {naive[0]:.1%}, and the last "
            f"{naive[-1]:.1%}",
            holds=bool(naive[0] < naive[-1] - 0.05),
        ),
        Claim.tested(
            "GS3R outperforms earlier continual merges",
            measured=f"its mean accuracy is {means[OURS]:.1%}, against {means[best]:.1%} "
            f"for {best}; "
            f"its worst task's is {worst[OURS]:.1%}, against {worst[fairest]:.1%} for {fairest}",
            holds=bool(means[OURS] > means[best] and worst[OURS] > worst[fairest]),
        ),
        Claim.tested(
            "Components are restored from the merged weights without perturbation",
            measured=f"that update differs by {restored:.1%} from the one with stored "
            "components, and "
            f"has an accuracy of {means['GS3R, from weights']:.1%}",
            holds=bool(abs(means["GS3R, from weights"] - means[OURS]) < 0.005),
        ),
        Claim.tested(
            "It can be combined with optimisation",
            measured=f"refinement takes accuracy from {means[OURS]:.1%} to "
            f"{means['GS3R, refined']:.1%}",
            holds=bool(means["GS3R, refined"] > means[OURS]),
        ),
        Claim.not_testable(
            "Its peak memory is comparable with other methods'",
            reason="that concerns a GPU's memory; here a merge holds a few tensors at a time",
        ),
    ]


def draw_figure(measurements: dict[str, Any]) -> Figure:
    figure = new_figure(11.5, 4.8)
    accuracy, arrival = figure.subplots(1, 2)
    methods = list(measurements["runs"][0]["methods"])
    tables, places = np.array([_table(measurements, m) for m in methods]), np.arange(len(methods))
    for shift, label, values in [
        (-0.15, "mean", tables.mean(2)),
        (0.15, "worst task", tables.min(2)),
    ]:
        accuracy.plot(values.mean(1), places + shift, "o", label=label)
        accuracy.hlines(places + shift, values.min(1), values.max(1), color="black", linewidth=1)
    accuracy.set_yticks(places, methods)
    accuracy.set(ylim=(len(methods) - 0.5, -0.5), title="Accuracy; lines span the seeds")
    accuracy.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    for k, method in enumerate((OURS, "OPCM", "pairwise TSV")):
        values = _table(measurements, method, "by_arrival").mean(0)
        arrival.plot(range(1, len(values) + 1), values, "o-", color=f"C{k + 2}", label=method)
    arrival.set(xlabel="place in the order of arrival", title="A task's final accuracy")
    arrival.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    for axes in (accuracy, arrival):
        axes.grid(alpha=0.3)
        axes.legend()
    return figure
