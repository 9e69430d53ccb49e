"""Our editor against batch MEMIT, one-by-one MEMIT and AlphaEdit, as the edits add up."""

from stanchion.experiments._outcome import Outcome, Setup
from stanchion.experiments.editing import _chat, _data
from stanchion.experiments.editing._claims import judge_claims
from stanchion.experiments.editing._figure import draw_figure
from stanchion.experiments.editing._long_run import perturbation_curves
from stanchion.experiments.editing._runs import (
    ALPHA_EDIT,
    BATCH,
    ONE_BY_ONE,
    ONE_BY_ONE_TUNED,
    Runs,
)

MODEL, COUNTS = "openai-community/gpt2", (100, 250, 500, 1000, _data.EDITS)
QUICK_MODEL, QUICK_COUNTS = "distilbert/distilgpt2", (8, 16)


def run(setup: Setup) -> Outcome:
    model, counts = (QUICK_MODEL, QUICK_COUNTS) if setup.quick else (MODEL, COUNTS)
    data = _data.make_up(model) if setup.quick else _data.load(setup)
    runs = Runs(model, data, counts, setup)
    curves = runs.ours() | {
        BATCH: runs.batch_memit(),
        ONE_BY_ONE: runs.one_by_one_memit(),
        ONE_BY_ONE_TUNED: runs.one_by_one_memit_tuned(),
        ALPHA_EDIT: runs.alpha_edit(),
    }
    measurements = {
        "model": model,
        "unedited": runs.unedited(),
        "grown": runs.grown(),
        "curves": curves,
        "long_run": perturbation_curves(),
    }
    if setup.matches("zsre"):
        measurements["chat"] = setup.kept(
            "chat", lambda: _chat.measure(setup, data.statistics_text)
        )
    return Outcome(judge_claims(measurements), measurements, draw_figure(measurements))
