"""The authors' scores of 1,306 objects. They are similarities, so the lowest matters most."""

from dataclasses import asdict
from typing import Any

import numpy as np
from scipy import stats

from stanchion._arrays import Floats
from stanchion.audit import saliency
from stanchion.common.files.tables import read_table
from stanchion.experiments._outcome import Setup

_COLUMNS = {
    "area": "mask_area_pixels",
    "distance": "center_distance_pixels",
    "saliency": "max_gbvs",
    "is_person": "person_bin",
}
_SHUFFLES = 2000


def analyze(setup: Setup) -> dict[str, Any]:
    rows = [row for _, row in read_table(setup.find("css_objects"), ["scene", "human_all"])]

    def column(name: str) -> Floats:
        return np.array([row[name] for row in rows], float)

    scenes, people, first = (
        [r["scene"] for r in rows],
        -column("human_all"),
        -column("human_first5"),
    )
    attributes: dict[str, Any] = {option: column(name) for option, name in _COLUMNS.items()}
    models = {name[2:]: -column(name) for name in rows[0] if name.startswith("m_")}

    def biases(scores: Floats, **options: Any) -> dict[str, Any]:
        return {
            k: asdict(v)
            for k, v in saliency.biases(scores, scenes, **attributes, **options).items()
        }

    def agreement(scores: Floats) -> dict[str, Any]:
        return asdict(saliency.agreement(scores, first, scenes))

    found = {
        name: agreement(scores)
        | {"biases": biases(scores), "gaps": biases(scores, reference=people)}
        for name, scores in models.items()
    }
    heuristics = {
        "most central": -attributes["distance"],
        "most salient": attributes["saliency"],
        "largest": attributes["area"],
        "people, then size": attributes["is_person"]
        + attributes["area"] / attributes["area"].max() / 2,
        "mean of the models": np.mean([*models.values()], axis=0),
        "chance": np.zeros(len(rows)),
    }
    top_1 = np.array([each["top_1"]["value"] for each in found.values()])
    return {
        "people": agreement(-column("human_rest")) | {"biases": biases(people)},
        "models": found,
        "heuristics": {name: agreement(s)["top_1"]["value"] for name, s in heuristics.items()},
        "size_and_agreement": _against_shuffles(attributes["area"], [*models.values()], top_1),
    }


def _against_shuffles(area: Floats, models: list[Floats], top_1: Floats) -> dict[str, float]:
    """The correlation, over models, of their size bias with their agreement with people."""
    rng, ranks = np.random.default_rng(0), stats.zscore(stats.rankdata(area))
    sizes = np.array([ranks, *(rng.permutation(ranks) for _ in range(_SHUFFLES))])
    biases = sizes @ stats.zscore(stats.rankdata(models, axis=1), axis=1).T
    real, *null = stats.pearsonr(biases, top_1[None], axis=1).statistic
    return {
        "correlation": real,
        "p_value": (1 + np.sum(np.abs(null) >= abs(real))) / (1 + _SHUFFLES),
    }
