"""Policies side by side, over several loads."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from stanchion._options import check_choice, check_number
from stanchion.common.figures import new_figure
from stanchion.serve.scheduling._hardware import Hardware
from stanchion.serve.scheduling._simulation import POLICIES, Eviction, capacity, simulate
from stanchion.serve.scheduling._trace import Trace

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_TITLES = {
    "mean_ttlt": "Mean time to last token, s",
    "p99_ttlt": "p99 time to last token, s",
    "mean_ttft": "Mean time to first token, s",
}
_MARKERS = "osv^D*xP+"


@dataclass(frozen=True)
class Comparison:
    """`results` has a row for each `load` and `policy`, with the totals of its `Simulation`.

    A load is a share of `capacity`, which is in requests per second.
    """

    capacity: float
    results: list[dict[str, Any]]

    def plot(self) -> "Figure":
        figure = new_figure(11, 3.9)
        for axes, measure in zip(figure.subplots(1, 3), _TITLES, strict=True):
            self.draw(axes, measure)
        figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=6)
        return figure

    def draw(self, axes: Any, measure: str) -> None:
        """Draws "mean_ttlt", "p99_ttlt" or "mean_ttft". Repeats give a mean and a band."""
        from matplotlib.ticker import (
            LogLocator,
            NullFormatter,
            PercentFormatter,
            StrMethodFormatter,
        )

        rows = self.results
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
        axes.set(title=_TITLES[measure], xlabel="load", yscale="log")
        axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 3, 5)))
        axes.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
        axes.yaxis.set_minor_formatter(NullFormatter())
        axes.grid(alpha=0.3)


def compare(
    trace: str | Path | Trace,
    hardware: str | Path | Hardware,
    *,
    loads: Sequence[float] = (0.5, 0.7, 0.8, 0.9, 0.95),
    policies: Sequence[Any] = POLICIES,
    eviction: Eviction = "swap",
    guard_seconds: float | None = None,
) -> Comparison:
    """Replays a trace under each policy, sped up or slowed down to each load."""
    shares = sorted({check_number("loads", load, "(0, inf)") for load in loads})
    for policy in policies:
        check_choice("policy", policy, POLICIES)
    trace, hardware = (
        trace if isinstance(trace, Trace) else Trace.read(trace),
        Hardware.load(hardware),
    )
    full, rows = capacity(trace, hardware, eviction=eviction), []
    for share, policy in product(shares, policies):
        scaled = trace.at_rate(share * full)
        found = simulate(
            scaled, hardware, policy=policy, eviction=eviction, guard_seconds=guard_seconds
        )
        rows.append({"load": share} | found.totals())
    return Comparison(full, rows)
