"""Queries of a new embedding model, searched in the gallery of an old one."""

from stanchion.serve.embeddings._adapter import Adapter, Matches
from stanchion.serve.embeddings._diagnosis import MismatchWarning
from stanchion.serve.embeddings._evaluation import Evaluation, Retrieval, evaluate, evaluate_files
from stanchion.serve.embeddings._files import model_of
from stanchion.serve.embeddings._rigidity import PairsNeeded, Rigidity

__all__ = [
    "Adapter",
    "Evaluation",
    "Matches",
    "MismatchWarning",
    "PairsNeeded",
    "Retrieval",
    "Rigidity",
    "evaluate",
    "evaluate_files",
    "model_of",
]
