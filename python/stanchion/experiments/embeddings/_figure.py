"""Rank-1 that is kept, against the number of calibration pairs."""

from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator, PercentFormatter

from stanchion.common.figures import new_figure
from stanchion.experiments.embeddings._claims import recoveries
from stanchion.experiments.embeddings._faces import NOTHING, PLAIN, RIDGE
from stanchion.experiments.embeddings._text import DEFAULT

_COLOURS = {PLAIN: "C0", RIDGE: "C1", DEFAULT: "C2", NOTHING: "grey"}


def draw_figure(measurements: dict[str, Any]) -> Figure:
    folds, text = measurements["folds"], measurements["text"]
    figure = new_figure(9.5, 7 if text else 4)
    panels = figure.subplots(2 if text else 1, 2, sharey="row", squeeze=False)
    for axes, same in zip(panels[0], (True, False), strict=True):
        counts = folds[0][0]["pairs"]
        for method in (PLAIN, RIDGE, NOTHING):
            kept = recoveries(folds, method, same=same)
            _draw(axes, method, counts, kept.mean(0), kept.min(0), kept.max(0))
        axes.set_title(
            f"{measurements['images'].capitalize()}, {'within' if same else 'across'} families"
        )
    for axes, (name, result) in zip(panels[-1], text.items(), strict=False):
        curves = {method: [p["recovery"] for p in c] for method, c in result["curves"].items()}
        for method, points in curves.items():
            values, lows, highs = (
                [point[key] for point in points] for key in ("value", "low", "high")
            )
            _draw(axes, method, result["pairs"], values, lows, highs)
        if (last := result["curves"][PLAIN][-1])["unadapted"]:
            kept = last["unadapted"]["rank1"]["value"] / last["old"]["rank1"]["value"]
            axes.axhline(kept, color=_COLOURS[NOTHING])
        axes.set_title(f"Sentences, to {name}")
    for axes in panels[:, 0]:
        axes.set_ylabel("of the old model's Rank-1")
    lines = {line.get_label(): line for axes in panels.flat for line in axes.get_lines()}
    figure.legend(
        handles=[lines[n] for n in _COLOURS if n in lines], loc="outside lower center", ncols=4
    )
    return figure


def _draw(axes: Any, method: str, counts: list[int], values: Any, lows: Any, highs: Any) -> None:
    axes.plot(counts, values, "o-", color=_COLOURS[method], label=method, markersize=4)
    axes.fill_between(counts, lows, highs, color=_COLOURS[method], alpha=0.12, linewidth=0)
    axes.set(xscale="log", xlabel="calibration pairs")
    axes.set_xticks(counts, [f"{count:,}" for count in counts])
    axes.xaxis.set_minor_locator(NullLocator())
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.grid(alpha=0.3)
