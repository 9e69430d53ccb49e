"""Value iteration that stops early, with a proof of how close it is."""

from stanchion.control.value_iteration._chain import Assumption
from stanchion.control.value_iteration._solution import AverageSolution, Solution
from stanchion.control.value_iteration._solve import solve, solve_average

__all__ = ["Assumption", "AverageSolution", "Solution", "solve", "solve_average"]
