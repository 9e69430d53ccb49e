"""The abstract's claims, judged from the measurements, and their figure."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure

from stanchion.audit.forgetting import Transfer, tradeoff
from stanchion.common.figures import new_figure
from stanchion.experiments._outcome import Claim
from stanchion.experiments.forgetting._runs import CLUSTERINGS, JOINT, REPLAY, SEQUENTIAL


def over_seeds(runs: list[dict[str, Any]], interface: str) -> Transfer:
    return Transfer(np.array([run[interface] for run in runs], dtype=float))


def judge_claims(measurements: dict[str, Any]) -> list[Claim]:
    return [claim for kind, runs in measurements.items() for claim in _claims(kind, runs)]


def _claims(kind: str, runs: dict[str, Any]) -> list[Claim]:
    found = {name: over_seeds(runs[SEQUENTIAL], name) for name in runs[SEQUENTIAL][0]}
    head, probe = found["head"], found["probe"]
    losses = [-transfer.bwt for name, transfer in found.items() if name.startswith(CLUSTERINGS)]
    between = sum(-probe.bwt < loss < -head.bwt for loss in losses)
    gap = over_seeds(runs[JOINT], "head").final - head.final
    shares = {
        name: (found[name].final - head.final) / gap
        for name in ("jlt_within_task", "head_within_task", "jlt")
    }
    return [
        Claim.tested(
            f"The head forgets much and a probe little ({kind})",
            paper="87.8 points against about 2",
            measured=f"the head loses {-head.bwt:.1f} points, and a probe {-probe.bwt:.1f}",
            holds=-head.bwt > 50 and -probe.bwt < 10,
        ),
        Claim.tested(
            f"Clusters lie between the two, for all algorithms and metrics ({kind})",
            paper="five algorithms and three metrics agree",
            measured=f"{between} of {len(losses)} do; they lose {min(losses):.1f} to "
            f"{max(losses):.1f}",
            holds=between == len(losses),
        ),
        _tradeoff_claim(kind, runs[SEQUENTIAL] + runs[REPLAY]),
        Claim.tested(
            f"Tuning the head alone recovers most of the loss ({kind})",
            paper="about 74% of the gap to joint training, given the task",
            measured=f"given the task it recovers {shares['jlt_within_task']:.0%}, but the "
            "untouched head "
            f"then recovers {shares['head_within_task']:.0%}; post hoc it recovers "
            f"{shares['jlt']:.0%}",
            holds=shares["jlt"] > 0.5,
        ),
    ]


def _tradeoff_claim(kind: str, runs: list[dict[str, Any]]) -> Claim:
    found = tradeoff([over_seeds([run], "spectral") for run in runs])
    return Claim.tested(
        f"The backbone trades stability against plasticity ({kind})",
        paper="BWT and FWT correlate at −0.74",
        measured=f"they correlate at {found.correlation:.2f}, and by chance at "
        f"{found.by_chance:.2f} (p = {found.p_value:.2f})",
        holds=found.p_value < 0.05,
    )


def draw_figure(measurements: dict[str, Any]) -> Figure:
    figure = new_figure(1 + 5 * len(measurements), 4.8)
    panels = figure.subplots(1, len(measurements), squeeze=False, sharey=True)[0]
    for axes, (kind, runs) in zip(panels, measurements.items(), strict=True):
        names = [name for name in runs[SEQUENTIAL][0] if not name.endswith(("_ari", "_nmi"))]
        for k, name in enumerate(names):
            transfer = over_seeds(runs[SEQUENTIAL], name)
            learnt, finals = transfer.scores.diagonal().mean(), transfer.runs[:, -1].mean(1)
            axes.barh(k, transfer.final, color="C0", label=None if k else "after the last task")
            axes.hlines(k, finals.min(), finals.max(), color="black", linewidth=1)
            axes.plot(learnt, k, "D", color="C1", label=None if k else "just after its own task")
        axes.axvline(
            over_seeds(runs[JOINT], "head").final,
            color="grey",
            linestyle="--",
            label="joint training",
        )
        axes.set_yticks(range(len(names)), names)
        axes.set(
            xlim=(0, 102), ylim=(len(names) - 0.5, -0.5), xlabel="accuracy; lines span the seeds"
        )
        axes.set_title(f"The {kind}, trained on one task after another")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    return figure
