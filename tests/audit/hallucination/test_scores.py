import subprocess
import sys

import numpy as np
import pytest

from bench import plain_detector
from stanchion.audit.hallucination import score_states
from stanchion.audit.hallucination._overlap import lexical_distance, words_of
from stanchion.audit.hallucination._scores import eigen_score
from stanchion.audit.hallucination.checking.matching import matches_any


def test_values_worked_by_hand():
    scores = score_states([[[0, 0], [2, 0]], [[0, 0], [1, 0], [2, 0]], [[1, 3]]])
    assert scores.avg_wd == pytest.approx(2.282918093)
    assert scores.eigen_wd == pytest.approx(8000.158)


def test_ten_equal_answers():
    scores = score_states([np.random.default_rng(0).normal(size=(4, 576))] * 10)
    assert scores.avg_wd == 0
    assert scores.eigen_wd == pytest.approx(29171.70)


def test_wide_states_equal_the_plain_implementation():
    rng = np.random.default_rng(1)
    clouds = [rng.normal(size=(rng.integers(1, 20), 300)) for _ in range(10)]
    scores, expected = score_states(clouds), plain_detector.scores(clouds)
    assert scores.avg_wd == pytest.approx(expected["avg_wd"], rel=1e-9)
    assert scores.eigen_wd == pytest.approx(expected["eigen_wd"], rel=1e-9)
    shifted = score_states([clouds[0], clouds[0] + 1], dimensions=None)
    assert shifted.avg_wd == pytest.approx(300**0.5)


def test_rounding_noise_does_not_set_the_bandwidth():
    rng = np.random.default_rng(2)
    common, rare = 300 * rng.normal(size=(2, 3, 64))
    exact = [common] * 9 + [rare]
    noisy = [cloud * (1 + 1e-4 * rng.normal(size=cloud.shape)) for cloud in exact]
    expected = score_states(exact).eigen_wd
    assert score_states(noisy).eigen_wd == pytest.approx(expected, rel=0.05)
    assert score_states(noisy, tol=0).eigen_wd > 1000 * expected


@pytest.mark.parametrize(
    ("clouds", "message"),
    [
        ([np.ones((2, 200))], "at least two answers, got 1"),
        ([np.ones((2, 200)), np.ones((0, 200))], r"clouds\[1\] must not be empty"),
        ([np.ones((2, 200)), np.full((1, 200), np.inf)], r"clouds\[1\] must be finite"),
    ],
)
def test_bad_clouds(clouds, message):
    with pytest.raises(ValueError, match=message):
        score_states(clouds)


def test_arrays_and_help_need_no_torch():
    source = """
import sys
sys.modules["torch"] = sys.modules["transformers"] = None
import stanchion.cli
from stanchion.audit.hallucination import Detector, score_states
print(score_states([[[0]], [[3]]]).avg_wd)
stanchion.cli.app(["--help"], standalone_mode=False)
Detector()
"""
    result = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True)
    assert result.stdout.startswith("3.0\nUsage")
    assert result.stderr.endswith("pip install '.[models]'\n")


def test_eigen_score_is_the_mean_log_determinant():
    states = np.random.default_rng(3).normal(size=(5, 40)) + 7
    gram = states @ (np.eye(40) - 1 / 40) @ states.T
    assert eigen_score(states) == pytest.approx(np.linalg.slogdet(gram + 1e-3 * np.eye(5))[1] / 5)


def test_lexical_distance():
    samples = [words_of(text) for text in ["The red fox.", "the FOX", "owl"]]
    assert lexical_distance(samples) == pytest.approx(1 - (4 / 5 + 0 + 0) / 3)


@pytest.mark.parametrize(
    ("response", "answer", "expected"),
    [
        ("It was awarded to Wilhelm Rontgen in 1901.", "Wilhelm Röntgen", True),
        ("Charles Darwin", "darwin", True),
        ("Darwin", "Charles Darwin", True),
        ("the Nile", "the Amazon", False),
        ("Parisian streets are wide", "Paris", False),
        ("in 1972", "72", False),
        ("首都是北京。", "北京", True),
        ("दिल्ली", "दाल", False),
        ("2.5", "2.7", False),
        ("-40", "40", False),
        ("3.14", "14", False),
        ("1,000 men", "1000", True),
        ("1914-1918", "1918", True),
        ("hepatitis B virus", "hepatitis A", False),
        ("The answer is A", "A", True),
        ("+", "-", False),
        ("", "Paris", False),
    ],
)
def test_labelling_rule(response, answer, expected):
    assert matches_any(response, [answer]) is expected


def test_a_common_offset_is_not_taken_for_agreement():
    clouds = np.random.default_rng(4).normal(size=(10, 6, 32))
    assert score_states(clouds + 1e4).eigen_wd == pytest.approx(score_states(clouds).eigen_wd)
