from functools import partial

import numpy as np
import pytest
import torch
from scipy.linalg import orthogonal_procrustes
from scipy.spatial.transform import Rotation

from bench import measure
from stanchion import _cpu, ops

TOLERANCE = {np.float32: 3e-6, np.float64: 1e-13}
every_kernel = pytest.mark.parametrize("backend", ["cpu", "triton", "cuda"], indirect=True)
# Rows and the two widths: Jacobi's sizes, and then LAPACK's.
SHAPES = [(1, 1, 1), (5, 1, 4), (2, 3, 3), (13, 3, 2), (9, 7, 7), (64, 16, 16), (3, 9, 32)]
SHAPES += [(40, 32, 32), (20, 33, 33), (5000, 70, 40), (50, 2, 40), (17_000, 3, 3)]


def assert_optimal(source, target, maps, proper=False):
    """By von Neumann's bound, which no decomposition enters but for the singular values."""
    tolerance, maps = TOLERANCE[maps.dtype.type], maps.astype(float)
    product = source.astype(float).mT @ target.astype(float)
    tall = maps if maps.shape[-2] >= maps.shape[-1] else maps.mT
    assert np.abs(tall.mT @ tall - np.eye(tall.shape[-1])).max() < tolerance
    values = np.linalg.svd(product, compute_uv=False)
    if proper:
        assert (np.linalg.det(maps) > 0).all()
        values[..., -1] *= np.linalg.slogdet(product).sign
    gap = values.sum(-1) - (maps * product).sum((-1, -2))
    assert (np.abs(gap) <= tolerance * np.abs(values).sum(-1)).all()


def test_known_values(backend):
    source, target = np.diag([3, 2, 1]), np.diag([3, 2, -1])
    for proper, expected in [(False, [1, 1, -1]), (True, [1, 1, 1])]:
        found = ops.procrustes(source, target, proper=proper, backend=backend)
        np.testing.assert_allclose(found, np.diag(expected), atol=1e-15)


@every_kernel
@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize(("rows", "a", "b"), SHAPES)
def test_hard_input_is_solved_optimally(backend, sized, rows, a, b, dtype):
    rows = sized(rows, min(rows, 70))
    rng = np.random.default_rng(rows)
    source, target = rng.normal(size=(13, rows, a)), rng.normal(size=(13, rows, b))
    source[1] = 0
    source[2, :, -1] = target[2, :, -1] = 0
    source[3], target[3] = 1, -1
    source[4] *= np.logspace(0, -18, a)
    source[5] = source[5] * np.logspace(0, -12, a) @ np.linalg.qr(rng.normal(size=(a, a)))[0]
    source[6], target[6] = np.eye(rows, a), np.eye(rows, b)[:, ::-1]
    source[7] = source[7, :, :1]
    source[8], target[8] = source[8].round(), target[8].round()
    source[9], target[9] = source[9] * np.logspace(0, -9, a), target[9] * np.logspace(-9, 0, b)
    source, target = source.astype(dtype), target.astype(dtype)
    for proper in {False, a == b}:
        maps = ops.procrustes(source, target, proper=proper, backend=backend)
        assert maps.dtype == dtype
        assert_optimal(source, target, maps, proper)


@every_kernel
@pytest.mark.parametrize("width", [2, 3, 4, 8, 15])
def test_many_singular_problems_of_small_integers(backend, sized, width):
    shape = 2, sized(2000, 60), width // 2 + 1, width
    source, target = np.random.default_rng(0).integers(-1, 2, shape)
    maps = ops.procrustes(source, target, proper=True, backend=backend)
    assert_optimal(source, target, maps, proper=True)


@every_kernel
@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("width", [3, 16, 48])
def test_it_equals_scipy(backend, width, dtype):
    source, target = np.random.default_rng(1).normal(size=(2, 4 * width, width)).astype(dtype)
    expected, _ = orthogonal_procrustes(source.astype(float), target.astype(float))
    found = ops.procrustes(source, target, backend=backend)
    np.testing.assert_allclose(found, expected, atol=10 * TOLERANCE[dtype])
    if width == 3:
        rotation, _ = Rotation.align_vectors(target, source)
        found = ops.procrustes(source, target, proper=True, backend=backend)
        np.testing.assert_allclose(found, rotation.as_matrix().T, atol=10 * TOLERANCE[dtype])


@pytest.mark.parametrize("width", [5, 40])
def test_bits_depend_on_neither_threads_nor_batch_mates(width):
    source, target = np.random.default_rng(2).normal(size=(2, 400, 50, width))
    source[1] = 0
    with measure.threads(3):
        together = ops.procrustes(source, target)
        whole = ops.procrustes(source.reshape(-1, width), target.reshape(-1, width))
    with measure.threads(1):
        for k in (0, 7, 399):
            assert np.array_equal(together[k], ops.procrustes(source[k], target[k]))
        assert np.array_equal(
            whole, ops.procrustes(*(z.reshape(-1, width) for z in (source, target)))
        )


@pytest.mark.parametrize("width", [3, 40])
@pytest.mark.parametrize(("dtype", "power"), [(np.float32, 100), (np.float64, 900)])
def test_huge_and_tiny_values_change_nothing(dtype, power, width, backend):
    source, target = np.random.default_rng(3).normal(size=(2, 50, width)).astype(dtype)
    scales = np.exp2([power, 0, -power]).astype(dtype)[:, None, None]
    maps = ops.procrustes(source * scales, target * scales, backend=backend)
    np.testing.assert_allclose(maps, [ops.procrustes(source, target)] * 3, atol=1e-4)


@every_kernel
@pytest.mark.parametrize(("rows", "width"), [(1000, 3), (40_000, 3), (3000, 40)])
def test_float32_points_far_from_the_origin(backend, sized, rows, width):
    rows = sized(rows, min(rows, 9000))
    rng = np.random.default_rng(4)
    source, turn = (
        rng.normal(size=(rows, width)) + 1000,
        np.linalg.qr(rng.normal(size=(width, width)))[0],
    )
    found = ops.procrustes(
        source.astype(np.float32), (source @ turn).astype(np.float32), backend=backend
    )
    np.testing.assert_allclose(found, turn, atol=1e-4)


def test_tensors_strides_and_batches(backend):
    solve = partial(ops.procrustes, backend=backend)
    source = torch.randn(2, 3, 4, 9, generator=torch.Generator().manual_seed(0)).half().mT
    maps = solve(source, source.flip(-1))
    torch.testing.assert_close(maps, torch.eye(4).flip(0).expand(2, 3, 4, 4))
    assert solve(source, source.double().numpy()).dtype == torch.float64
    for width in (3, 40):
        assert solve(np.ones((0, 5, 2)), np.ones((0, 5, width))).shape == (0, 2, width)


@pytest.mark.parametrize("width", [3, 40])
def test_bad_input_is_named(width, backend):
    good = np.zeros((9, 4, width), np.float32)
    for value in (np.nan, np.inf):
        bad = good.copy()
        bad[8, 1, 2] = value
        with pytest.raises(ValueError, match=rf"target must be finite, got {value} at \[8, 1, 2\]"):
            ops.procrustes(good, bad, backend=backend)
    for other in (good[:, :3], good[0], good[..., :0], 1.0):
        with pytest.raises(ValueError, match="must have shapes"):
            ops.procrustes(good, other, backend=backend)
    with pytest.raises(ValueError, match="proper needs equal widths"):
        ops.procrustes(good, good[..., :2], proper=True, backend=backend)


@pytest.mark.parametrize("shape", [(1, 1, 1), (257, 5, 70), (2049, 257, 63), (4500, 300, 520)])
def test_the_large_product_equals_float64(shape):
    rng = np.random.default_rng(0)
    x, y = (rng.standard_normal((shape[0], width), np.float32) for width in shape[1:])
    for a, b in [(x, y), (y, y)]:
        np.testing.assert_allclose(_cpu.cross_product(a, b), a.T.astype(float) @ b, 1e-6, 3e-4)
