"""Hallucination detection against a context, and against a model's other samples."""

from stanchion.audit.hallucination._calibration import Calibration
from stanchion.audit.hallucination._detector import Detector
from stanchion.audit.hallucination._evaluation import (
    Evaluation,
    SignalQuality,
    SpanQuality,
    evaluate,
)
from stanchion.audit.hallucination._files import RunSummary, read_scores, score_file_on
from stanchion.audit.hallucination._guard import Check, Guard
from stanchion.audit.hallucination._report import write_report
from stanchion.audit.hallucination._results import Detection, Word
from stanchion.audit.hallucination._scores import Scores, score_states
from stanchion.audit.hallucination._serving import run_proxy
from stanchion.audit.hallucination.checking.checker import Evidence, Sentence, Span

__all__ = [
    "Calibration",
    "Check",
    "Detection",
    "Detector",
    "Evaluation",
    "Evidence",
    "Guard",
    "RunSummary",
    "Scores",
    "Sentence",
    "SignalQuality",
    "Span",
    "SpanQuality",
    "Word",
    "evaluate",
    "read_scores",
    "run_proxy",
    "score_file_on",
    "score_states",
    "write_report",
]
