import itertools
import tracemalloc
from functools import partial

import numpy as np
import pytest
import torch
from scipy import optimize, stats

from bench import measure
from stanchion import ops

RULES = ["nnm_trimmed_mean", "trimmed_mean", "median", "krum", "geometric_median"]
TOLERANCE = {np.float32: 2e-6, np.float64: 1e-12}

# Here "cuda" is another name for "triton".
every_backend = pytest.mark.parametrize("backend", ["cpu", "reference", "cuda"], indirect=True)
every_kernel = pytest.mark.parametrize("backend", ["cpu", "triton"], indirect=True)


def assert_equals_reference(backend, rows, faulty, rule, spread=1):
    expected = ops.robust_aggregate(rows, faulty=faulty, rule=rule, backend="reference")
    found = ops.robust_aggregate(rows, faulty=faulty, rule=rule, backend=backend)
    tolerance = max(TOLERANCE[rows.dtype.type], 1e-8 * (rule == "geometric_median"))
    assert found.dtype == rows.dtype
    rounding = 2 * np.finfo(rows.dtype).eps
    np.testing.assert_allclose(found, expected, rtol=rounding, atol=tolerance * spread)


@every_backend
def test_known_values(backend):
    rows = [[0, 0], [1, 0], [0, 2], [3, 3], [100, -100]]
    for rule, expected in zip(RULES, [(1, 1.25), (4 / 3, 2 / 3), (1, 0), (1, 0)], strict=False):
        found = ops.robust_aggregate(rows, faulty=1, rule=rule, backend=backend)
        assert found.tolist() == pytest.approx(expected)
    options = {"faulty": 0, "rule": "geometric_median", "backend": backend}
    fermat_point = ops.robust_aggregate([[-1, 0], [1, 0], [0, 5]], **options)
    assert fermat_point.tolist() == pytest.approx([0, 3**-0.5], abs=1e-9)
    assert ops.robust_aggregate([[-1, 0], [1, 0], [0, 0.5]], **options).tolist() == [0, 0.5]


@every_kernel
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("rule", RULES)
def test_every_count_of_rows_equals_the_definition(backend, sized, rule, dtype):
    rng = np.random.default_rng(0)
    for count in sized([*range(1, 38), 64, 101, 256, 300], [1, 2, 4, 7, 16, 17, 64, 65]):
        rows = rng.normal(size=(count, rng.integers(3, 150))).astype(dtype)
        assert_equals_reference(backend, rows, int(rng.integers((count + 1) // 2)), rule)


@every_kernel
def test_the_coordinate_rules_equal_scipy_and_numpy_on_long_rows_with_ties(backend, sized):
    rows = np.random.default_rng(0).integers(0, 9, (20, sized(20_011, 211))).astype(float)
    found = ops.robust_aggregate(rows, faulty=5, rule="trimmed_mean", backend=backend)
    np.testing.assert_allclose(found, stats.trim_mean(rows, 0.25), rtol=1e-14)
    found = ops.robust_aggregate(rows, faulty=0, rule="median", backend=backend)
    assert np.array_equal(found, np.median(rows, 0))


@pytest.mark.parametrize("seed", range(20))
def test_no_optimiser_finds_a_better_geometric_median(seed):
    rng = np.random.default_rng(seed)
    rows = rng.normal(size=(rng.integers(3, 9), 2)) * [1, 10.0 ** -rng.integers(3)]
    rows = rows[rng.integers(len(rows), size=9)] * rng.choice([1, 1, 1, 1e4], (9, 1))
    found = ops.robust_aggregate(rows, faulty=0, rule="geometric_median")

    def cost(point):
        return np.linalg.norm(rows - point, axis=1).sum()

    best = optimize.minimize(cost, found, method="Nelder-Mead", tol=1e-12)
    assert cost(found) <= best.fun * (1 + 1e-8)


@every_kernel
@pytest.mark.parametrize("rule", RULES)
def test_nearly_equal_tiny_and_huge_models_get_their_true_neighbours(backend, sized, rule):
    rng, (count, width) = np.random.default_rng(0), sized((32, 9000), (16, 250))
    noise = rng.normal(size=(count, width)) * rng.uniform(1, 3, (count, 1))
    for offset, spread in [(rng.normal(size=width), 1e-5), (0, 1e-26), (0, 1e30)]:
        rows = (offset + spread * noise).astype(np.float32)
        assert_equals_reference(backend, rows, 7, rule, 3 * spread)


@every_kernel
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("rule", RULES)
def test_absurd_rows_never_push_the_result_out_of_the_honest_range(backend, sized, rule, dtype):
    rng, largest = np.random.default_rng(0), np.finfo(dtype).max
    poisons = [[np.nan], [np.inf], [-np.inf], [3e38], [largest, -largest], [np.nan, -3e38, np.inf]]
    counts = sized([3, 7, 16, 41], [7, 33] if dtype == np.float64 and "geo" not in rule else [7])
    for count, values, is_whole in itertools.product(counts, poisons, [True, False]):
        faulty = (count - 1) // 2
        rows = rng.normal(size=(count, 70)).astype(dtype)
        rows[:, :5] = 0.1  # where the honest agree, the range is one value
        bad = rng.choice(count, faulty, replace=False)
        for row in bad:
            rows[row, slice(None) if is_whole else rng.integers(70)] = rng.choice(values)
        honest = np.delete(rows, bad, axis=0)
        found = ops.robust_aggregate(rows, faulty=faulty, rule=rule, backend=backend)
        assert ((honest.min(0) <= found) & (found <= honest.max(0))).all(), (count, values)


@every_backend
@pytest.mark.parametrize("rule", RULES)
def test_a_row_that_is_not_finite_is_one_of_the_faulty(rule, backend):
    rows, options = (
        np.random.default_rng(0).normal(size=(9, 130)),
        {"rule": rule, "backend": backend},
    )
    rows[8, 129] = np.nan
    expected = ops.robust_aggregate(rows[:8], faulty=1, **options)
    assert np.array_equal(ops.robust_aggregate(rows, faulty=2, **options), expected)
    rows[2, 0] = -np.inf
    with pytest.raises(ValueError, match=r"at most faulty=1 rows may hold NaN.*\[2, 8\]"):
        ops.robust_aggregate(rows, faulty=1, **options)
    for count in (1, 2):
        with pytest.raises(ValueError, match="may hold NaN"):
            ops.robust_aggregate(np.full((count, 3), np.inf), faulty=0, **options)


@every_kernel
@pytest.mark.parametrize(("nodes", "width"), [(12, 17_003), (150, 70), (1100, 5)])
@pytest.mark.parametrize("rule", RULES)
def test_a_round_has_the_bits_of_single_calls_at_any_thread_count(
    backend, sized, rule, nodes, width
):
    nodes, width = sized((nodes, width), (4, min(width, 300)))
    rng, options = np.random.default_rng(0), {"faulty": 2, "rule": rule, "backend": backend}
    models = rng.normal(size=(nodes, width)).astype(np.float32)
    peers = rng.integers(nodes - 1, size=(nodes - 1, 6))
    models[-1, 3], peers[::3, 2] = np.nan, nodes - 1
    with measure.threads(1):
        expected = [
            ops.robust_aggregate(models[[node, *pulled]], **options)
            for node, pulled in enumerate(peers)
        ]
    with measure.threads(3):
        for count in (1, len(peers)):
            found = ops.robust_aggregate_round(models, peers[:count], **options)
            assert np.array_equal(found, expected[:count])


@every_backend
def test_tensors_strides_and_empty_input(backend):
    once = partial(ops.robust_aggregate, backend=backend)
    for_each = partial(ops.robust_aggregate_round, backend=backend)
    rows = torch.randn(40, 7, generator=torch.Generator().manual_seed(0)).bfloat16().T
    found = once(rows, faulty=2)
    assert torch.equal(found, torch.from_numpy(once(rows.float().numpy(), faulty=2)))
    assert torch.equal(for_each(rows, torch.arange(1, 7)[None], faulty=2)[0], found)
    assert once(np.ones((3, 0)), faulty=1).shape == (0,)
    assert for_each(np.ones((3, 4)), np.ones((0, 2)), faulty=1).shape == (0, 4)


def test_the_rows_are_not_copied():
    rows = np.ones((16, 100_000), np.float32)
    rows[3, 3] = np.nan
    tracemalloc.start()
    ops.robust_aggregate(rows, faulty=3)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < rows.nbytes / 4


@pytest.mark.parametrize(
    ("models", "peers", "options", "message"),
    [
        (np.ones(3), [[0]], {}, r"shape \(n, d\)"),
        (np.ones((3, 2)), [[1, 2]], {"faulty": 2}, "under half of the 3 rows"),
        (np.ones((3, 2)), [[1, 2]], {"rule": "mean"}, "rule must be one of"),
        (np.ones((3, 2)), [[1, -1]], {}, r"peers\[0, 1\] must be a row from 0 to 2, got -1"),
        (np.ones((3, 2)), [[1, 0.5]], {}, "got 0.5"),
        (np.ones((1, 2)), [[0], [0]], {}, "m ≤ 1"),
        (np.ones((1, 2)), [[0] * 1024], {}, "at most 1,024 rows"),
    ],
)
def test_bad_input_is_named(models, peers, options, message):
    with pytest.raises(ValueError, match=message):
        ops.robust_aggregate_round(models, peers, **{"faulty": 0} | options)
