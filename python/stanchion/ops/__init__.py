"""The compiled kernels, for NumPy arrays and torch tensors."""

from stanchion.ops._aggregate import robust_aggregate, robust_aggregate_round
from stanchion.ops._edit import EditSolver
from stanchion.ops._procrustes import procrustes
from stanchion.ops._runtime import get_num_threads, instruction_set, set_num_threads
from stanchion.ops._scheduler import gittins_index, service_cost
from stanchion.ops._wasserstein import wasserstein_matrices, wasserstein_matrix

__all__ = [
    "EditSolver",
    "get_num_threads",
    "gittins_index",
    "instruction_set",
    "procrustes",
    "robust_aggregate",
    "robust_aggregate_round",
    "service_cost",
    "set_num_threads",
    "wasserstein_matrices",
    "wasserstein_matrix",
]
