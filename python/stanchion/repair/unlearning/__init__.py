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
from stanchion.repair.unlearning._folder import Reply, Report, unlearn_files  # noqa: E402
from stanchion.repair.unlearning._language import unlearn_language_model  # noqa: E402
from stanchion.repair.unlearning._loops import History, unlearn_classifier  # noqa: E402
from stanchion.repair.unlearning._step import Step, Unlearner  # noqa: E402

__all__ = [
    "ForgetQuality",
    "History",
    "Reply",
    "Report",
    "Scores",
    "Step",
    "Unlearner",
    "forget_quality",
    "score_classifier",
    "truth_ratios",
    "unlearn_classifier",
    "unlearn_files",
    "unlearn_language_model",
]
