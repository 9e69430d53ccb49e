"""The default pipeline, on the photographs that come with scikit-image and scikit-learn."""

import warnings
from dataclasses import asdict
from typing import Any

import numpy as np
from skimage import data
from sklearn.datasets import load_sample_image

from stanchion.audit import saliency
from stanchion.experiments._outcome import Setup

# The defaults were chosen on this one alone.
TUNED_ON = "cup"
# Model-labelled boxes (left, top, right, bottom) of what the detector has no class for.
_BOXES = {
    "rocket": (290, 110, 350, 410),
    "flower": (160, 80, 450, 370),
    "tower": (20, 20, 370, 427),
}
_CUP = (172, 18, 411, 287)


def measure(setup: Setup, seed: int) -> dict[str, Any]:
    """The score of each photograph's largest object. A quick run needs no detector."""
    explainer = saliency.Explainer(seed=seed, cache=setup.runs / "replies.jsonl")
    images, boxes = {TUNED_ON: data.coffee()}, {TUNED_ON: _CUP} if setup.quick else _BOXES
    if not setup.quick:
        images |= {"astronaut": data.astronaut(), "photographer": data.camera()}
        images |= {"motorcycle": data.stereo_motorcycle()[0], "rocket": data.rocket()}
        images |= {
            "flower": load_sample_image("flower.jpg"),
            "tower": load_sample_image("china.jpg"),
        }
    found = {}
    for name, image in images.items():
        masks = None
        if name in boxes:
            left, top, right, bottom = boxes[name]
            masks = {name: np.zeros(image.shape[:2], bool)}
            masks[name][top:bottom, left:right] = True
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "masks overlap")
            scene = explainer.explain(image, masks)
        main = max(scene.objects, key=lambda each: each.geometry.area if each.geometry else 0)
        texts = {"with": scene.descriptions[0], "without": main.descriptions[0]}
        found[name] = asdict(main.score) | texts | {"is_first": main is scene.objects[0]}
    return found
