"""The abstract's claims, judged from the measurements, and their figure."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure

from stanchion.common.figures import new_figure
from stanchion.experiments._outcome import Claim
from stanchion.experiments.safe_lqr._runs import BEST, CLIPPED, LAGRANGIAN, OURS


def excess(case: dict[str, Any]) -> float:
    """Of the worst seed's cost, over the least that any truncated policy reached."""
    policies = [run[OURS] for run in case["runs"]] + [case["fixed"][BEST]]
    costs = [policy.get("exact_cost", policy["cost"]) for policy in policies]
    return float(max(costs[:-1]) / min(costs) - 1)


def judge_claims(found: dict[str, Any]) -> list[Claim]:
    runs = [run for case in found.values() for run in case["runs"]]
    steps = sum(run[OURS]["steps"] for run in runs)
    broken = round(sum(run[OURS]["steps"] * run[OURS]["training_violations"] for run in runs))
    rates = [run[LAGRANGIAN]["training_violations"] for run in runs]
    return [
        Claim.tested(
            "No step breaks a constraint, even in training",
            paper="by construction",
            measured=f"{broken} of {steps:,} did; under a Lagrangian, {min(rates):.1%} to "
            f"{max(rates):.1%}",
            holds=broken == 0,
        ),
        *(
            Claim.tested(
                f"Policy gradient approaches the best policy of the class ({name})",
                paper="a theorem",
                measured=f"the worst seed's cost is {excess(case):.2%} above it",
                holds=excess(case) <= 0.01,
            )
            for name, case in found.items()
        ),
        Claim.not_testable(
            "The objective is weakly gradient-dominant",
            paper="a theorem",
            reason="its constants were not available; the convergence above is what it implies",
        ),
    ]


def draw_figure(found: dict[str, Any]) -> Figure:
    figure = new_figure(2.5 + 2.8 * len(found), 6.4)
    panels = figure.subplots(2, len(found), squeeze=False).T
    for (name, case), (curves, bars) in zip(found.items(), panels, strict=True):
        best = case["fixed"][BEST]["cost"]
        for colour, method in [("C0", OURS), ("C1", CLIPPED)]:
            curves.plot(
                np.mean([r[method]["curve"] for r in case["runs"]], 0), colour, label=method
            )
        curves.axhline(best, color="grey", linestyle="--", label=BEST)
        curves.set(title=name, xlabel="update", ylim=(0.8 * best, 2 * best))
        results = {m: [run[m] for run in case["runs"]] for m in (OURS, CLIPPED, LAGRANGIAN)}
        results |= {method: [result] for method, result in case["fixed"].items()}
        costs, rates = (
            [np.mean([result[what] for result in some]) for some in results.values()]
            for what in ("cost", "violations")
        )
        drawn = bars.barh(list(results), costs, color=["C3" if rate else "C2" for rate in rates])
        bars.bar_label(drawn, [f" {rate:.1%}" if rate else "" for rate in rates])
        bars.set(xlabel="final cost", xlim=(0, 1.3 * max(costs)), ylim=(len(costs) - 0.5, -0.5))
        bars.tick_params(labelleft=bars is panels[0, 1])
    panels[0, 0].set_ylabel("cost in training")
    panels[0, 0].legend()
    figure.supxlabel("Red policies break a constraint on that share of their steps", fontsize=10)
    return figure
