"""Latency against load, per policy."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, PercentFormatter, StrMethodFormatter

from stanchion.common.figures import new_figure

TITLES = {
    "mean_ttlt": "Mean time to last token, s",
    "p99_ttlt": "p99 time to last token, s",
    "mean_ttft": "Mean time to first token, s",
}
_MARKERS = "osv^D*xP+"


def draw_comparison(rows: Sequence[dict[str, Any]]) -> Figure:
    figure = new_figure(11, 3.9)
    for axes, measure in zip(figure.subplots(1, 3), TITLES, strict=True):
        draw_curves(axes, rows, measure)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=6)
    return figure


def draw_curves(axes: Any, rows: Sequence[dict[str, Any]], measure: str) -> None:
    """Rows of one policy and load are repeats. A line is their mean, and a band their range."""
    loads = sorted({row["load"] for row in rows})
    for number, policy in enumerate(dict.fromkeys(row["policy"] for row in rows)):
        own = [row for row in rows if row["policy"] == policy]
        values = np.array([[r[measure] for r in own if r["load"] == load] for load in loads])
        (line,) = axes.plot(
            loads, values.mean(1), marker=_MARKERS[number], markersize=4, label=policy
        )
        axes.fill_between(
            loads, values.min(1), values.max(1), color=line.get_color(), alpha=0.08, lw=0
        )
    axes.set(title=TITLES[measure], xlabel="load", yscale="log")
    axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 3, 5)))
    axes.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    axes.yaxis.set_minor_formatter(NullFormatter())
    axes.grid(alpha=0.3)
