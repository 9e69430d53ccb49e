"""An intent classifier on bags of words, made to forget a tenth of its rows or one class."""

import copy
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, astuple
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import torch
from sklearn.feature_extraction.text import CountVectorizer
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from stanchion.common.training import descend, seeded, shuffled_batches
from stanchion.experiments._intents import Query, parts_per_intent, read_queries
from stanchion.experiments._outcome import Setup
from stanchion.experiments.unlearning._baselines import (
    descend_on,
    min_max_step,
    npo_loss,
    salient_half,
)
from stanchion.repair import unlearning

OURS, RETRAINED = "ROSU", "retrained"
SCENARIOS = ("a random tenth", "one class")
BATCH, _STEPS = 64, 150
_RATES = 0.003, 0.01, 0.03, 0.1
# Learning rates, and each method's own option. ROSU's ready loop runs with its defaults.
GRIDS: dict[str, list[tuple[float, float]]] = {
    "fine-tuning": list(product((*_RATES, 0.3, 1.0), [0])),
    "gradient ascent": list(product((1e-4, 3e-4, 1e-3, *_RATES), [0])),
    "gradient difference": list(product(_RATES, (0.03, 0.1, 0.3, 1))),
    "min-max": list(product(_RATES, (0.1, 0.3, 1, 3))),
    "SalUn": list(product(_RATES, (0.03, 0.1, 0.3, 1))),
    "NPO": list(product(_RATES, (0.03, 0.1, 0.3, 1))),
    "ROSU, fixed κ": list(product(_RATES, (0.1, 0.3, 1, 3))),
}

Labelled = tuple[Tensor, Tensor]


def loss_on(
    model: nn.Module, data: Labelled, rows: Any = slice(None), reduction: str = "mean"
) -> Tensor:
    return cross_entropy(model(data[0][rows]), data[1][rows], reduction=reduction)


def _with_distinct_bags(words: CountVectorizer, *parts: list[Query]) -> list[list[Query]]:
    """A row cannot be forgotten while its twin is retained."""
    first: dict[frozenset[str], Query] = {}
    analyse, known = words.build_analyzer(), frozenset(words.vocabulary_)
    return [
        [q for q in part if first.setdefault(known.intersection(analyse(q.text)), q) is q]
        for part in parts
    ]


class Problem:
    def __init__(
        self, setup: Setup, scenario: str, seed: int, *, is_for_tuning: bool = False
    ) -> None:
        known, test = (
            [query for query in split if query.domain in ("banking", "credit_cards")]
            for split in read_queries(setup)
        )
        train, unseen, spare = parts_per_intent(known, (70, 15, 15), seed)
        words = CountVectorizer(binary=True).fit(query.text for query in train)
        intents = sorted({query.intent for query in train})
        train, unseen = _with_distinct_bags(words, train, unseen)
        self.train, self.unseen, self.test = (
            (
                torch.tensor(words.transform(q.text for q in part).toarray(), dtype=torch.float32),
                torch.tensor([intents.index(q.intent) for q in part]),
            )
            for part in (train, unseen, spare if is_for_tuning else test)
        )
        self.seed, self._classes, self._is_class = seed, len(intents), scenario == "one class"
        rng, labels = np.random.default_rng(seed), self.train[1]
        is_gone = (
            labels == rng.integers(len(intents))
            if self._is_class
            else torch.tensor(rng.permutation(len(labels)) % 10 == 0)
        )
        self.forget, self.retain = (
            (self.train[0][rows], labels[rows]) for rows in (is_gone, ~is_gone)
        )
        self.original, self.retrained = self._trained(self.train), self._trained(self.retain)

    def measure(self, settings: dict[str, tuple[float, float]]) -> dict[str, dict[str, float]]:
        models = {"original": self.original, RETRAINED: self.retrained}
        models |= {OURS: self._with_rosu(3), "ROSU, two passes": self._with_rosu(2)}
        models |= {
            method: self._with_baseline(method, *setting) for method, setting in settings.items()
        }
        return {method: asdict(self._scores(model)) for method, model in models.items()}

    def best_setting(self, method: str, *, quick: bool) -> tuple[float, float]:
        def gap(setting: tuple[float, float]) -> float:
            with suppress(FloatingPointError):
                return sum(astuple(self._scores(self._with_baseline(method, *setting)).gaps(goal)))
            return np.inf

        goal = self._scores(self.retrained)
        return min(GRIDS[method][:: 8 if quick else 1], key=gap)

    def _with_rosu(self, passes: int) -> nn.Module:
        model, unseen = copy.deepcopy(self.original), None if self._is_class else self.unseen
        unlearning.unlearn_classifier(
            model, self.forget, self.retain, unseen=unseen, passes=passes, seed=self.seed
        )
        return model

    def _with_baseline(self, method: str, rate: float, option: float) -> nn.Module:
        model = copy.deepcopy(self.original)
        optimizer = torch.optim.SGD(model.parameters(), rate, momentum=0.9)
        masks = salient_half(list(model.parameters()), loss_on(model, self.forget))
        original = loss_on(model, self.forget, reduction="none").detach()
        unlearner = unlearning.Unlearner(model, optimizer, amplification=option)
        with seeded(self.seed):
            shuffled = self.forget[0], torch.randint(self._classes, self.forget[1].shape)
        for gone, kept in self._batches():
            forget = partial(loss_on, model, self.forget, gone)
            retain = partial(loss_on, model, self.retain, kept)
            match method:
                case "fine-tuning":
                    descend_on(optimizer, retain())
                case "gradient ascent":
                    descend_on(optimizer, -forget())
                case "gradient difference":
                    descend_on(optimizer, retain() - option * forget())
                case "min-max":
                    min_max_step(optimizer, forget, retain, option)
                case "SalUn":
                    descend_on(optimizer, retain() + option * loss_on(model, shuffled, gone), masks)
                case "NPO":
                    descend_on(
                        optimizer,
                        retain() + option * npo_loss(forget(reduction="none"), original[gone]),
                    )
                case _:
                    unlearner.step(forget, retain)
        return model

    def _batches(self) -> Iterator[tuple[list[int], list[int]]]:
        gone, kept = (
            shuffled_batches(len(data[1]), BATCH, self.seed) for data in (self.forget, self.retain)
        )
        return ((next(gone), next(kept)) for _ in range(_STEPS))

    def _scores(self, model: nn.Module) -> unlearning.Scores:
        return unlearning.score_classifier(
            model, forget=self.forget, retain=self.retain, test=self.test
        )

    def _trained(self, data: Labelled) -> nn.Module:
        with seeded(self.seed):
            model = nn.Sequential(
                nn.Linear(data[0].shape[1], 32), nn.ReLU(), nn.Linear(32, self._classes)
            )
        options: dict[str, Any] = {
            "epochs": 20,
            "batch_size": BATCH,
            "rate": 5e-3,
            "seed": self.seed,
        }
        descend(model.parameters(), partial(loss_on, model, data), len(data[1]), **options)
        return model
