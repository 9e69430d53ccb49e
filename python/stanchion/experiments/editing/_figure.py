"""Each method's scores against the number of edits."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator, PercentFormatter

from stanchion.common.figures import new_figure
from stanchion.experiments.editing._runs import (
    ALPHA_EDIT,
    BATCH,
    ON_ARRIVAL,
    ONE_BY_ONE,
    ONE_BY_ONE_TUNED,
    OURS,
)

_STYLES = {
    OURS: ("tab:blue", "o-"),
    ON_ARRIVAL: ("tab:cyan", "o--"),
    BATCH: ("tab:green", "s-"),
    ONE_BY_ONE: ("tab:red", "^-"),
    ONE_BY_ONE_TUNED: ("tab:brown", "^--"),
    ALPHA_EDIT: ("tab:orange", "v-"),
}
_SHARES = ("efficacy", "generalization", "specificity")


def draw_figure(measurements: dict[str, Any]) -> Figure:
    figure = new_figure(11, 6.6)
    *panels, long_run = figure.subplots(2, 3).flat
    unedited, curves = measurements["unedited"], measurements["curves"]
    ticks = [point["facts"] for point in curves[OURS]]
    for axes, name in zip(panels, (*_SHARES, "perplexity", "perturbation"), strict=True):
        for method, (colour, style) in _STYLES.items():
            counts = [point["facts"] for point in curves[method]]
            values = [point[name] for point in curves[method]]
            if name in _SHARES:
                low, high = ([value[end] for value in values] for end in ("low", "high"))
                axes.fill_between(counts, low, high, color=colour, alpha=0.1, linewidth=0)
                values = [value["value"] for value in values]
            axes.plot(
                counts, [*map(float, values)], style, color=colour, label=method, markersize=4
            )
        if name != "perturbation":
            level = unedited[name]["value"] if name in _SHARES else unedited[name]
            axes.axhline(level, color="grey", linestyle=":", label="unedited")
        axes.set(xscale="log", xlabel="edits", title=name.capitalize())
        axes.set_xticks(ticks, [f"{tick:,}" for tick in ticks])
        axes.xaxis.set_minor_locator(NullLocator())
        axes.grid(alpha=0.3)
    for axes in panels[:3]:
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    # A collapsed model leaves the panel, rather than flatten the others.
    if panels[3].get_ylim()[1] > 2 * unedited["perplexity"]:
        panels[3].set_ylim(0.95 * unedited["perplexity"], 2 * unedited["perplexity"])
    panels[4].set(yscale="log", title="Perturbation, tr(ΔCΔᵀ)")
    if panels[4].get_ylim()[1] > (ceiling := 20 * curves[OURS][-1]["perturbation"]):
        least = min(float(curve[0]["perturbation"]) for curve in curves.values())
        panels[4].set_ylim(least / 2, ceiling)
    _draw_long_run(long_run, measurements["long_run"])
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    figure.suptitle(f"{measurements['model']}, with 95% intervals", fontsize=10)
    return figure


def _draw_long_run(axes: Any, result: dict[str, Any]) -> None:
    for key, method in (("ours", OURS), ("one_by_one", ONE_BY_ONE)):
        colour, style = _STYLES[method]
        axes.plot(result["counts"], np.transpose(result[key]), style, color=colour, markersize=3)
    title = f"The same, on made-up keys ({result['features']}-d)"
    axes.set(xscale="log", xlabel="edits", ylim=(0, None), title=title)
    axes.grid(alpha=0.3)
