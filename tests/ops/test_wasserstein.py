from fractions import Fraction
from itertools import permutations
from math import lcm

import numpy as np
import pytest
from scipy.optimize import linear_sum_assignment

from stanchion import _cpu, ops
from stanchion._arrays import MAX_POINTS

TOLERANCE = {np.float32: 1e-5, np.float64: 1e-9}

every_kernel = pytest.mark.parametrize("backend", ["cpu", "triton", "cuda"], indirect=True)
both_types = pytest.mark.parametrize("dtype", list(TOLERANCE))
both_powers = pytest.mark.parametrize("p", [1, 2])


def by_assignment(x, y, p):
    """Both clouds repeated to one size, then matched one to one."""
    size = lcm(len(x), len(y))
    differences = x.astype(np.float64)[:, None] - y.astype(np.float64)[None]
    costs = np.linalg.norm(differences, axis=-1) ** p
    if len(x) == 1:  # there is only one plan
        return costs.mean() ** (1 / p)
    costs = costs[np.ix_(np.arange(size) % len(x), np.arange(size) % len(y))]
    return costs[linear_sum_assignment(costs)].mean() ** (1 / p)


def by_quantiles(x, y, p):
    """On a line, sorted order is optimal. The sum is exact, in rational numbers."""
    size = lcm(len(x), len(y))
    xs, ys = (np.sort(c.ravel()).repeat(size // len(c)).tolist() for c in (x, y))
    total = sum(abs(Fraction(a) - Fraction(b)) ** p for a, b in zip(xs, ys, strict=True))
    return float(total / size) ** (1 / p)


def distance(x, y, **options):
    return ops.wasserstein_matrix([x, y], **options)[0, 1]


def close_to(expected, dtype=np.float64):
    return pytest.approx(expected, rel=TOLERANCE[dtype], abs=0)


def with_outlier(cloud, distance):
    return np.vstack([cloud, np.full((1, cloud.shape[1]), distance)])


HARD_CASES = {
    "near duplicates": lambda x, y, rng: (x, rng.permutation(x) + 1e-6 * rng.normal(size=x.shape)),
    "common offset": lambda x, y, rng: (x + 1e5, y + 1e5),
    "scale 1e-9": lambda x, y, rng: (x * 1e-9, y * 1e-9),
    "scale 1e9": lambda x, y, rng: (x * 1e9, y * 1e9),
    "scale 1e-30": lambda x, y, rng: (x * 1e-30, y * 1e-30),
    "scale 1e30": lambda x, y, rng: (x * 1e30, y * 1e30),
    "outlier that stays": lambda x, y, rng: (with_outlier(x, 1e9), with_outlier(y[:12], 1e9)),
    "outlier at 1e30": lambda x, y, rng: (with_outlier(x, 1e30), with_outlier(y[:12], 1e30)),
    "outlier that moves": lambda x, y, rng: (with_outlier(x, 1e9), with_outlier(y, 1e9)),
    "two far clusters": lambda x, y, rng: (np.vstack([x, x + 1e6]), np.vstack([y, y + 1e6])),
    "tied costs": lambda x, y, rng: (np.sign(x), np.sign(y)),
    "all costs equal": lambda x, y, rng: (np.zeros_like(x), np.ones_like(y)),
    "1 against 1000": lambda x, y, rng: (x[:1], rng.normal(size=(1000, x.shape[1]))),
}


def test_values_worked_by_hand(backend):
    clouds = [[[0, 0], [2, 0]], [[0, 0], [1, 0], [2, 0]], [[1, 3]]]
    squares = [[0, 1 / 3, 10], [1 / 3, 0, 29 / 3], [10, 29 / 3, 0]]
    np.testing.assert_allclose(ops.wasserstein_matrix(clouds, backend=backend) ** 2, squares, 1e-12)


@every_kernel
@both_powers
def test_equals_the_best_permutation(backend, p):
    x, y = np.random.default_rng(0).normal(size=(2, 6, 3))
    costs = np.linalg.norm(x[:, None] - y, axis=-1) ** p
    best = min(costs[range(6), order].mean() for order in permutations(range(6)))
    assert distance(x, y, p=p, backend=backend) == close_to(best ** (1 / p))


@both_types
@both_powers
def test_random_shapes_equal_assignment(backend, sized, dtype, p):
    rng = np.random.default_rng(1)
    for width in [1, 2, 3, 7, 8, 15, 16, 17, 31, 128, 513, 1027] * sized(4, 1):
        x, y = (rng.normal(size=(rng.integers(1, 18), width)).astype(dtype) for _ in "xy")
        assert distance(x, y, p=p, backend=backend) == close_to(by_assignment(x, y, p), dtype)


@both_types
@both_powers
@pytest.mark.parametrize("width", [2, 40])
@pytest.mark.parametrize("case", HARD_CASES)
def test_hard_cases_equal_assignment(backend, sized, dtype, p, width, case):
    for seed in range(sized(3, 1)):
        rng = np.random.default_rng(seed)
        clouds = HARD_CASES[case](rng.normal(size=(12, width)), rng.normal(size=(18, width)), rng)
        x, y = (cloud.astype(dtype) for cloud in clouds)
        assert distance(x, y, p=p, backend=backend) == close_to(by_assignment(x, y, p), dtype)


@every_kernel
@both_powers
@pytest.mark.parametrize("sizes", [(61, 59), (128, 128), (100, 101), (300, 200)])
def test_nested_scales_on_a_line_equal_exact_arithmetic(backend, sized, p, sizes):
    sizes = sized(sizes, [size // 4 for size in sizes])
    rng = np.random.default_rng(2)
    for outliers in ([], [1e2], [1e4], [1e3, 1e6, 1e12], [1e100]):
        x, y = (np.append(rng.normal(size=n - len(outliers)), outliers)[:, None] for n in sizes)
        assert distance(x, y, p=p, backend=backend) == close_to(by_quantiles(x, y, p))


@every_kernel
@both_powers
@pytest.mark.parametrize("scale", [2.0**-1000, 2.0**-600, 2.0**600, 2.0**1000])
def test_float64_squares_may_leave_the_range(backend, p, scale):
    rng = np.random.default_rng(3)
    x, y = rng.normal(size=(7, 9)), rng.normal(size=(5, 9))
    found = distance(x * scale, y * scale, p=p, backend=backend)
    assert found / scale == close_to(by_assignment(x, y, p))


@both_types
@both_powers
@pytest.mark.parametrize("shape", [(127, 131, 128), (256, 256, 2), (500, 333, 5), (33, 31, 4096)])
def test_large_clouds_equal_pot(dtype, p, shape):
    ot = pytest.importorskip("ot")
    n, m, width = shape
    rng = np.random.default_rng(4)
    x, y = rng.normal(size=(n, width)).astype(dtype), rng.normal(size=(m, width)).astype(dtype)
    costs = ot.dist(x.astype(np.float64), y.astype(np.float64)) ** (p / 2)
    assert distance(x, y, p=p) == close_to(ot.emd2([], [], costs) ** (1 / p), dtype)


def test_reference_agrees_where_repeating_points_is_too_large():
    rng = np.random.default_rng(5)
    x, y = rng.normal(size=(53, 4)) * 1e-9, rng.normal(size=(47, 4)) * 1e-9
    assert distance(x, y, backend="reference") == close_to(distance(x, y))


@both_types
@both_powers
def test_the_same_distribution_is_exactly_zero_away(backend, dtype, p):
    rng = np.random.default_rng(6)
    x = with_outlier(rng.normal(size=(22, 37)) + 300, 1e9).astype(dtype)
    clouds = [x, x.copy(), rng.permutation(x), x.repeat(3, axis=0)]
    assert not ops.wasserstein_matrix(clouds, p=p, backend=backend).any()


@every_kernel
@both_powers
def test_is_a_metric_that_measures_shifts(backend, sized, p):
    rng = np.random.default_rng(7)
    clouds = [rng.normal(size=(rng.integers(1, 60), 3)) for _ in range(sized(12, 5))]
    d = ops.wasserstein_matrix([*clouds, clouds[0] + [3, 4, 12]], p=p, backend=backend)
    assert (d == d.T).all()
    assert (d[:, :, None] + d[None] >= d[:, None] - 1e-12).all()
    assert d[0, -1] == close_to(13)


def test_groups_are_independent(backend):
    rng = np.random.default_rng(8)
    groups = [
        [rng.normal(size=(rng.integers(1, 9), width)).astype(dtype) for _ in range(count)]
        for count, width, dtype in [(4, 3, "f4"), (0, 1, "f4"), (1, 2, "f8"), (7, 20, "f8")]
    ]
    matrices = ops.wasserstein_matrices(groups, backend=backend)
    assert [matrix.shape for matrix in matrices] == [(4, 4), (0, 0), (1, 1), (7, 7)]
    for clouds, matrix in zip(groups, matrices, strict=True):
        np.testing.assert_array_equal(matrix, ops.wasserstein_matrix(clouds, backend=backend))
    assert ops.wasserstein_matrices([], backend=backend) == []


@every_kernel
@pytest.mark.parametrize(
    ("types", "result"),
    [
        ("f2 f2", np.float32),
        (">f4 f2", np.float32),
        ("f4 f8", np.float64),
        ("i8 u1", np.float64),
    ],
)
def test_types_are_widened(backend, types, result):
    rng = np.random.default_rng(9)
    # Squared norms far above float16's largest value.
    x, y = (rng.uniform(0, 250, size=(6, 64)).astype(dtype) for dtype in types.split())
    assert distance(x, y, backend=backend).dtype == result
    assert distance(x, y, backend=backend) == close_to(by_assignment(x, y, 2), result)


def test_strided_and_read_only_input_is_left_alone(backend):
    block = np.random.default_rng(10).normal(size=(20, 30))
    block.flags.writeable = False
    x, y = block[::-2, ::3], block.T[:7, :10]
    assert distance(x, y, backend=backend) == close_to(by_assignment(x, y, 2))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_tensors_give_tensors(backend, dtype):
    torch = pytest.importorskip("torch")
    block = 200 * torch.randn(3, 32, 5, generator=torch.Generator().manual_seed(0))
    clouds = block.to(getattr(torch, dtype)).requires_grad_().transpose(1, 2)
    matrix = ops.wasserstein_matrix(clouds, backend=backend)
    assert matrix.dtype == torch.float32
    x, y = clouds[:2].detach().double().numpy()
    assert matrix[0, 1].item() == close_to(by_assignment(x, y, 2), np.float32)


@pytest.mark.parametrize("sizes", [(1, 5), (9, 6), (6, 9), (8, 8)])
def test_plan_is_feasible_and_optimal(sizes):
    rng = np.random.default_rng(11)
    x, y = (rng.normal(size=(size, 4)) for size in sizes)
    sources, targets, masses = _cpu.wasserstein_plan(x, y, 2)
    assert (masses > 0).all()
    np.testing.assert_allclose(np.bincount(sources, masses), 1 / len(x))
    np.testing.assert_allclose(np.bincount(targets, masses), 1 / len(y))
    cost = masses @ ((x[sources] - y[targets]) ** 2).sum(axis=1)
    assert cost**0.5 == close_to(by_assignment(x, y, 2))


@pytest.mark.parametrize(
    ("cloud", "error", "rule"),
    [
        ([[0, 1], [2, np.nan]], ValueError, "be finite, got nan at row 1, column 1"),
        (np.float32([[-np.inf, 0]] * 40), ValueError, "be finite, got -inf at row 0, column 0"),
        (np.zeros((0, 2)), ValueError, "not be empty"),
        (np.zeros((2, 3)), ValueError, "have the width of .*, 2, got 3"),
        (np.zeros(2), ValueError, "have shape"),
        ([[0, 1], [2]], ValueError, "be a rectangular array"),
        (np.zeros((MAX_POINTS + 1, 2)), ValueError, "have at most 16,384 points"),
        (np.ma.masked_equal([[0, 1]], 1), ValueError, "have no masked entries"),
        ([["a", "b"]], TypeError, "hold real numbers"),
        ([[1j, 0]], TypeError, "hold real numbers"),
    ],
)
def test_a_bad_cloud_is_named(backend, cloud, error, rule):
    good = np.ones((3, 2), np.float32)
    with pytest.raises(error, match=rf"^clouds\[1\] must {rule}"):
        ops.wasserstein_matrix([good, cloud], backend=backend)
    with pytest.raises(error, match=rf"^groups\[1\]\[2\] must {rule}"):
        ops.wasserstein_matrices([[good], [good, good, cloud]], backend=backend)


def test_bad_options_and_results_out_of_range_raise(backend):
    clouds = np.float32([[[3e38]], [[-3e38]]])
    with pytest.raises(ValueError, match="further apart than float32"):
        ops.wasserstein_matrix(clouds, backend=backend)
    with pytest.raises(ValueError, match="p must be 1 or 2, got 3"):
        ops.wasserstein_matrix(clouds, p=3, backend=backend)
    with pytest.raises(ValueError, match="backend must be one of"):
        ops.wasserstein_matrix(clouds, backend="gpu")


@both_types
@both_powers
@pytest.mark.parametrize("width", [64, 100, 1100])
@pytest.mark.parametrize("case", HARD_CASES)
def test_hard_cases_survive_the_rounded_bounds(dtype, p, width, case):
    rng = np.random.default_rng(12)
    clouds = HARD_CASES[case](rng.normal(size=(24, width)), rng.normal(size=(36, width)), rng)
    x, y = (cloud.astype(dtype) for cloud in clouds)
    expected = close_to(by_assignment(x, y, p), dtype)
    assert distance(x, y, p=p) == expected
    far = np.full_like(x, 1e4)  # which draws the centre of the rounding away
    assert ops.wasserstein_matrix([far, x, y], p=p)[1, 2] == expected


@pytest.mark.parametrize("seed", range(40))
def test_costs_closer_than_the_rounding_equal_pot(seed):
    ot, rng = pytest.importorskip("ot"), np.random.default_rng(seed)
    words = rng.normal(size=(rng.integers(2, 40), width := rng.integers(60, 200)))
    words *= rng.lognormal(0, seed % 3, (len(words), 1)) * rng.lognormal(0, seed % 4, width)
    x, y = (
        rng.choice(words, n) + rng.normal(size=(n, width)) * 10.0 ** -(seed % 7)
        for n in rng.integers(8, 340 if seed % 2 else 70, 2)
    )
    costs = ((x[:, None] - y) ** 2).sum(-1)
    assert distance(x, y) == close_to(ot.emd2([], [], costs, numItermax=10**7) ** 0.5)
