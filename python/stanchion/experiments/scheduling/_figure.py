"""Latency over load, the gain in each setting, and the run on a real engine."""

from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from stanchion.common.figures import new_figure
from stanchion.experiments.scheduling._simulations import HIGHEST_LOAD, OURS
from stanchion.serve.scheduling import Comparison


def draw_figure(measurements: dict[str, Any]) -> Figure:
    figure = new_figure(10.5, 7.4)
    top, bottom = figure.subfigures(2, squeeze=False, height_ratios=[4, 3]).flat
    for axes, measure in zip(top.subplots(1, 2), ("mean_ttlt", "p99_ttlt"), strict=True):
        Comparison(1, measurements["curves"]).draw(axes, measure)
    top.legend(*axes.get_legend_handles_labels(), loc="outside right center")
    colours = {line.get_label(): line.get_color() for line in axes.get_lines()}

    gains, engine = bottom.subplots(1, 2)
    settings = measurements["settings"]
    for name, shift in ((OURS, -0.12), ("oracle", 0.12)):
        for row, setting in enumerate(settings.values()):
            gain = setting["gain"][name]
            gains.plot([gain["low"], gain["high"]], [row + shift] * 2, color=colours[name])
            gains.plot(gain["value"], row + shift, "o", color=colours[name])
    gains.set_yticks(range(len(settings)), settings)
    gains.invert_yaxis()
    gains.axvline(0, color="grey", linestyle=":")
    gains.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    gains.set(title=f"Saved over the best baseline, at {HIGHEST_LOAD:.0%} load")
    gains.set(xlabel="of the mean time, with 95% interval")

    for name, times in measurements["engine"]["ttlt"].items():
        engine.ecdf(times, color=colours[name])
    engine.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    engine.set(title="On a real engine", xlabel="time to last token, s", ylabel="requests done")
    for axes in (gains, engine):
        axes.grid(alpha=0.3)
    return figure
