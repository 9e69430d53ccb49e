"""The kernels compile for real chips, without spilling registers."""

import json
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from stanchion import ops
from tests.gpu.fixtures import HAS_GPU
from tests.gpu.host_build import ROOT

ARCHITECTURES = (80, 90)
SHARED_BYTES = 99 << 10  # on the chips with the least


def launch_every_tiling(dtype):
    """Sizes of 1 are among them, which Triton turns into constants."""
    rng, options = np.random.default_rng(0), {"backend": "triton"}

    def random(*shape):
        return rng.random(shape).astype(dtype)

    for width, p in [(1, 1), (128, 2), (257, 1)]:
        ops.wasserstein_matrix(random(2, 3, width), p=p, **options)
    for width in (1, 3, 32, 64):
        ops.procrustes(*random(2, 2, width), **options)
    for count, width in [(1, 1), (7, 5), (16, 32), (32, 32), (64, 32), (65, 32)]:
        for rule in ("nnm_trimmed_mean", "median", "geometric_median"):
            ops.robust_aggregate(random(count, width), faulty=0, rule=rule, **options)
    for width in (1, 16):
        solver = ops.EditSolver(np.eye(width), width, dtype=dtype, **options)
        solver.add(*random(2, 1, width))


def compile_for(architecture, launches, cache):
    result = subprocess.run(
        [sys.executable, ROOT / "tests/gpu/compile_triton.py", str(architecture)],
        input=json.dumps(launches),
        env=os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(cache)},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


@pytest.mark.skipif(HAS_GPU, reason="the other tests compile them")
def test_every_triton_kernel_compiles_as_it_is_launched(monkeypatch, tmp_path):
    interpreted = pytest.importorskip("triton.runtime.interpreter").InterpretedFunction
    launches, interpret = [], interpreted.run

    def record(kernel, *arguments, grid, warmup, **options):
        kinds = [str(a.dtype)[6:] if isinstance(a, torch.Tensor) else a for a in arguments]
        if (launch := [kernel.fn.__module__, kernel.__name__, kinds, options]) not in launches:
            launches.append(launch)
        return interpret(kernel, *arguments, grid=grid, warmup=warmup, **options)

    monkeypatch.setattr(interpreted, "run", record)
    for dtype in ("float32", "float64"):
        launch_every_tiling(dtype)
    sources = "".join(path.read_text() for path in (ROOT / "kernels/triton").glob("*.py"))
    assert {launch[1] for launch in launches} == set(re.findall(r"^def ([a-z]\w+)", sources, re.M))

    with ThreadPoolExecutor() as pool:
        for reports in pool.map(lambda a: compile_for(a, launches, tmp_path), ARCHITECTURES):
            assert len(reports) == len(launches)
            assert [
                r for r in reports if r["spilt"] or r["has_tf32"] or r["shared"] > SHARED_BYTES
            ] == []
            assert not any(r["shuffles"] for r in reports if r["name"] == "trimmed_means")


@pytest.mark.skipif(not shutil.which("nvcc"), reason="nvcc is not installed")
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_cuda_kernels_keep_to_their_registers(architecture, tmp_path):
    command = ["nvcc", "-std=c++17", "--expt-relaxed-constexpr", f"-I{ROOT}/cpp", "-Xptxas=-v"]
    command += [f"-arch=sm_{architecture}", "-cubin", ROOT / "kernels/cuda/launch.cu"]
    report = subprocess.run(
        command, cwd=tmp_path, check=True, capture_output=True, text=True
    ).stderr
    assert report.count("0 bytes stack frame, 0 bytes spill stores") == 4, report
