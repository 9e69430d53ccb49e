import json

import numpy as np
import pytest

from stanchion.experiments.editing import _baselines
from stanchion.experiments.editing._claims import judge_claims


@pytest.fixture
def problem():
    rng = np.random.default_rng(0)
    ordinary = rng.normal(size=(400, 12)) * np.geomspace(0.01, 1, 12)
    draws = [rng.normal(size=(2, 3, width)).astype(np.float32) for width in (12, 5)]
    return (ordinary.T @ ordinary / 400).astype(np.float32), *draws


def test_memit_follows_its_published_formula(problem):
    moment, keys, errors = problem
    rule = _baselines.Memit(moment, 50)
    for k, r in zip(keys.astype(float), errors, strict=True):
        expected = np.linalg.solve(50 * moment.astype(float) + k.T @ k, k.T @ r)
        np.testing.assert_allclose(rule.step(k, r), expected, atol=1e-5)


def test_alpha_edit_follows_its_published_formula(problem):
    moment, keys, errors = problem
    vectors, values, _ = np.linalg.svd(moment)
    null = vectors[:, values < 0.02] @ vectors[:, values < 0.02].T
    rule, earlier = _baselines.AlphaEdit(moment), 0
    assert 3 < np.trace(null) < 9
    for k, r in zip(keys, errors, strict=True):
        expected = np.linalg.solve(null @ (k.T @ k + earlier) + 10 * np.eye(12), null @ k.T @ r)
        np.testing.assert_allclose(rule.step(k, r), expected, atol=1e-5)
        earlier += k.T @ k


@pytest.mark.filterwarnings("ignore:the text has")
def test_the_quick_run_writes_verdicts_that_follow_its_measurements(stanchion, tmp_path):
    assert stanchion("reproduce", "editing", "--quick", "--output", tmp_path)[0] == 0
    assert (tmp_path / "figure.png").read_bytes().startswith(b"\x89PNG")
    result = json.loads((tmp_path / "result.json").read_bytes())
    measured = result["measurements"]
    ours = measured["curves"]["ours, replayed"]
    assert ours[-1]["efficacy"]["value"] > measured["unedited"]["efficacy"]["value"] + 0.3
    assert result["claims"][3]["verdict"] == "holds"
    ours[0]["gap_to_batch"] = 0.1
    assert judge_claims(measured)[3].verdict == "does not hold"
