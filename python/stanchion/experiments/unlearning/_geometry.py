"""ROSU against plain min-max from orthogonal to aligned gradients, and a step's cost."""

import copy
import time
from collections.abc import Callable
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.nn.utils import parameters_to_vector

from stanchion.common.lm.losses import Dialogues
from stanchion.common.training import shuffled_batches
from stanchion.experiments._chat_model import load_chat_model
from stanchion.experiments.unlearning._baselines import descend_on, min_max_step
from stanchion.experiments.unlearning._classifier import Problem, loss_on
from stanchion.repair.unlearning import Unlearner

_SHARES = 0, 0.2, 0.4, 0.6, 0.8, 0.9
_CANDIDATES = 100
_RADIUS, _GROWTH, _RATE, _MAX_STEPS, _ROUNDS = 0.1, 0.1, 0.01, 300, 7


def sweep(problem: Problem) -> list[dict[str, Any]]:
    """From the most orthogonal of some retain batches, to one that mostly copies forget rows."""
    results, size = [], len(problem.forget[1])
    batches = islice(shuffled_batches(len(problem.retain[1]), size, problem.seed), _CANDIDATES)
    rows = min(batches, key=partial(_coupling, problem))
    for share in _SHARES:
        count = round(share * size)
        inputs, labels = (
            torch.cat([a[:count], b[rows[count:]]])
            for a, b in zip(problem.forget, problem.retain, strict=True)
        )
        results.append(
            {"share": share} | {m: _run(problem, (inputs, labels), m) for m in ("ROSU", "min-max")}
        )
    return results


def _coupling(problem: Problem, rows: list[int]) -> float:
    model = problem.original
    losses = loss_on(model, problem.forget), loss_on(model, problem.retain, rows)
    gradients = (torch.autograd.grad(loss, [*model.parameters()]) for loss in losses)
    forget, retain = map(parameters_to_vector, gradients)
    return abs(float(torch.cosine_similarity(forget, retain, 0)))


def _run(problem: Problem, batch: Any, method: str) -> dict[str, float]:
    """The first surrogate point; and the end, at the loss of unseen rows."""
    model = copy.deepcopy(problem.original)
    optimizer = torch.optim.SGD(model.parameters(), _RATE)
    stop = loss_on(model, problem.unseen).item()
    forget, retain = partial(loss_on, model, problem.forget), partial(loss_on, model, batch)
    unlearner, start = Unlearner(model, optimizer, radius=_RADIUS, growth=_GROWTH), retain().item()
    found: dict[str, float] = {}
    for _ in range(_MAX_STEPS):
        if method == "ROSU":
            step = unlearner.step(forget, retain)
            found = found or {
                "coupling": step.coupling,
                "surrogate": (step.surrogate_loss or start) / start - 1,
            }
        else:
            surrogate = min_max_step(optimizer, forget, retain, _RADIUS, _GROWTH)
            found = found or {"surrogate": surrogate / start - 1}
        if forget() >= stop:
            break
    return found | {
        "retain_loss": retain().item(),
        "forget_loss": forget().item(),
        "stop_loss": stop,
    }


def step_costs(*, quick: bool) -> dict[str, float]:
    """In plain AdamW steps, on all of SmolLM2's weights and batches of four short dialogues."""
    model, tokenizer = load_chat_model(2 if quick else None)
    dialogues = Dialogues(model, tokenizer)
    pair = (
        "Which of this author's novels are set by the sea, and why?",
        "Three of them are, since " * 7,
    )
    examples = dialogues.examples("pairs", [pair] * 4)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-7, fused=True)

    others = dialogues.examples("pairs", [pair[::-1]] * 4)
    losses = (lambda: dialogues.losses(others).mean()), (lambda: dialogues.losses(examples).mean())
    steps: dict[str, Callable[[], object]] = {
        "plain": lambda: descend_on(optimizer, losses[1]()),
        "three passes": partial(Unlearner(model, optimizer).step, *losses),
        "two passes": partial(Unlearner(model, optimizer, passes=2).step, *losses),
    }
    seconds: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(2 if quick else _ROUNDS):
        for name, step in steps.items():
            start = time.perf_counter()
            step()
            seconds[name].append(time.perf_counter() - start)
    return {
        name: float(np.median(np.divide(times, seconds["plain"])[1:]))
        for name, times in seconds.items()
    }
