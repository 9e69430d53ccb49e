"""Eight kinds of Shapley values, exact, sampled or amortised, and what they do to reviewers."""

from stanchion.audit.shapley._amortizer import Amortizer
from stanchion.audit.shapley._attribution import Attribution, Fidelity, fidelity
from stanchion.audit.shapley._disagreement import Disagreement, compare
from stanchion.audit.shapley._estimators import exact, sample
from stanchion.audit.shapley._game import VARIANTS
from stanchion.audit.shapley._metrics import Metrics, evaluate
from stanchion.audit.shapley._study import Effect, Study, analyze_reviews

__all__ = [
    "VARIANTS",
    "Amortizer",
    "Attribution",
    "Disagreement",
    "Effect",
    "Fidelity",
    "Metrics",
    "Study",
    "analyze_reviews",
    "compare",
    "evaluate",
    "exact",
    "fidelity",
    "sample",
]
