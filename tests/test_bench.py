import json
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from bench import (
    adapter,
    aggregate,
    edit,
    measure,
    merging,
    procrustes,
    report,
    scheduler,
    wasserstein,
)
from bench.__main__ import table_rows
from bench.contest import FASTEST, Result, hold, timings

ROOT = Path(__file__).parents[1]


@pytest.fixture(autouse=True)
def _no_pauses(monkeypatch):
    monkeypatch.setattr(measure, "_SETTLE_SECONDS", 0)


@pytest.mark.parametrize(
    "make",
    [
        lambda _: wasserstein.contest(8, 5, 2),
        lambda _: procrustes.contest(5, 12, 3),
        lambda _: procrustes.contest(1, 300, 40, 2),
        lambda _: scheduler.contest(4),
        lambda _: aggregate.contest(aggregate.NNM, 9, 100, 2),
        lambda _: aggregate.contest(aggregate.TRIMMED, 9, 100, 1, 4),
        lambda _: edit.contest(20, 3, "float64", 1, 3, reads=True),
        lambda _: edit.contest(20, 3, "float32", 30, 2),
        lambda _: merging.contest(20, 50),
        lambda folder: adapter.contest(folder, 3000, 16),
    ],
)
def test_the_peers_compute_what_we_do(make, tmp_path):
    contest = replace(make(tmp_path), rounds=2)
    errors = contest.errors(timings(contest)[1])
    assert "ours" in errors
    assert max(errors.values()) < 1e-4


def test_a_result_has_both_thread_counts_the_floor_and_the_error():
    result = hold(partial(procrustes.contest, 500, 64, 16, 0, 4))
    assert set(result.speed_ups) == set(result.speed_ups_on_one_thread) == {"NumPy", "torch"}
    assert set(result.seconds) == {"ours", "NumPy", "torch", "floor"}
    assert result.errors["ours"] < 1e-6


def filling(megabytes):
    return partial(np.ones, megabytes * 2**20, np.uint8)


def test_memory_is_what_the_call_adds():
    assert measure.peak_megabytes(filling, 100) == pytest.approx(100, abs=10)


def test_the_table_names_the_fastest_peer_and_a_missed_target():
    result = Result(
        job="Job",
        size="9",
        seconds={"ours": [0.001, 0.0021, 0.003]},
        speed_ups={"slow": 120, "quick": 2.84},
        targets={FASTEST: 3, "slow": 100},
    )
    row = (
        "| Job | 9 | 2.1 ms | quick | 2.8× |  |  |  |  | 3× quick: 2.8×, missed; 100× slow: 120× |"
    )
    assert report.markdown([result]).splitlines()[2] == row


def test_the_page_shows_the_recorded_results():
    parts = json.loads((ROOT / "bench/results.json").read_text())
    assert report.markdown(table_rows(parts)) in (ROOT / "docs/benchmarks.md").read_text()
