"""A forget set's influence removed from a trained model, along directions that spare the rest."""

from stanchion.common.extras import require_extra

require_extra("models")

from stanchion.repair.unlearning._evaluation import (  # noqa: E402
    ForgetQuality,
    Scores,
    forget_quality,
    score_classifier,
    truth_ratios,
)
from stanchion.repair.unlearning._loops import (  # noqa: E402
    History,
    unlearn_classifier,
    unlearn_language_model,
)
from stanchion.repair.unlearning._step import Step, Unlearner  # noqa: E402

__all__ = [
    "ForgetQuality",
    "History",
    "Scores",
    "Step",
    "Unlearner",
    "forget_quality",
    "score_classifier",
    "truth_ratios",
    "unlearn_classifier",
    "unlearn_language_model",
]
