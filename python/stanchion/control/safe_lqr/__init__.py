"""Linear feedback that is learnt from rollouts, without one action that breaks a constraint."""

from stanchion.control.safe_lqr._learn import Learned, evaluate, learn
from stanchion.control.safe_lqr._linear import Riccati, keep_inside, riccati
from stanchion.control.safe_lqr._policy import Policy
from stanchion.control.safe_lqr._rollouts import System
from stanchion.control.safe_lqr._sets import Box, EmptyActionSetError, Polytope

__all__ = [
    "Box",
    "EmptyActionSetError",
    "Learned",
    "Policy",
    "Polytope",
    "Riccati",
    "System",
    "evaluate",
    "keep_inside",
    "learn",
    "riccati",
]
