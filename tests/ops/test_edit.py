import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from stanchion import ops

TOLERANCE = {"float32": 1e-3, "float64": 1e-8}

# Here "cuda" is another name for "triton".
every_backend = pytest.mark.parametrize("backend", ["cpu", "reference", "cuda"], indirect=True)
every_kernel = pytest.mark.parametrize("backend", ["cpu", "triton"], indirect=True)
both_types = pytest.mark.parametrize("dtype", list(TOLERANCE))


def problem(count, width, outputs, *, seed=0, condition=10.0, coupling=0.3):
    """Keys as a layer gives them: neurons of very unequal activity, correlated, with a mean, and
    some nearly repeated. The regularizer is a multiple of their second moment."""
    rng = np.random.default_rng(seed)
    mixing = np.eye(width) + coupling * np.outer(*rng.normal(size=(2, width))) / width**0.5
    mixing *= np.geomspace(1, condition**-0.5, width)[rng.permutation(width)]
    mean = rng.normal(size=width) @ mixing
    keys = rng.normal(size=(count, width)) @ mixing + mean
    keys[1::7] = keys[: count - 1 : 7] * (1 + 1e-3 * rng.normal(size=keys[1::7].shape))
    regularizer = 0.3 * width * (mixing.T @ mixing + np.outer(mean, mean))
    return regularizer, keys, rng.normal(size=(count, outputs))


def batch(regularizer, keys, targets):
    """Ridge regression as one least-squares problem, by QR: no normal equations."""
    design = np.vstack([keys, np.linalg.cholesky(regularizer).T])
    q, r = np.linalg.qr(design)
    return np.linalg.solve(r, q[: len(keys)].T @ targets).T


def error(solver, expected):
    return np.linalg.norm(solver.delta - expected) / np.linalg.norm(expected)


@every_backend
def test_values_worked_by_hand(backend):
    solver = ops.EditSolver(np.eye(2), 1, backend=backend)
    assert solver.delta.tolist() == [[0, 0]]
    solver.add([[1, 0]], [[2]])
    solver.add([[1, 1]], [[4]])
    np.testing.assert_allclose(solver.delta, [[1.6, 1.2]])
    solver.remove([[1, 0]], [[2]])
    np.testing.assert_allclose(solver.delta, [[4 / 3, 4 / 3]])
    solver.add([[1, 0]], [[-3]])
    np.testing.assert_allclose(solver.delta, [[-0.4, 2.2]])


@every_backend
@both_types
@pytest.mark.parametrize(
    "shape", [(1, 1), (2, 33), (63, 5), (64, 32), (65, 1), (131, 70), (1100, 9)]
)
def test_any_shape_equals_the_batch(backend, sized, dtype, shape):
    count = sized(250, 8)
    regularizer, keys, targets = problem(count, sized(shape[0], min(shape[0], 140)), shape[1])
    solver = ops.EditSolver(regularizer, shape[1], dtype=dtype, backend=backend)
    for rows in np.split(np.arange(count), [1, 2, 2, 7, 23, 40, 96]):
        solver.add(keys[rows], targets[rows])
    assert solver.delta.dtype == dtype
    assert error(solver, batch(regularizer, keys, targets)) < TOLERANCE[dtype] / 10


@every_kernel
@both_types
@pytest.mark.parametrize("block", [1, 13, 10_000])
def test_ten_thousand_ill_conditioned_edits_in_any_order(backend, sized, dtype, block):
    if sized(False, True):
        pytest.skip("the interpreter would take hours")
    regularizer, keys, targets = problem(10_000, 200, 12, condition=1e6, coupling=3)
    assert np.linalg.cond(regularizer) > 1e8
    solver = ops.EditSolver(regularizer, 12, dtype=dtype, backend=backend)
    order = np.random.default_rng(block).permutation(10_000)
    for first in range(0, 10_000, block):
        solver.add(keys[order[first : first + block]], targets[order[first : first + block]])
    assert error(solver, batch(regularizer, keys, targets)) < TOLERANCE[dtype]
    for first in range(0, 1000, min(block, 1000)):
        rows = slice(first, min(first + block, 1000))
        solver.remove(keys[rows], targets[rows])
    assert error(solver, batch(regularizer, keys[1000:], targets[1000:])) < TOLERANCE[dtype]


@every_kernel
@both_types
def test_a_weak_regularizer_and_repeated_keys(backend, sized, dtype):
    regularizer, keys, targets = problem(
        *sized((3000, 100), (100, 16)), 4, condition=1e4, coupling=3
    )
    solver = ops.EditSolver(1e-6 * regularizer, 4, dtype=dtype, backend=backend)
    solver.add(keys, targets)
    assert error(solver, batch(1e-6 * regularizer, keys, targets)) < TOLERANCE[dtype]


@every_backend
@pytest.mark.parametrize("seed", range(3))
def test_random_adds_and_removes(backend, sized, seed):
    regularizer, keys, targets = problem(*sized((120, 40), (12, 16)), 3, seed=seed)
    solver, rng = ops.EditSolver(regularizer, 3, backend=backend), np.random.default_rng(seed)
    held = np.zeros(len(keys), bool)
    for _ in range(sized(20, 4)):
        wanted = rng.random(len(keys)) < rng.uniform(0.1, 0.9)
        solver.add(keys[wanted & ~held], targets[wanted & ~held])
        solver.remove(keys[held & ~wanted], targets[held & ~wanted])
        held = wanted
        assert error(solver, batch(regularizer, keys[held], targets[held])) < 1e-10


def spoil(array, value):
    array = array.copy()
    array[-1] = value
    return array


@every_backend
@both_types
@pytest.mark.parametrize("count", [1, 20, 150])
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s, k, r: s.add(spoil(k, np.nan), r), "keys must be finite, got nan at row"),
        (lambda s, k, r: s.remove(k, spoil(r, np.inf)), "targets must be finite, got inf at row"),
        (lambda s, k, r: s.add(k[:, 1:], r), r"keys must have shape \(edits, \d+\)"),
        (lambda s, k, r: s.add(k, r[0]), r"targets must have shape \(edits, 3\)"),
        (lambda s, k, r: s.add(k, r[1:]), "targets must have a row per key"),
        (lambda s, k, r: s.add(spoil(k, 1e200), r), "too large for float"),
        (lambda s, k, r: s.add(spoil(k, 9), spoil(r, 1e308)), "too large for float"),
        (
            lambda s, k, r: s.remove(spoil(k, 1e3), r),
            "cannot be removed without losing definiteness",
        ),
    ],
)
def test_a_rejected_call_changes_nothing(backend, sized, dtype, count, call, message):
    held, count = sized((160, count), (2, 1 + count // 80))
    regularizer, keys, targets = problem(held + sized(10, 1), sized(70, 9), 3)
    solver, twin = (ops.EditSolver(regularizer, 3, dtype=dtype, backend=backend) for _ in "ab")
    for each in (solver, twin):
        each.add(keys[:held], targets[:held])
    with pytest.raises(ValueError, match=message):
        call(solver, keys[:count], targets[:count])
    for each in (solver, twin):
        each.add(keys[held:], targets[held:])
    np.testing.assert_array_equal(solver.delta, twin.delta)


@every_kernel
def test_a_removal_that_would_leave_no_digits_is_refused_by_row(backend, sized):
    safe = sized(140, 4)
    solver = ops.EditSolver(np.eye(safe + 10), 1, backend=backend)
    keys, targets = np.diag([1.0] * safe + [1e6] * 10), np.ones((safe + 10, 1))
    solver.add(keys, targets)
    with pytest.raises(ValueError, match=rf"keys\[{safe}\] cannot be removed"):
        solver.remove(keys, targets)


@both_types
def test_the_same_bits_for_any_thread_count_and_whenever_delta_is_read(dtype):
    regularizer, keys, targets = problem(50, 700, 40)
    results, before = set(), ops.get_num_threads()
    for threads in (1, 2, 5):
        ops.set_num_threads(threads)
        solver = ops.EditSolver(regularizer, 40, dtype=dtype)
        for rows in np.split(np.arange(50), [1, 2, 10]):
            solver.add(keys[rows], targets[rows])
            if threads == 2:
                solver.delta.fill(np.nan)
        results.add(solver.delta.tobytes())
    ops.set_num_threads(before)
    assert len(results) == 1


def test_python_threads_may_share_a_solver():
    regularizer, keys, targets = problem(200, 300, 5)
    solver = ops.EditSolver(regularizer, 5)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(solver.add, keys[:, None], targets[:, None]))
    assert error(solver, batch(regularizer, keys, targets)) < 1e-10


def test_ctrl_c_takes_back_the_whole_call():
    source = """
import signal, numpy as np
from stanchion import ops
solver = ops.EditSolver(np.eye(1500), 8000)
keys, targets = np.random.default_rng(0).random((4000, 1500)), np.ones((4000, 8000))
solver.add(keys[:1], targets[:1])
before = solver.delta
signal.signal(signal.SIGALRM, signal.default_int_handler)
signal.setitimer(signal.ITIMER_REAL, 0.4)
ops.set_num_threads(1)
try:
    solver.add(keys, targets)
except KeyboardInterrupt:
    print((solver.delta == before).all())
"""
    result = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True)
    assert result.stdout == "True\n", result.stderr


@every_backend
def test_tensors_give_tensors_and_input_is_left_alone(backend):
    torch = pytest.importorskip("torch")
    regularizer, keys, targets = map(torch.from_numpy, problem(9, 20, 4))
    original, keys = regularizer.clone(), keys.T.contiguous().bfloat16().T
    solver = ops.EditSolver(regularizer, 4, dtype=torch.float32, backend=backend)
    solver.add(keys, targets.requires_grad_())
    assert solver.delta.dtype == torch.float32
    expected = batch(original.numpy(), keys.double().numpy(), targets.detach().numpy())
    np.testing.assert_allclose(solver.delta.numpy(), expected, atol=1e-5)
    assert torch.equal(regularizer, original)


@every_backend
@pytest.mark.parametrize(
    ("regularizer", "options", "message"),
    [
        (np.ones((2, 2)), {}, "regularizer must be positive definite"),
        (-np.eye(2), {}, "regularizer must be positive definite"),
        ([[2, 1], [0, 2]], {}, r"must be symmetric, got 1.0 at \[0, 1\]"),
        ([[1, 0], [0, np.nan]], {}, "regularizer must be finite"),
        (np.ones((2, 3)), {}, "regularizer must be square"),
        (1.0, {}, "regularizer must be square"),
        (np.eye(2), {"dtype": "float16"}, "dtype must be float32 or float64"),
        (np.eye(2), {"out_features": 0}, "out_features must be from 1"),
    ],
)
def test_bad_construction(backend, regularizer, options, message):
    with pytest.raises(ValueError, match=message):
        ops.EditSolver(regularizer, **{"out_features": 1} | options, backend=backend)


def test_too_large_a_regularizer_is_refused_before_it_is_copied():
    with pytest.raises(ValueError, match="1 to 65,536 rows"):
        ops.EditSolver(np.broadcast_to(1, (10**6, 10**6)), 1)
