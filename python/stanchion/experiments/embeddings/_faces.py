"""One split of the people: trains a family of models, and upgrades each to each of the others."""

import itertools
import warnings
from typing import Any

import numpy as np
import torch

from stanchion import ops
from stanchion.common.progress import track
from stanchion.experiments.embeddings._images import Images
from stanchion.experiments.embeddings._margin_models import ARCHITECTURES, LOSSES, train_model
from stanchion.serve.embeddings import Adapter

FOLDS = 3
PLAIN, RIDGE, NOTHING = "procrustes", "with a ridge residual", "no adapter"
_COUNTS, _SHARES = (16, 32, 64, 128), (1 / 3, 2 / 3, 1)

Row = dict[str, Any]


def compare_models(images: Images, fold: int, *, quick: bool) -> list[Row]:
    """A third of the people are searched, whom no model or adapter has seen."""
    third = len(images.pixels) // FOLDS
    unseen, known = images.pixels.roll(-fold * third, 0).tensor_split([third])
    order = np.random.default_rng(fold).permutation(known.shape[0] * known.shape[1])
    counts = [*(count for count in _COUNTS if count < len(order)), len(order)]
    sizes = [round(share * len(known)) for share in _SHARES]
    kinds = list(itertools.product(sizes, ARCHITECTURES, LOSSES, range(1 if quick else 2)))
    embedded = {}
    for number, kind in enumerate(track(kinds, "Training", unit="model", progress=True)):
        options: Any = {"steps": 30 if quick else 300, "seed": 1000 * fold + number}
        model = train_model(known[: kind[0]], *kind[1:3], can_mirror=images.can_mirror, **options)
        with torch.no_grad():
            parts = (known.flatten(0, 1)[order], unseen.flatten(0, 1))
            embedded[kind] = [torch.nn.functional.normalize(model(part)).numpy() for part in parts]
    return [
        {"people": old[0], "is_same_family": old[1] == new[1]}
        | _upgrade(embedded[old], embedded[new], len(unseen), counts)
        for old, new in itertools.permutations(kinds, 2)
        if old[0] == new[0]
    ]


def _upgrade(old: list[Any], new: list[Any], people: int, counts: list[int]) -> Row:
    def rank1(queries: Any) -> float:
        """The gallery has one image of each person. Each image has its turn there."""
        gallery, asked = (rows.reshape(people, -1, rows.shape[1]) for rows in (old[1], queries))
        found = np.einsum("pif,qjf->pijq", asked, gallery).argmax(3)
        is_right = found == np.arange(people)[:, None, None]
        return float(is_right[:, ~np.eye(gallery.shape[1], dtype=bool)].mean())

    rotated = [new[1] @ ops.procrustes(new[0][:count], old[0][:count]) for count in counts]
    with warnings.catch_warnings(action="ignore"):  # about its own held-out checks, which go unused
        adapter = Adapter(center=False, identity_prior=False, whiten=False, residual="ridge")
        corrected = [adapter.fit(new[0][:n], old[0][:n]).transform(new[1]) for n in counts]
    return {
        "pairs": counts,
        "old_rank1": rank1(old[1]),
        "cosine": float(np.sum(rotated[-1] * old[1], axis=1).mean()),
        "rank1": {
            PLAIN: [*map(rank1, rotated)],
            RIDGE: [*map(rank1, corrected)],
            NOTHING: [rank1(new[1])] * len(counts),
        },
    }
