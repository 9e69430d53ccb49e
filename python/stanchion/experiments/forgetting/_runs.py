"""An encoder and a decoder that learn intents of CLINC150, a few at a time."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from stanchion.audit import forgetting
from stanchion.common.lm.loading import load_model
from stanchion.common.lm.losses import Dialogues
from stanchion.common.training import descend, seeded
from stanchion.experiments._chat_model import mixed_precision
from stanchion.experiments._encoder import Encoder
from stanchion.experiments._intents import parts_per_intent, read_queries
from stanchion.experiments._outcome import Setup

DECODER = "distilbert/distilgpt2"
SEQUENTIAL = "sequential"
REPLAY = "replay"
FROZEN = "frozen backbone"
JOINT = "joint"
BY_TASK = "task-incremental"
CLUSTERINGS = ("spectral", "kmeans", "mixture", "ward", "deep")
_INTERFACES = {
    SEQUENTIAL: (
        "head",
        "head_within_task",
        "jlt",
        "probe",
        "paper_probe",
        *CLUSTERINGS,
    ),
    REPLAY: ("head", "jlt", "probe", "spectral"),
    FROZEN: ("head", "probe", "spectral"),
    JOINT: ("head",),
}
STRATEGIES = tuple(_INTERFACES)


class _Model(NamedTuple):
    learner: Any
    backbone: list[Tensor]
    head: list[Tensor]
    loss: Callable[[list[str], list[Any]], Tensor]
    tuning: forgetting.Tuning  # of the head on a whole task


def measure(setup: Setup, kind: str, strategy: str, seed: int) -> dict[str, Any]:
    """Each interface's scores. The encoder's sequential run is also scored task by task."""
    tasks = _tasks(setup, seed, is_text=kind == "decoder")
    with seeded(seed):
        model = (
            _decoder()
            if kind == "decoder"
            else _encoder(sum(len(set(t.test_labels)) for t in tasks), setup.quick)
        )
    if strategy == JOINT:
        columns = zip(*(vars(task).values() for task in tasks), strict=True)
        tasks = [forgetting.Task(*([row for part in parts for row in part] for parts in columns))]
    tracker_of = partial(forgetting.Tracker, model.learner, tasks, repeats=1, seed=seed)
    trackers = [(strategy, tracker_of(interfaces=_INTERFACES[strategy]))]
    if strategy == SEQUENTIAL:
        trackers.append((strategy, tracker_of(interfaces=["jlt_within_task"], tuning=model.tuning)))
        if kind == "encoder":
            trackers.append((BY_TASK, tracker_of(incremental="task")))
    stored: dict[Any, str] = {}
    for task in tasks:
        texts = task.train_inputs + [*stored.values()] * 4
        labels = task.train_labels + [*stored] * 4
        _train(model, texts, labels, is_frozen=strategy == FROZEN, seed=seed)
        if strategy == REPLAY:
            stored |= dict(zip(task.train_labels, task.train_inputs, strict=True))
        for _, tracker in trackers:
            tracker.after_task()
    scores: dict[str, Any] = defaultdict(dict)
    for name, tracker in trackers:
        scores[name] |= {interface: found.scores for interface, found in tracker.report().items()}
    return scores


def _train(
    model: _Model, texts: list[str], labels: list[Any], *, is_frozen: bool, seed: int
) -> None:
    def loss(rows: list[int]) -> Tensor:
        with mixed_precision():
            return model.loss([texts[k] for k in rows], [labels[k] for k in rows])

    groups = [
        {"params": model.head, "lr": model.tuning.rate},
        *[{"params": model.backbone}] * (not is_frozen),
    ]
    descend(groups, loss, len(texts), epochs=2, batch_size=12, rate=2e-4, seed=seed)


def _tasks(setup: Setup, seed: int, *, is_text: bool) -> list[forgetting.Task]:
    (train, test), (count, size) = read_queries(setup), (3, 3) if setup.quick else (5, 6)
    (train,) = parts_per_intent(train, [24], seed)
    intents = np.random.default_rng(seed).permutation(sorted({q.intent for q in train})).tolist()
    tasks = []
    for first in range(0, count * size, size):
        parts: list[Any] = []
        for split in (train, test):
            queries = [query for query in split if query.intent in intents[first : first + size]]
            labels = [
                q.intent.replace("_", " ") if is_text else intents.index(q.intent) for q in queries
            ]
            parts += [[query.text for query in queries], labels]
        tasks.append(forgetting.Task(*parts))
    return tasks


def _encoder(classes: int, quick: bool) -> _Model:
    encoder = Encoder(1 if quick else None)
    head = torch.nn.Linear(encoder.width, classes)
    return _Model(
        forgetting.Classifier(encoder, head),
        [weight for weight in encoder.parameters() if weight.requires_grad],
        list(head.parameters()),
        lambda texts, labels: cross_entropy(head(encoder(texts)).float(), torch.tensor(labels)),
        forgetting.Tuning(),
    )


def _decoder() -> _Model:
    """Its head is untied first, so that the embeddings stay frozen as the encoder's do."""
    model, tokenizer = load_model(DECODER, device="cpu")
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().clone())
    dialogues = Dialogues(model, tokenizer)
    return _Model(
        forgetting.LanguageModel(model, tokenizer=tokenizer),
        list(model.transformer.h.parameters()),
        [model.lm_head.weight],
        lambda texts, labels: dialogues.losses(
            dialogues.examples("task", zip(texts, labels, strict=True))
        ).mean(),
        forgetting.Tuning(epochs=5, rate=5e-4, batch_size=30),
    )
