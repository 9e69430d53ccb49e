"""Checks a host build of the CUDA module: `python -m tests.gpu.whole_blocks LIBRARY`.

It calls the module directly, since torch would take minutes to load under a sanitizer.
"""

import sys

import numpy as np

from stanchion import ops
from tests.gpu.host_build import load

rng = np.random.default_rng(0)


def launch(name, arrays, *numbers):
    getattr(load(sys.argv[1]), name)(0, 0, *(array.ctypes.data for array in arrays), *numbers)


def check_transport(x, y):
    costs, found = ((x[:, None] - y) ** 2).sum(2), np.empty(1)
    arrays = np.array([0, len(x), 0, len(y), 0]), costs, np.empty(costs.shape, np.uint16), found
    launch("transport", arrays, 1, len(x), len(y), 2, 1e-11)
    np.testing.assert_allclose(found, ops.wasserstein_matrix([x, y])[0, 1], rtol=1e-10)


def check_polar(count, rows, columns):
    matrices = rng.normal(size=(count, rows, columns))
    matrices[0, :, 0] = 0
    found, identities = np.empty_like(matrices), np.array([np.eye(rows)] * count)
    arrays, is_proper = [matrices, found, np.zeros(1, np.int32)], rows == columns
    launch("polar", arrays, count, rows, columns, 2e-15, is_proper)
    expected = ops.procrustes(identities, matrices, proper=is_proper)
    np.testing.assert_allclose((found * matrices).sum((1, 2)), (expected * matrices).sum((1, 2)))
    np.testing.assert_allclose(np.linalg.svdvals(found), 1)


def check_scheduler():
    costs, weights, ages = np.sort(rng.random((3, 40, 6)))
    found = np.empty_like(ages)
    launch("gittins", [costs, weights, ages, np.empty((40, 6, 2)), found], 40, 6, 6)
    np.testing.assert_allclose(found, ops.gittins_index(costs, ages, weights=weights))
    launch("service_costs", [costs, ages, found], costs.size)
    np.testing.assert_allclose(found, ops.service_cost(costs, ages))


if __name__ == "__main__":
    ops.set_num_threads(1)
    for sizes in [(1, 3), (5, 7), (34, 12), (9, 35), (33, 33)]:
        check_transport(*(rng.normal(size=(size, 3)) for size in sizes))
    check_transport(*(np.vstack([rng.integers(3, size=(7, 2)), [[1e9, 0]]]) for _ in "xy"))
    for shape in [
        (33, 1, 1),
        (35, 3, 3),
        (9, 7, 7),
        (6, 5, 12),
        (5, 16, 16),
        (3, 32, 19),
        (3, 32, 32),
    ]:
        check_polar(*shape)
    check_scheduler()
