"""Per data set: each signal's AUROC, and the errors left after withholding doubtful answers."""

from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from stanchion.common.figures import new_figure

_COLOURS = {
    "avg_wd": "tab:blue",
    "eigen_wd": "tab:cyan",
    "response_wd": "tab:purple",
    "lexical_distance": "tab:orange",
    "combined": "black",
}


def draw_figure(sets: dict[str, dict[str, Any]]) -> Figure:
    figure = new_figure(1.5 + 2.7 * len(sets), 6.4)
    top, bottom = figure.subplots(2, len(sets), sharey="row", squeeze=False)
    names = list(dict.fromkeys(name for result in sets.values() for name in result["signals"]))
    for (title, result), aurocs, curves in zip(sets.items(), top, bottom, strict=True):
        for name, quality in result["signals"].items():
            colour, auroc, row = _COLOURS.get(name, "grey"), quality["auroc"], names.index(name)
            aurocs.plot([auroc["low"], auroc["high"]], [row, row], color=colour)
            aurocs.plot(auroc["value"], row, "o", color=colour)
            if name in _COLOURS:
                curve = quality["rejection_curve"]
                curves.plot(list(curve), list(curve.values()), color=colour, label=name)
        aurocs.axvline(0.5, color="grey", linestyle=":")
        aurocs.set(xlim=(0.3, 1), xlabel="AUROC, with 95% interval")
        aurocs.set_title(f"{title}\n{result['mode']}, {result['rows']} rows", fontsize=10)
        curves.set(xlabel="answers withheld")
        curves.xaxis.set_major_formatter(PercentFormatter())
        for axes in (aurocs, curves):
            axes.grid(alpha=0.3)
    top[0].set_yticks(range(len(names)), names)
    top[0].invert_yaxis()
    bottom[0].set(ylabel="wrong among the rest", ylim=(0, None))
    bottom[0].yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    handles, labels = bottom[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=len(labels), fontsize=9)
    return figure
