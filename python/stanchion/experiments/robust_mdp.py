"""Where subgradient descent is trapped, where it is not, and the reductions from 3-SAT."""

from functools import partial
from itertools import product
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from stanchion.common.figures import new_figure
from stanchion.control import MDP, robust_mdp
from stanchion.control.robust_mdp import Finite, L1Ball, Problem, Rectangular
from stanchion.experiments._outcome import Claim, Outcome, Setup

_CLAUSES = [(a, 2 * b, 3 * c) for a, b, c in product((1, -1), repeat=3)]
_GAPS = {"transitions": 3.645, "rewards": 4.05}
_SHOWN_STEPS = [1, 3, 10, 30, 100, 300, 1000, 3000]


def run(setup: Setup) -> Outcome:
    starts, seeds, steps, formulas = (4, 2, 300, 3) if setup.quick else (11, 10, 3000, 10)
    found = {
        "trap": setup.kept("trap", partial(_trap, starts)),
        "shortfalls": [
            setup.kept(f"seed {k}", partial(_shortfalls, k, steps)) for k in range(seeds)
        ],
        "formulas": setup.kept("formulas", partial(_formulas, formulas)),
    }
    return Outcome(judge_claims(found), found, draw_figure(found))


def _policy(first: float, second: float) -> Any:
    return [[first, 1 - first], [second, 1 - second], [1, 0]]


def _trap(starts: int) -> dict[str, Any]:
    problem = robust_mdp.counterexample()
    descend = partial(robust_mdp.descend, problem, rate=0.01)
    grid = product(np.linspace(0, 1, starts), repeat=2)
    return {
        "starts": [[*x, -descend(policy=_policy(*x)).value] for x in grid],
        "least_cost": -robust_mdp.branch_and_bound(problem).upper,
        "gap": robust_mdp.stationarity_gap(problem, _policy(0, 0)),
        "diagnosis": robust_mdp.diagnose(problem).verdict,
    }


def _shortfalls(seed: int, steps: int) -> dict[str, Any]:
    """Of descent's best value so far, as a share of the first policy's."""
    rng, found = np.random.default_rng(seed), {}
    cubes, rewards = rng.dirichlet(np.full(6, 0.2), (3, 6, 3)), rng.random((3, 6, 3))
    models = [MDP.from_quantecon(cube, rewards[0]) for cube in cubes]
    sets: dict[str, Any] = {
        "uncertain rewards": Finite(MDP.from_quantecon(cubes[0], paid) for paid in rewards),
        "sa-rectangular": Rectangular(models),
        "L1 ball": L1Ball(models[0], radius=0.3),
        "s-rectangular": Rectangular(models, by="state"),
    }
    for name, uncertainty in sets.items():
        problem, is_finite = Problem(uncertainty, discount=0.9), isinstance(uncertainty, Finite)
        best = (robust_mdp.branch_and_bound if is_finite else robust_mdp.value_iteration)(problem)
        gaps = best.upper - np.maximum.accumulate(
            robust_mdp.descend(problem, steps=steps).history[0]
        )
        found[name] = {
            "verdict": robust_mdp.diagnose(problem).verdict,
            "shares": gaps[[step for step in _SHOWN_STEPS if step <= steps]] / gaps[0],
        }
    return found


def _formulas(count: int) -> list[dict[str, Any]]:
    """Of three variables, so that only the one with all eight clauses is unsatisfiable."""
    rng, found = np.random.default_rng(0), []
    for size in [8, *rng.integers(1, 8, count - 1)]:
        clauses = rng.permutation(_CLAUSES)[:size]
        tables = np.array([*product((False, True), repeat=3)])[:, None] == (clauses > 0)
        for reduction in _GAPS:
            problem = robust_mdp.from_3sat(clauses.tolist(), reduction=reduction)  # type: ignore[arg-type]
            found.append(
                {
                    "reduction": reduction,
                    "is_satisfiable": bool(tables.any(2).all(1).any()),
                    "cost": -robust_mdp.branch_and_bound(problem, tol=0.01).value,
                }
            )
    return found


def judge_claims(found: dict[str, Any]) -> list[Claim]:
    trap, formulas = found["trap"], found["formulas"]
    costs = np.array(trap["starts"])[:, 2]
    trapped = int((costs > trap["least_cost"] + 0.1).sum())
    runs = [run for seed in found["shortfalls"] for run in seed.values()]
    shares = [run["shares"][-1] for run in runs if run["verdict"] == "guaranteed"]
    right = sum(
        abs(f["cost"] - _GAPS[f["reduction"]] * (not f["is_satisfiable"])) <= 0.01 for f in formulas
    )
    return [
        Claim.tested(
            "Descent can stop at a local minimum",
            paper="one costs 0.505, against 0.1",
            measured=f"it stays at {costs[0]:.3f}, against a certified {trap['least_cost']:.3f}; "
            f"{trapped} of {len(costs)} starts are trapped",
            holds=bool(costs[0] > trap["least_cost"] + 0.1 and trap["gap"] < 1e-9),
        ),
        Claim.tested(
            "Finding a near-optimal policy would decide 3-SAT",
            paper="two reductions",
            measured=f"the certified optimum matches the truth table in {right} of {len(formulas)}",
            holds=right == len(formulas),
        ),
        Claim.tested(
            "With a unique worst kernel or Q function, descent finds the optimum",
            paper="a theorem",
            measured=f"in {len(shares)} such problems, at most {max(shares):.2%} of the first "
            "shortfall is left",
            holds=max(shares) < 0.02,
        ),
    ]


def draw_figure(found: dict[str, Any]) -> Figure:
    figure, problem = new_figure(13, 4.3), robust_mdp.counterexample()
    landscape, diagonal, descent = figure.subplots(1, 3, width_ratios=[5, 4, 4])
    x = np.linspace(0, 1, 41)
    costs = np.array([[-robust_mdp.evaluate(problem, _policy(a, b)).value for a in x] for b in x])
    figure.colorbar(landscape.contourf(x, x, costs, 20))
    starts = np.array(found["trap"]["starts"])
    trapped = starts[starts[:, 2] > found["trap"]["least_cost"] + 0.1]
    landscape.plot(*trapped.T[:2], "o", color="C3", markeredgecolor="white", clip_on=False)
    landscape.set(
        title="The counterexample's cost, and trapped starts",
        xlabel="chance of action 0 in state 0",
    )
    landscape.set_ylabel("chance of action 0 in state 1")
    diagonal.plot(x, costs.diagonal())
    diagonal.set(
        title="Its diagonal", xlabel="both chances", ylabel="worst-case cost", ylim=(0, None)
    )
    for name in found["shortfalls"][0]:
        shares = np.max([seed[name]["shares"] for seed in found["shortfalls"]], 0).clip(1e-6)
        descent.loglog(_SHOWN_STEPS[: len(shares)], shares, "o-", label=name)
    descent.set(title="Random problems, at the worst seed", xlabel="step")
    descent.set_ylabel("share of the first shortfall, down to 10⁻⁶")
    figure.legend(loc="outside lower right", ncols=4)
    return figure
