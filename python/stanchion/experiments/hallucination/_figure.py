"""The risk beside its baselines, and each signal's AUROC on each set of short answers."""

from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from stanchion.common.figures import new_figure

_TRANSPORT = ("avg_wd", "eigen_wd", "response_wd")
_MARKS = {
    "default": ("o", "tab:blue"),
    "fast": ("o", "tab:cyan"),
    "word counting": ("x", "tab:orange"),
    "length": ("+", "grey"),
    "no evidence": ("|", "black"),
}


def draw_figure(sets: dict[str, dict[str, Any]], table: dict[str, dict[str, float]]) -> Figure:
    figure = new_figure(max(8, 1.5 + 2.1 * len(sets)), 8)
    grid = figure.add_gridspec(2, 1, height_ratios=[3, 2])
    top, bottom = (figure.add_subfigure(grid[k]) for k in range(2))
    _draw_risk(top.subplots(), table)
    names = list(dict.fromkeys(name for result in sets.values() for name in result["signals"]))
    (panels,) = bottom.subplots(1, len(sets), sharey=True, squeeze=False)
    for (title, result), axes in zip(sets.items(), panels, strict=True):
        for name, quality in result["signals"].items():
            colour = "tab:purple" if name in _TRANSPORT else "grey"
            auroc, row = quality["auroc"], names.index(name)
            axes.plot([auroc["low"], auroc["high"]], [row, row], color=colour)
            axes.plot(auroc["value"], row, "o", color=colour)
        axes.axvline(0.5, color="grey", linestyle=":")
        axes.set(xlim=(0.3, 1), xlabel="AUROC, 95% interval")
        axes.set_title(f"{title}\n{result['mode']}, {result['rows']} rows", fontsize=10)
        axes.grid(alpha=0.3)
    panels[0].set_yticks(range(len(names)), names)
    panels[0].invert_yaxis()
    return figure


def _draw_risk(axes: Axes, table: dict[str, dict[str, float]]) -> None:
    names = [name for name in table["fast"] if "calibration" not in name]
    for scorer, (marker, colour) in _MARKS.items():
        if scorer in table:
            values = [table[scorer][name] for name in names]
            axes.plot(values, names, marker, color=colour, label=scorer)
    axes.set(
        xlim=(0, 1.01), title="The risk, on sources that it was not fitted on; higher is better"
    )
    axes.invert_yaxis()
    axes.grid(alpha=0.3)
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
