"""The policy with the best worst case over a set of MDPs, and whether descent can find it.

Rewards are maximised, as everywhere in `control`. A cost is a negative reward.
"""

from stanchion.control.robust_mdp._branch_and_bound import branch_and_bound
from stanchion.control.robust_mdp._descent import Descent, descend, stationarity_gap
from stanchion.control.robust_mdp._diagnosis import Diagnosis, diagnose
from stanchion.control.robust_mdp._hard_cases import counterexample, from_3sat
from stanchion.control.robust_mdp._problem import Evaluation, Problem, Solution, evaluate
from stanchion.control.robust_mdp._sets import Finite, L1Ball, Rectangular
from stanchion.control.robust_mdp._value_iteration import value_iteration

__all__ = [
    "Descent",
    "Diagnosis",
    "Evaluation",
    "Finite",
    "L1Ball",
    "Problem",
    "Rectangular",
    "Solution",
    "branch_and_bound",
    "counterexample",
    "descend",
    "diagnose",
    "evaluate",
    "from_3sat",
    "stationarity_gap",
    "value_iteration",
]
