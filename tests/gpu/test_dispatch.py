"""Which kernels run for tensors on a GPU, and the routes for what they cannot hold."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from stanchion import ops
from stanchion.ops._gpu import aggregate, devices, edit, procrustes, wasserstein
from tests.gpu.fixtures import HAS_GPU


def edited(rows, **options):
    solver = ops.EditSolver(rows.T @ rows, 2, **options)
    solver.add(rows[:3], rows[3:6, :2])
    return solver.delta


# A call on a matrix of 12 × 5, its Triton kernels, and its CUDA kernels.
CALLS = {
    "wasserstein": (
        lambda x, **k: ops.wasserstein_matrix([x[:3], x[3:7], x[7:]], **k),
        {"fill_costs"},
        {"transport"},
    ),
    "procrustes": (
        lambda x, **k: ops.procrustes(x, x.flip(0) ** 2, **k),
        {"cross_covariances"},
        {"polar"},
    ),
    "cost": (lambda x, **k: ops.service_cost(x, x[0], **k), set(), {"service_costs"}),
    "gittins": (lambda x, **k: ops.gittins_index(x, x[0], weights=x, **k), set(), {"gittins"}),
    "aggregate": (
        lambda x, **k: ops.robust_aggregate(x, faulty=3, **k),
        {"squared_distances", "trimmed_means"},
        set(),
    ),
    "edit": (edited, {"sweep", "plan"}, set()),
}
every_call = pytest.mark.parametrize(("call", "triton", "cuda"), CALLS.values(), ids=CALLS)


def random(*shape, seed=0):
    return torch.from_numpy(np.random.default_rng(seed).random(shape))


def assert_as_reference(found, call, rows, tolerance=1e-10):
    expected = call(rows.cpu(), backend="reference")
    torch.testing.assert_close(found.cpu(), expected, rtol=tolerance, atol=tolerance)


@every_call
def test_auto_stays_on_the_gpu_and_leaves_the_input_alone(gpu, launches, call, triton, cuda):
    rows = random(5, 12).to(gpu).T.requires_grad_()
    found = call(rows)
    assert (found.device, found.requires_grad, launches) == (gpu, False, triton | cuda)
    assert_as_reference(found, call, rows)
    assert torch.equal(rows.cpu(), random(5, 12).T)


@every_call
def test_auto_does_without_what_is_not_installed(gpu, launches, monkeypatch, call, triton, cuda):
    rows = random(12, 5).to(gpu)
    monkeypatch.setattr(devices, "_cuda_module", lambda: None)
    assert_as_reference(call(rows), call, rows)
    assert launches == triton
    if cuda:
        with pytest.raises(RuntimeError, match="nvcc was not found"):
            call(rows, backend="cuda")
    launches.clear()
    if triton:
        monkeypatch.setattr(devices, "_triton_failure", lambda: "no C compiler")
        assert (call(rows).device, launches) == (gpu, set())
    monkeypatch.setattr(devices, "_has_triton", lambda: False)
    assert (call(rows).device, launches) == (gpu, set())
    with pytest.raises(RuntimeError, match=r"'\.\[gpu\]'" if triton else "it has: cpu, cuda, ref"):
        call(rows, backend="triton")


@every_call
def test_the_hosts_tensors_go_to_the_gpu_only_by_name(launches, call, triton, cuda):
    rows = random(12, 5)
    call(rows)
    assert not launches
    assert not call(rows, backend="cuda").is_cuda
    assert launches == triton | cuda


@every_call
def test_neither_tf32_nor_autocast_reaches_a_kernel(gpu, call, triton, cuda):
    rows, before = random(12, 5).to(gpu), torch.get_float32_matmul_precision()
    rows = rows if call is edited else rows.float()  # whose own product would be affected
    expected = call(rows)
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast("cuda" if HAS_GPU else "cpu"):
            assert torch.equal(call(rows), expected)
    finally:
        torch.set_float32_matmul_precision(before)


@pytest.mark.skipif(not HAS_GPU, reason="streams need a GPU")
@every_call
def test_work_follows_the_callers_stream(gpu, call, triton, cuda):
    rows, late = random(12, 5).to(gpu), torch.zeros(12, 5, dtype=torch.float64, device=gpu)
    call(rows)  # compiles
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        assert_as_reference(call(late.copy_(rows)), call, rows)


def test_tensors_on_two_devices_are_refused(gpu):
    with pytest.raises(ValueError, match="source and target must be on one device"):
        ops.procrustes(random(4, 2), random(4, 2).to(gpu))


def test_without_a_driver_all_imports_and_a_named_backend_says_why_it_cannot_run():
    source = """
import importlib.util, shutil
from stanchion import ops
if shutil.which("nvcc") or importlib.util.find_spec("stanchion._cuda"):
    from stanchion import _cuda
    assert not _cuda.runs_on(0)
for backend in ("cuda", "triton"):
    try:
        ops.procrustes([[1.0]], [[2.0]], backend=backend)
    except RuntimeError as error:
        print(error)
"""
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "0"}
    result = subprocess.run(
        [sys.executable, "-c", source], env=hidden, capture_output=True, text=True
    )
    assert result.stdout.count("is not available: torch finds no GPU") == 2, result.stderr


def test_only_pairs_with_a_large_cloud_go_to_the_cpu(gpu, monkeypatch):
    sizes, sent = [3, wasserstein.MOST_POINTS, 5, wasserstein.MOST_POINTS + 1], []
    solve = wasserstein._cpu.wasserstein_matrices
    monkeypatch.setattr(
        wasserstein._cpu, "wasserstein_matrices", lambda g, p: sent.extend(g) or solve(g, p)
    )
    clouds = [random(size, 2, seed=size) for size in sizes]
    found = ops.wasserstein_matrix([cloud.to(gpu) for cloud in clouds])
    assert [len(pair[1]) for pair in sent] == [sizes[-1]] * 3
    torch.testing.assert_close(found.cpu(), ops.wasserstein_matrix(clouds), rtol=1e-10, atol=0)


def test_duplicates_and_outliers_are_solved_on_the_gpu(gpu, monkeypatch):
    x, y = (np.vstack([random(11, 4, seed=k), [[1e9] * 4]]) for k in range(2))
    expected = ops.wasserstein_matrix([x, y, x[::-1]])
    monkeypatch.delattr(wasserstein._cpu, "wasserstein_matrices")
    found = ops.wasserstein_matrix([x, y, x[::-1]], backend="cuda")
    np.testing.assert_allclose(found, expected, rtol=1e-10)


def test_work_in_parts_equals_work_at_once(gpu, monkeypatch):
    groups = [[random(n, 3, seed=n).to(gpu) for n in range(k, 2 * k)] for k in (3, 4, 3, 2)]
    models, peers = random(9, 200).to(gpu), np.arange(36).reshape(9, 4) % 9

    def results():
        return [
            *ops.wasserstein_matrices(groups),
            ops.robust_aggregate_round(models, peers, faulty=1),
            ops.procrustes(models.T[:, :4], models.T[:, 4:]),
            edited(random(60, 40).to(gpu)),
        ]

    expected = results()
    monkeypatch.setattr(wasserstein, "_COSTS_AT_ONCE", 25)
    monkeypatch.setattr(aggregate, "_LEAST_PIECE", 64)
    monkeypatch.setattr(aggregate, "_SUMS_AT_ONCE", 1024)
    monkeypatch.setattr(procrustes, "_PART_ROWS", 64)
    monkeypatch.setattr(edit, "_TILE_BYTES", 128)
    monkeypatch.setattr(edit, "_PLAN_BLOCK", 16)
    torch.testing.assert_close(results(), expected, rtol=1e-11, atol=1e-12)


def test_indices_have_64_bits(gpu):
    # Of these 8 GiB, only some rows are ever touched.
    models, rows = torch.empty(2**23 + 3, 256, device=gpu), random(3, 256).float()
    peers = [[len(models) - 2, len(models) - 1]]
    models[0], models[-2:] = rows[0].to(gpu), rows[1:].to(gpu)
    for rule in ("nnm_trimmed_mean", "median", "geometric_median"):
        found = ops.robust_aggregate_round(models, peers, faulty=1, rule=rule)[0]
        torch.testing.assert_close(found.cpu(), ops.robust_aggregate(rows, faulty=1, rule=rule))
    sizes, (left, right) = np.array([1, len(models) - 3, 2]), np.array([[0], [2]])
    found = wasserstein._distances(wasserstein._solve_on_gpu, models, sizes, left, right, 2)
    assert found.item() == pytest.approx(ops.wasserstein_matrix([rows[:1], rows[1:]])[0, 1].item())
