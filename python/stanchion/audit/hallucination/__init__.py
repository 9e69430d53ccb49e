"""Hallucination detection from the transport cost between a model's sampled answers."""

from stanchion.audit.hallucination._calibration import Calibration
from stanchion.audit.hallucination._detector import Detector
from stanchion.audit.hallucination._evaluation import Evaluation, SignalQuality, evaluate
from stanchion.audit.hallucination._files import RunSummary, score_file_on
from stanchion.audit.hallucination._rows import Detection, Word
from stanchion.audit.hallucination._scores import Scores, score_states

__all__ = [
    "Calibration",
    "Detection",
    "Detector",
    "Evaluation",
    "RunSummary",
    "Scores",
    "SignalQuality",
    "Word",
    "evaluate",
    "score_file_on",
    "score_states",
]
