import numpy as np
import pytest

from stanchion.experiments._outcome import Setup
from stanchion.experiments.preferences import _studies
from stanchion.experiments.preferences._report import judge_claims, pooled
from stanchion.train.preferences import simulate


def test_the_quick_run_finds_the_known_floor(quick_run):
    measured = quick_run("preferences")
    errors = pooled(measured, "two types", "errors", "Bradley-Terry")[30_000]
    assert errors.mean() + 0.375 == pytest.approx(-0.1342, abs=0.01)
    assert [claim.verdict for claim in judge_claims(measured)] == ["holds", "holds", "not testable"]
    for run in measured["simulations"]:
        run["two types"]["errors"]["30000"][0]["the default"] = 1
    assert judge_claims(measured)[1].verdict == "does not hold"


def test_a_study_of_like_minded_people(tmp_path):
    gains, days = np.random.default_rng(0).random((2, 3000))
    choices, times = simulate(2 * gains - days, boundary=1)
    people = np.arange(3000) % 10
    rows = np.c_[people, (choices > 0) | (people == 0), times, 0 * days, gains, 0 * days, days]
    path, header = tmp_path / "intertemporal_amasino.csv", ",".join(_studies._COLUMNS)
    np.savetxt(path, rows, "%.6f", ",", header=header, comments="")
    found = _studies.measure(Setup(tmp_path, False, tmp_path), "amasino", [0])
    assert (found["people"], found["rows"]) == (9, 2700)  # one always chose alike
    assert min(found["cosines"]["C = 100"][0].values()) > 0.99
