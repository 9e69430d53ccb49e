"""RPEL against all-to-all and fixed graphs under four attacks, and its messages at scale."""

from dataclasses import replace
from functools import partial

from stanchion.common.progress import track
from stanchion.experiments import _digits
from stanchion.experiments._outcome import Outcome, Setup
from stanchion.experiments.epidemic._claims import judge_claims
from stanchion.experiments.epidemic._figure import draw_figure
from stanchion.experiments.epidemic._runs import methods_for, train
from stanchion.train import epidemic

NODES, FAULTY, ROUNDS, PEERS, SEEDS, LARGE = 30, 6, 200, 15, range(3), 1000
QUICK = 10, 2, 20, 5, range(2), 50
SIZES = (100, 300, 1000, 3000, 10_000, 30_000, 100_000)


def run(setup: Setup) -> Outcome:
    full = NODES, FAULTY, ROUNDS, PEERS, SEEDS, LARGE
    nodes, faulty, rounds, peers, seeds, large = QUICK if setup.quick else full
    digits = _digits.bundled() if setup.quick else _digits.load(setup)
    plan = epidemic.plan(nodes, faulty, rounds, peers=peers)

    def kept(name: str, plan: epidemic.Plan, rule: str, attack: str | None, seed: int) -> object:
        return setup.kept(
            f"{name} {attack} {seed}", partial(train, digits, plan, rule, attack, seed)
        )

    methods = methods_for(plan)
    runs = {
        method: {
            attack: [kept(method, *methods[method], attack, seed) for seed in seeds]
            for attack in ("sign_flip", "foe", "alie", "dissensus")
        }
        for method in track(methods, "methods", unit="method", progress=True)
    }
    unharmed = replace(plan, nodes=nodes - faulty, faulty=0, peers=nodes - faulty - 1, trim=0)
    references = {"no faulty nodes": unharmed, "no messages": replace(unharmed, peers=0)}
    large_plan = epidemic.plan(large, large // 10, rounds // 2)
    measurements = {
        "plan": vars(plan),
        "runs": runs,
        "references": {
            name: [kept(name, reference, "mean", None, seed) for seed in seeds]
            for name, reference in references.items()
        },
        "large": {
            "plan": vars(large_plan),
            "run": kept("large", large_plan, "nnm_trimmed_mean", "foe", 0),
        },
        "messages": [vars(epidemic.plan(size, size // 10, ROUNDS)) for size in SIZES],
    }
    return Outcome(judge_claims(measurements), measurements, draw_figure(measurements))
