import pytest
import torch

from bench import measure
from tests.gpu.fixtures import HAS_GPU

gpu_jobs = pytest.importorskip("bench.gpu_jobs")  # GPU hosts may lack the detector's packages


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("case", gpu_jobs.CASES)
def test_each_job_runs_at_a_small_size(gpu, monkeypatch, case):
    monkeypatch.setattr(gpu_jobs, "SHAPES", {"8B": (32, 64, 4, 2, 1)})
    monkeypatch.setattr(gpu_jobs, "VOCABULARY", 120)
    monkeypatch.setattr(gpu_jobs, "ROUNDS", 1)
    monkeypatch.setattr(gpu_jobs, "DETECTIONS", {"drawn": (2, 9, 0, 3), "given": (1, 0, 4, 3)})
    monkeypatch.setattr(gpu_jobs, "EMBEDDINGS", (200, 8))
    monkeypatch.setattr(measure, "_SETTLE_SECONDS", 0)
    if not HAS_GPU:
        monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda _: None)
        monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda _: 0)
    assert min(row.seconds["ours"][1] for row in case(gpu)) > 0
