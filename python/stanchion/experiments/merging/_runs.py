"""A copy of MiniLM for each domain of CLINC150, and their merges."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize

from stanchion.common.training import descend, seeded
from stanchion.experiments._encoder import Encoder
from stanchion.experiments._intents import Query, parts_per_intent, read_queries
from stanchion.experiments._outcome import Setup
from stanchion.experiments.merging._baselines import Changes, magmax, opcm, pairwise_tsv
from stanchion.repair.merging import ContinualMerger

OURS, SEPARATE = "GS3R", "separate models"
_OWN_BASELINES = {"task arithmetic": "sum", "Iso-C": "iso-c"}
_SCALES = {
    "task arithmetic": (0.15, 0.2, 0.3, 0.45, 0.7),
    "MagMax": (0.35, 0.5, 0.7, 1.0, 1.4),
    "Iso-C": (0.5, 0.7, 1.0, 1.4, 2.0),
    "pairwise TSV": (0.7, 1.0, 1.4),
    "OPCM": (1.0, 1.4, 2.0),
    OURS: (0.5, 0.7, 1.0, 1.4),
}


class Domains:
    def __init__(self, setup: Setup, seed: int) -> None:
        train, self._test = read_queries(setup)
        train, self._tuning = parts_per_intent(train, (40, 4), seed)
        self._encoder, self._seed = Encoder(1 if setup.quick else None), seed
        self._weights: Changes = {
            k: w for k, w in self._encoder.named_parameters() if w.requires_grad and w.ndim == 2
        }
        self._base = {key: weight.detach().clone() for key, weight in self._weights.items()}
        self.names = sorted({query.domain for query in train})
        self._intents = {
            name: sorted({q.intent for q in train if q.domain == name}) for name in self.names
        }
        with seeded(seed):
            self._heads = {
                name: 20 * normalize(torch.randn(len(self._intents[name]), self._encoder.width))
                for name in self.names
            }
        self._tasks = {
            name: self._fine_tuned([q for q in train if q.domain == name]) for name in self.names
        }

    def measure(self, refine_steps: int) -> dict[str, Any]:
        """Scales are tuned on held-out training rows. The order is the seed's own."""
        order = np.random.default_rng(self._seed).permutation(self.names).tolist()
        tasks = [self._tasks[name] for name in order]
        found: dict[str, dict[str, Any]] = {
            SEPARATE: {
                "accuracies": [self._accuracy(self._tasks[name], name) for name in self.names]
            }
        }
        found["mean"] = self._scored(self._merged(order, method="mean")[1][0])
        for name, method in _OWN_BASELINES.items():
            found[name] = self._tuned(name, self._merged(order, method=method)[1][0])
        found["MagMax"] = self._tuned("MagMax", magmax(tasks))
        merger, ours = self._merged(order, every_step=True)
        for method, updates in {
            "pairwise TSV": pairwise_tsv(tasks),
            "OPCM": opcm(tasks),
            OURS: ours,
        }.items():
            found[method] = self._scored(updates[-1])
            last = dict(zip(self.names, found[method]["accuracies"], strict=True))
            drops = [
                last[name] - self._accuracy(update, name)
                for name, update in zip(order[:-1], updates, strict=False)
            ]
            found[method] |= {
                "backward_transfer": np.mean(drops),
                "by_arrival": [last[name] for name in order],
            }
            found[f"{method}, tuned"] = self._tuned(method, updates[-1])
        found["GS3R, refined"] = self._scored(
            self._update(merger.merged(refine_steps=refine_steps))
        )
        found["GS3R, rank 256"] = self._scored(self._merged(order, rank=256)[1][0])
        restored = self._merged(order, keep="weights")[1][0]
        backwards = self._merged(order[::-1])[1][0]
        found["GS3R, from weights"] = self._scored(restored)
        differences = {"reversed": backwards, "from weights": restored}
        return {
            "methods": found,
            "differences": {k: _distance(u, ours[-1]) for k, u in differences.items()},
        }

    def _merged(
        self, order: Sequence[str], *, every_step: bool = False, **options: Any
    ) -> tuple[ContinualMerger, list[Changes]]:
        merger, updates = ContinualMerger(self._base, **options), []
        for name in order:
            merger.add(
                name, {key: self._base[key] + change for key, change in self._tasks[name].items()}
            )
            if every_step or name == order[-1]:
                updates.append(self._update(merger.merged()))
        return merger, updates

    def _update(self, weights: Changes) -> Changes:
        return {key: weights[key].detach() - base for key, base in self._base.items()}

    def _fine_tuned(self, queries: list[Query]) -> Changes:
        def loss(rows: list[int]) -> Tensor:
            return cross_entropy(*self._outputs(self._encoder, [queries[k] for k in rows]))

        self._load({})
        descend(
            self._weights.values(),
            loss,
            len(queries),
            epochs=1,
            batch_size=20,
            rate=3e-4,
            seed=self._seed,
        )
        return self._update(self._weights)

    def _outputs(
        self, encode: Callable[[list[str]], Tensor], queries: list[Query]
    ) -> tuple[Tensor, Tensor]:
        domain = queries[0].domain
        labels = torch.tensor([self._intents[domain].index(query.intent) for query in queries])
        return normalize(encode([query.text for query in queries])) @ self._heads[domain].T, labels

    def _load(self, update: Changes, scale: float = 1.0) -> None:
        for key, weight in self._weights.items():
            weight.data = self._base[key] + scale * update.get(key, 0)

    def _accuracy(
        self, update: Changes, domain: str, scale: float = 1.0, *, is_for_tuning: bool = False
    ) -> float:
        self._load(update, scale)
        queries = [q for q in (self._tuning if is_for_tuning else self._test) if q.domain == domain]
        logits, labels = self._outputs(self._encoder.features, queries)
        return float((logits.argmax(1) == labels).double().mean())

    def _scored(self, update: Changes, scale: float = 1.0) -> dict[str, Any]:
        return {
            "scale": scale,
            "accuracies": [self._accuracy(update, name, scale) for name in self.names],
        }

    def _tuned(self, method: str, update: Changes) -> dict[str, Any]:
        def accuracy(scale: float) -> float:
            return sum(
                self._accuracy(update, name, scale, is_for_tuning=True) for name in self.names
            )

        return self._scored(update, max(_SCALES[method], key=accuracy))


def _distance(update: Changes, other: Changes) -> float:
    norm = torch.nn.utils.get_total_norm
    return float(norm([update[key] - other[key] for key in other]) / norm(other.values()))
