"""The methods, and one training run."""

import contextlib
import copy
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from stanchion.common.training import seeded
from stanchion.experiments._digits import Digits, Labelled, new_model
from stanchion.train import epidemic

OURS, FEWEST, ALL_TO_ALL, MEAN = "RPEL", "RPEL, fewest peers", "all-to-all", "plain mean"
# The paper's, but for the rate, which was chosen without attacks on held-out training images.
RATE, MOMENTUM, DECAY, BATCH, ALPHA = 0.5, 0.9, 1e-4, 25, 1.0


def methods_for(plan: epidemic.Plan) -> dict[str, tuple[epidemic.Plan, str]]:
    return {
        OURS: (plan, "nnm_trimmed_mean"),
        FEWEST: (epidemic.plan(plan.nodes, plan.faulty, plan.rounds), "nnm_trimmed_mean"),
        ALL_TO_ALL: (replace(plan, peers=plan.nodes - 1, trim=plan.faulty), "nnm_trimmed_mean"),
        MEAN: (plan, "mean"),
        "CS+": (plan, "cs_plus"),
        "GTS": (plan, "gts"),
        "ClippedGossip": (plan, "clipped_gossip"),
    }


def train(digits: Digits, plan: epidemic.Plan, rule: Any, attack: Any, seed: int) -> dict[str, Any]:
    """The honest nodes' mean and worst accuracy on the test images."""
    images, labels = digits.train
    with seeded(seed):
        start = new_model()
    nodes = []
    for rows in epidemic.dirichlet_shards(labels, plan.nodes - plan.faulty, alpha=ALPHA, seed=seed):
        model = copy.deepcopy(start)
        # torch sums the gradients, where the paper averages them.
        rate = RATE * (1 - MOMENTUM)
        optimizer = torch.optim.SGD(model.parameters(), rate, MOMENTUM, weight_decay=DECAY)
        nodes.append(epidemic.Node(model, optimizer, _batches(images[rows], labels[rows])))
    rounds: list[epidemic.Round] = []
    started = time.perf_counter()
    with contextlib.suppress(FloatingPointError):  # a defence that fails so is scored as it stands
        epidemic.simulate(nodes, plan, attack=attack, rule=rule, seed=seed, on_round=rounds.append)
    seconds = time.perf_counter() - started
    accuracies = [_accuracy(node.model, *digits.test) for node in nodes]
    return {
        "mean": np.mean(accuracies),
        "worst": min(accuracies),
        "diverged": len(rounds) < plan.rounds,
        "over_bound": sum(result.over_bound for result in rounds),
        "seconds": seconds,
    }


def _batches(images: torch.Tensor, labels: torch.Tensor) -> Iterator[Labelled]:
    while True:
        rows = torch.randperm(len(labels))[:BATCH]
        yield images[rows], labels[rows]


@torch.no_grad()
def _accuracy(model: torch.nn.Module, images: torch.Tensor, labels: torch.Tensor) -> float:
    return float((model(images).argmax(1) == labels).double().mean())
