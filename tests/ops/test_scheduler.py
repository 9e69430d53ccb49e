from fractions import Fraction
from functools import partial

import numpy as np
import pytest
import torch

from bench import measure
from stanchion import ops

every_backend = pytest.mark.parametrize("backend", ["cpu", "reference", "cuda"], indirect=True)
every_kernel = pytest.mark.parametrize("backend", ["cpu", "cuda"], indirect=True)


def exact_index(costs, weights, age):
    left = [
        (Fraction(c), Fraction(w)) for c, w in zip(costs, weights, strict=True) if c > age and w
    ]
    ratios = (
        sum(w * (min(c, stop) - Fraction(age)) for c, w in left)
        / sum(w for c, w in left if c <= stop)
        for stop, _ in left
    )
    return float(min(ratios, default=age))


@every_backend
def test_a_worked_example(backend):
    costs = ops.service_cost(100, [10, 50, 400], backend=backend)
    ages = ops.service_cost(100, [0, 5, 10, 30, 50, 200, 400, 500], backend=backend)
    assert costs.tolist() == [1050, 6250, 120_000]
    found = ops.gittins_index(costs, ages, weights=[0.5, 0.3, 0.2], backend=backend)
    expected = [2100, 1075, 26_000 / 3, 14_000 / 3, 113_750, 80_000, 120_000, 175_000]
    np.testing.assert_allclose(found, expected, rtol=1e-14)


@every_kernel
def test_a_known_size_gives_what_is_left_and_a_geometric_one_its_mean(backend):
    assert ops.gittins_index([9], [0, 2.5, 8], backend=backend).tolist() == [9, 6.5, 1]
    sizes = np.arange(1, 400)
    found = ops.gittins_index(sizes, range(20), weights=0.75**sizes, backend=backend)
    np.testing.assert_allclose(found, 4)


@every_backend
@pytest.mark.parametrize("seed", range(40))
def test_it_equals_the_definition_with_ties_weights_and_late_ages(backend, seed):
    rng = np.random.default_rng(seed)
    requests, samples, queries = rng.integers(1, [20, 24, 9])
    costs = rng.integers(0, 12, (requests, samples)) ** rng.integers(1, 8) / 4
    ages = rng.choice([*costs.ravel(), 0.1, 1.7, 1e9], (requests, queries))
    weights = rng.integers(0, 4, costs.shape) * 10.0 ** rng.integers(-6, 7, costs.shape)
    weights[:, 0] += 1
    for given in (None, weights):
        used = np.ones_like(costs) if given is None else given
        expected = [
            [exact_index(c, w, a) for a in row] for c, w, row in zip(costs, used, ages, strict=True)
        ]
        found = ops.gittins_index(costs, ages, weights=given, backend=backend)
        np.testing.assert_allclose(found, expected, rtol=1e-12)


@every_kernel
@pytest.mark.parametrize(("samples", "queries"), [(128, 16), (129, 1), (2049, 2), (3, 2049)])
def test_long_rows_equal_the_definition(backend, samples, queries):
    rng = np.random.default_rng(samples)
    costs, weights = rng.lognormal(8, 2, (2, 9, samples))
    ages = rng.lognormal(10, 2, (9, queries))
    expected = ops.gittins_index(costs, ages, weights=weights, backend="reference")
    np.testing.assert_allclose(
        ops.gittins_index(costs, ages, weights=weights, backend=backend), expected, rtol=1e-11
    )


def test_the_index_is_at_most_the_mean_cost_and_no_thread_count_changes_it():
    costs = np.random.default_rng(0).lognormal(8, 2, (3001, 64))
    with measure.threads(1):
        alone = ops.gittins_index(costs, [0, 50])
    with measure.threads(3):
        assert np.array_equal(ops.gittins_index(costs, [0, 50]), alone)
    assert (alone[:, 0] <= costs.mean(1) * (1 + 1e-12)).all()


@every_kernel
def test_leading_axes_broadcast_and_tensors_stay_tensors(backend):
    index, costs, ages = (
        partial(ops.gittins_index, backend=backend),
        torch.rand(2, 1, 5),
        torch.rand(3, 4) / 2,
    )
    found = index(costs, ages)
    assert (found.shape, found.dtype) == ((2, 3, 4), torch.float64)
    assert torch.equal(found[1, 2], index(costs[1, 0], ages[2]))
    assert index(np.ones((0, 3)), [1]).shape == (0, 1)
    assert index([1], []).shape == (0,)


@every_kernel
def test_token_counts_do_not_overflow(backend):
    assert ops.service_cost(np.int32(2**30), np.int32(2**30), backend=backend) == 1.5 * 2**60


@every_kernel
@pytest.mark.parametrize(
    ("costs", "ages", "weights", "message"),
    [
        ([1, -2], [0], None, r"costs\[1\] must be from 0"),
        ([1, 2], [np.nan], None, r"ages\[0\] must be from 0"),
        ([1, np.inf], [0], None, "got inf"),
        ([], [0], None, "n > 0"),
        ([[1], [2]], [[0]] * 3, None, "broadcast"),
        ([[1, 2]] * 2, [0], [[1, 1], [0, 0]], r"weights\[1\] must not all be 0"),
    ],
)
def test_bad_input_is_named(backend, costs, ages, weights, message):
    with pytest.raises(ValueError, match=message):
        ops.gittins_index(costs, ages, weights=weights, backend=backend)
