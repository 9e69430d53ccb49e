"""How fast the span falls on random MDPs, against the textbook's rates."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure

from stanchion.common.figures import new_figure
from stanchion.control import MDP, NotConvergedError
from stanchion.control.value_iteration import solve, solve_average
from stanchion.experiments._garnet import garnet
from stanchion.experiments._outcome import Claim, Outcome, Setup

DISCOUNT, SUCCESSORS = 0.99, (2, 3, 10)
SEEDS, QUICK_SEEDS = range(5), range(2)
_TOL = 1e-9


def run(setup: Setup) -> Outcome:
    seeds, states = (QUICK_SEEDS, 100) if setup.quick else (SEEDS, 1000)
    found: dict[str, Any] = {"discounted": [], "average": []}
    for successors in SUCCESSORS:
        for seed in seeds:
            mdp = MDP(**garnet(states, 4, successors, seed))
            solutions = (
                solve(mdp, discount=DISCOUNT, tol=_TOL),
                solve_average(mdp, tol=_TOL, damping=1),
            )
            for runs, solution in zip(found.values(), solutions, strict=True):
                runs.append(
                    {
                        "successors": successors,
                        "spans": solution.spans,
                        "predicted": solution.predicted_rate,
                        "observed": solution.observed_rate,
                        "assumption_holds": solution.assumption.holds,
                    }
                )
    return Outcome([*_rate_claims(found), _cycle_claim()], found, draw_figure(found))


def _rate_claims(found: dict[str, Any]) -> list[Claim]:
    claims = []
    for (criterion, runs), textbook in zip(found.items(), (DISCOUNT, 1), strict=True):
        covered = [run for run in runs if run["assumption_holds"]]
        observed, predicted = np.array([[r["observed"], r["predicted"]] for r in covered]).T
        miss = abs(observed - predicted).max()
        claims.append(
            Claim.tested(
                f"Convergence is geometric, and faster than earlier bounds ({criterion})",
                paper="a theorem, if the optimal policy is unique and unichain",
                measured=f"in the {len(covered)} of {len(runs)} models where it is, the rate is "
                f"{observed.min():.2f} to {observed.max():.2f}, against the textbook's {textbook}; "
                f"the spectrum predicts it within {miss:.3f}",
                holds=bool(observed.max() < textbook - 0.01),
            )
        )
    return claims


def _cycle_claim() -> Claim:
    cycle = MDP.from_toolbox([[[0, 1], [1, 0]]], [1, 0])
    try:
        plain = solve_average(cycle, damping=1, max_steps=1000)
    except NotConvergedError as error:
        plain = error.solution
    return Claim.tested(
        "That assumption is enough without damping",
        paper="the abstract names no other; its first version said ergodic",
        measured=f"on a cycle of two states the span is {plain.spans[-1]:g} after {plain.steps:,} "
        f"sweeps; with damping it ends in {solve_average(cycle).steps}",
        holds=bool(plain.spans[-1] < 1e-6),
    )


def draw_figure(found: dict[str, Any]) -> Figure:
    figure = new_figure(12.5, 4)
    *panels, rates = figure.subplots(1, 3)
    for axes, (criterion, runs), marker in zip(panels, found.items(), "ox", strict=True):
        for run in runs:
            colour = f"C{SUCCESSORS.index(run['successors'])}"
            axes.semilogy(
                run["spans"], colour, linewidth=1, label=f"{run['successors']} successors"
            )
            rates.plot(run["predicted"], run["observed"], marker, color=colour, fillstyle="none")
        sweeps = np.arange(max(len(run["spans"]) for run in runs))
        if criterion == "discounted":
            axes.plot(DISCOUNT**sweeps, "k--", label=f"textbook: {DISCOUNT}ᵏ")
        else:
            axes.plot(1 / (1 + sweeps), "k--", label="textbook: 1/k")
        axes.set(title=f"{criterion.title()} reward", xlabel="sweep k", ylabel="span of Tv − v")
        axes.set_ylim(1e-14, 3)
        lines = {line.get_label(): line for line in axes.lines}
        axes.legend(handles=lines.values(), loc="lower center", ncols=2)
    rates.axline((0.5, 0.5), slope=1, color="grey", linewidth=1)
    rates.set(xlabel="predicted", ylabel="observed", title="Rates: discounted (○) and average (×)")
    return figure
