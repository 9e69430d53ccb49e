"""Each method's accuracy under each attack, and the messages that a round takes."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from stanchion.common.figures import new_figure
from stanchion.experiments.epidemic._claims import scores
from stanchion.experiments.epidemic._runs import ALL_TO_ALL, OURS


def draw_figure(measurements: dict[str, Any]) -> Figure:
    figure = new_figure(11.5, 4.8)
    accuracy, messages = figure.subplots(1, 2, width_ratios=[5, 2])
    runs, plan = measurements["runs"], measurements["plan"]
    width, colours = 0.86 / len(runs), {method: f"C{k}" for k, method in enumerate(runs)}
    for k, (method, attacks) in enumerate(runs.items()):
        places = np.arange(len(attacks)) + (k - (len(runs) - 1) / 2) * width
        means = np.array([scores(seeds) for seeds in attacks.values()])
        accuracy.bar(places, means.mean(1), width, color=colours[method], label=method)
        accuracy.vlines(places, means.min(1), means.max(1), color="black", linewidth=1)
        worst = [scores(seeds, "worst").mean() for seeds in attacks.values()]
        label = "worst node" if method == OURS else None
        accuracy.plot(places, worst, "_", color="black", label=label)
    for (name, seeds), style in zip(measurements["references"].items(), ("--", ":"), strict=True):
        accuracy.axhline(scores(seeds).mean(), color="dimgrey", linestyle=style, label=name)
    accuracy.set_xticks(range(len(runs[OURS])), runs[OURS])
    accuracy.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    title = f"{plan['nodes']} nodes, {plan['faulty']} faulty; vertical lines span the seeds"
    accuracy.set(ylim=(0, 1), ylabel="accuracy of the honest nodes", xlabel="attack", title=title)
    figure.legend(loc="outside lower center", ncols=5)

    nodes, peers = (np.array([p[k] for p in measurements["messages"]]) for k in ("nodes", "peers"))
    messages.loglog(nodes, nodes * (nodes - 1), color=colours[ALL_TO_ALL], label="n(n − 1)")
    messages.loglog(nodes, nodes * peers, "o-", color="C1", label="RPEL, fewest peers")
    messages.set(xlabel="nodes n, 10% faulty", title="Messages per round")
    messages.grid(alpha=0.3)
    messages.legend()
    return figure
