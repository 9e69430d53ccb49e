"""Methods that choose actions, with guarantees. None needs torch."""

from stanchion.control._errors import NotConvergedError
from stanchion.control._mdp import MDP

__all__ = ["MDP", "NotConvergedError"]
