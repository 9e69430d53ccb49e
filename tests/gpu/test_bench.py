import pytest

from bench import gpu_kernels as bench
from bench import measure


@pytest.mark.parametrize(
    ("case", "sizes"),
    [
        (bench.transport, (2, 4, 8)),
        (bench.procrustes, (5, 3)),
        (bench.gittins, (50, 4)),
        (bench.aggregate, (7, 100)),
        (bench.edits, (20, 3, "float32")),
    ],
)
def test_each_peer_computes_what_its_kernel_does(gpu, monkeypatch, case, sizes):
    monkeypatch.setattr(bench, "ROUNDS", 1)
    monkeypatch.setattr(measure, "_SETTLE_SECONDS", 0)
    assert case(*sizes, gpu).errors["ours"] < 1e-4
