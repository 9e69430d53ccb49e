"""What a rotation recovers, over the number of pairs: for angular-margin models, and for text."""

from functools import partial

from stanchion.experiments._outcome import Outcome, Setup
from stanchion.experiments.embeddings import _images, _text
from stanchion.experiments.embeddings._claims import judge_claims
from stanchion.experiments.embeddings._faces import FOLDS, compare_models
from stanchion.experiments.embeddings._figure import draw_figure
from stanchion.experiments.embeddings._sentences import NEW


def run(setup: Setup) -> Outcome:
    images = _images.digits() if setup.quick else _images.read_folder(setup)
    folds = [
        setup.kept(f"faces {fold}", partial(compare_models, images, fold, quick=setup.quick))
        for fold in range(2 if setup.quick else FOLDS)
    ]
    text = {
        name: setup.kept(f"text {name}", partial(_text.measure, setup, name))
        for name in (() if setup.quick else NEW)
    }
    measurements = {"images": "digits" if setup.quick else "faces", "folds": folds, "text": text}
    return Outcome(judge_claims(measurements), measurements, draw_figure(measurements))
