"""What float64 and the linear programs can resolve."""

import numpy as np

ROUNDING = 4 * float(np.finfo(np.float64).eps)  # of a sweep, relative to its largest value
PRECISE = {"primal_feasibility_tolerance": 1e-10, "dual_feasibility_tolerance": 1e-10}


def require_reachable(tol: float, noise: float) -> None:
    if tol < 2 * noise:
        raise ValueError(
            f"tol must be above {4 * noise:.1g}, since float64 cannot certify less for these "
            f"rewards and this discount; got {tol:g}"
        )
