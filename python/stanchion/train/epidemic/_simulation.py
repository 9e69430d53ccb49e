"""A whole network in one process."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, get_args

import numpy as np

from stanchion._options import check_choice, check_integer
from stanchion.common.progress import track
from stanchion.train.epidemic._attacks import Attack, combine_under_attack
from stanchion.train.epidemic._node import Node, Round
from stanchion.train.epidemic._plan import Plan, draw_peers
from stanchion.train.epidemic._rules import GraphRule, Rule, combine, fixed_graph

if TYPE_CHECKING:
    from stanchion.train.epidemic._trainer import Trainer


def simulate(
    nodes: Sequence[Node],
    plan: Plan,
    *,
    attack: Attack | None = None,
    rule: Rule = "nnm_trimmed_mean",
    seed: int = 0,
    on_round: Callable[[Round], object] | None = None,
    progress: bool = False,
) -> list[Round]:
    """Trains the honest `nodes` in place. The rest of `plan.nodes` are faulty.

    Args:
        attack: What the faulty nodes send. With None, they never answer.
        rule: One of `ops.robust_aggregate`'s, or a baseline: "mean"; or "cs_plus", "gts" or
            "clipped_gossip", which run on a fixed graph with `plan.peers` neighbours a node.
        on_round: Called after each round, for example to evaluate or to lower the learning rate.
    """
    check_choice("rule", rule, Rule)
    seed, honest = check_integer("seed", seed, 0), len(nodes)
    if not 1 <= honest <= plan.nodes:
        raise ValueError(f"nodes must number 1 to the plan's {plan.nodes:,}, got {honest:,}")
    if attack is not None:
        check_choice("attack", attack, Attack)
        if honest == plan.nodes:
            raise ValueError(
                f"nodes must be the honest ones alone, but all of the plan's {honest:,} were "
                "given, which leaves nobody to attack"
            )
    trainers = _trainers(nodes, seed)
    graph = fixed_graph(plan.nodes, plan.peers, seed) if rule in get_args(GraphRule) else None
    aggregate = partial(combine, trim=plan.trim, rule=rule, work=trainers[0].work)
    rows = np.empty((honest * (2 if attack else 1), trainers[0].size), trainers[0].dtype)
    rounds, numbers = [], range(1, plan.rounds + 1)
    for number in track(numbers, "training", total=plan.rounds, unit="round", progress=progress):
        losses = [trainer.step(number, rows[i]) for i, trainer in enumerate(trainers)]
        if graph is None:
            drawn = np.array([draw_peers(plan, seed, i, number) for i in range(honest)])
        else:
            drawn = graph[:honest]
        is_faulty = drawn >= honest
        if attack is None:
            results = aggregate(rows, np.where(is_faulty, np.arange(honest)[:, None], drawn))
        else:
            results = combine_under_attack(attack, rows, drawn, aggregate)
        for trainer, result in zip(trainers, results, strict=True):
            trainer.write(result)
        over_bound = int(np.sum(is_faulty.sum(1) > plan.trim))
        rounds.append(Round(number, float(np.mean(losses)), over_bound, {}))
        if on_round is not None:
            on_round(rounds[-1])
    return rounds


def _trainers(nodes: Sequence[Node], seed: int) -> list["Trainer"]:
    from stanchion.train.epidemic._trainer import Trainer

    trainers: list[Trainer] = []
    owners: dict[int, int] = {}
    for index, node in enumerate(nodes):
        if not isinstance(node, Node):
            raise TypeError(f"nodes[{index}] must be a Node, got {type(node).__name__}")
        trainers.append(Trainer(node, index, seed))
        if trainers[-1].layout != trainers[0].layout:
            raise ValueError(f"nodes[{index}] must have the same parameters as nodes[0]")
        for parameter in trainers[-1].parameters:
            if (owner := owners.setdefault(id(parameter), index)) != index:
                raise ValueError(
                    f"nodes[{index}] shares its model with nodes[{owner}]; give each a deep copy"
                )
    return trainers
