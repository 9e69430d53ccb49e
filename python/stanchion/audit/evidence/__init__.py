"""The Bayesian evidence for a line, a quadratic, and a gate that mixes two linear experts."""

from stanchion.audit.evidence._compare import Evidence, Prediction, compare
from stanchion.audit.evidence._posterior import Curvature
from stanchion.audit.evidence._priors import GaussianPrior, UniformPrior

__all__ = ["Curvature", "Evidence", "GaussianPrior", "Prediction", "UniformPrior", "compare"]
