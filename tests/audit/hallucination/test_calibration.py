from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats
from sklearn.metrics import roc_auc_score

from stanchion.audit.hallucination import Calibration, Detector, evaluate

FIXTURES = Path(__file__).parents[2] / "fixtures"


def true_probability(avg_wd, judge):
    return special.expit((avg_wd - 100) / 15 - judge)


def simulate(count, seed):
    rng = np.random.default_rng(seed)
    avg_wd, judge, noise = rng.normal(100, 30, count), rng.normal(size=count), rng.random(count)
    right = rng.random(count) > true_probability(avg_wd, judge)
    names = ("avg_wd", "judge", "lexical_distance", "correct")
    columns = (values.tolist() for values in (avg_wd, judge, noise, right))
    return [dict(zip(names, values, strict=True)) for values in zip(*columns, strict=True)]


@pytest.fixture(scope="module")
def fitted():
    return Calibration.fit(simulate(4000, 0), signals=["avg_wd", "Judge"])


def test_recovers_the_true_probability(fitted):
    for row in simulate(50, 1):
        assert fitted.predict(row) == pytest.approx(
            true_probability(row["avg_wd"], row["judge"]), abs=0.04
        )
    with pytest.raises(ValueError, match="needs judge"):
        fitted.predict({"avg_wd": 1})


def test_threshold_is_near_the_chosen_error_rate_on_new_rows(fitted):
    threshold = fitted.threshold(0.1)
    accepted = [row for row in simulate(10000, 2) if fitted.predict(row) <= threshold]
    assert np.mean([not row["correct"] for row in accepted]) == pytest.approx(0.1, abs=0.02)


def test_threshold_is_within_the_error_rate_about_nine_times_in_ten():
    # With risks uniform on [0, 1], accepting those up to t has an error rate of t / 2.
    rng, rates = np.random.default_rng(5), []
    for _ in range(1000):
        risk = rng.random(1000)
        rates.append(
            Calibration((), {}, risk[:1], risk, rng.random(1000) < risk).threshold(0.2) / 2
        )
    assert np.mean(np.array(rates) <= 0.2) == pytest.approx(0.9, abs=0.04)


def test_threshold_is_the_last_that_the_binomial_bound_allows():
    wrong = np.arange(100) >= 60
    calibration = Calibration(("a",), {}, np.zeros(2), np.arange(100) / 100, wrong)
    bounds = [
        stats.binomtest(k, 60 + k, alternative="less").proportion_ci(0.9).high for k in range(40)
    ]
    assert calibration.threshold(0.2) == (59 + np.sum(np.array(bounds) <= 0.2) - 1) / 100
    with pytest.raises(ValueError, match=r"error_rate must be at least 0\.038"):
        calibration.threshold(0.01)


def test_saved_and_loaded(fitted, tmp_path):
    path = tmp_path / "calibration.safetensors"
    fitted.save(path)
    loaded, row = Calibration.load(path), {"avg_wd": 90, "judge": 1}
    assert (loaded.predict(row), loaded.threshold(0.1)) == (
        fitted.predict(row),
        fitted.threshold(0.1),
    )
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match="is damaged"):
        Calibration.load(path)


def test_calibration_of_format_1_still_opens():
    calibration = Calibration.load(FIXTURES / "calibration_v1.safetensors")
    assert calibration.signals == ("avg_wd", "eigen_wd")
    assert calibration.settings["layer"] == 15
    expected = special.expit(0.02 * 100 + 0.1 * np.log1p(1e6) - 3)
    assert calibration.predict({"avg_wd": 100, "eigen_wd": 1e6}) == pytest.approx(expected)
    assert calibration.threshold(0.15) == 0.475


def test_detector_applies_a_calibration_and_refuses_a_foreign_one(tiny_folder):
    rows = [
        {"question": f"{k}?", "samples": ["a", "a", "b c" if k % 2 else "a"], "correct": k % 2 == 0}
        for k in range(40)
    ]
    calibration = Calibration.fit(Detector(tiny_folder, fast=True).score_rows(rows))
    assert "token_entropy" not in calibration.signals
    detector = Detector(tiny_folder, fast=True, calibration=calibration, error_rate=0.15, seed=3)
    calm, split = (detector.score("99?", samples=row["samples"]) for row in rows[:2])
    assert (calm.flagged, split.flagged) == (False, True)
    assert calm.p_wrong == calibration.predict(calm) < 0.1 < 0.9 < split.p_wrong
    assert detector.score("99?", samples=["a"] * 3, response="").flagged
    with pytest.raises(ValueError, match="rows of 3 non-empty samples, and this one has 20"):
        detector.score("99?", samples=["a"] * 20)
    with pytest.raises(ValueError, match="input, and this row has samples from the model"):
        detector.score("99?")
    with pytest.raises(ValueError, match="was fitted with layer=2, not 1"):
        Detector(tiny_folder, fast=True, calibration=calibration, layer=1)


def test_evaluation_of_a_signal_and_of_noise():
    rows = simulate(1500, 3)
    result = evaluate([*rows, {"avg_wd": 1.0}, {"correct": True, "avg_wd": None}])
    wrong = [not row["correct"] for row in rows]
    assert (result.rows, result.wrong, result.skipped) == (1500, sum(wrong), 2)
    assert list(result.signals) == ["avg_wd", "lexical_distance", "combined"]
    good, noise, combined = result.signals.values()
    assert good.auroc.value == pytest.approx(roc_auc_score(wrong, [row["avg_wd"] for row in rows]))
    assert noise.auroc.low < 0.5 < noise.auroc.high
    assert good.differences["lexical_distance"].low > 0.2
    assert combined.calibration_error < 0.04
    calmest = sorted(rows, key=lambda row: row["avg_wd"])[:750]
    assert good.rejection_curve[50] == pytest.approx(np.mean([not r["correct"] for r in calmest]))


def test_the_combination_is_scored_on_rows_that_it_has_not_seen():
    rng = np.random.default_rng(4)
    names = [f"noise_{k}" for k in range(40)]
    rows = [dict(zip(names, rng.normal(size=40), strict=True), correct=k % 2) for k in range(60)]
    assert evaluate(rows, signals=names).signals["combined"].auroc.value < 0.7


def test_ties_do_not_let_a_sorted_file_flatter_the_rejection_curve():
    rows = [{"avg_wd": 0, "correct": k < 6} for k in range(8)]
    curve = evaluate(rows).signals["avg_wd"].rejection_curve
    assert list(curve.values()) == pytest.approx([0.25] * 20)


def test_a_persons_label_overrides_the_rule():
    row = {"avg_wd": 1, "response": "buoyant", "answers": ["buoyancy"]}
    assert evaluate([row, row, row | {"correct": "Yes"}, row | {"correct": 1}]).wrong == 2


@pytest.mark.parametrize(
    ("rows", "signals", "message"),
    [
        ([{"avg_wd": 1}], None, "`correct`, `spans` or `answers`"),
        ([{"avg_wd": 1, "correct": True}] * 30, None, "got 0 and 30"),
        ([{"avg_wd": 1, "correct": "maybe"}], None, r"rows\[0\]: correct must be true or false"),
        ([{"avg_wd": "high", "correct": 1}], None, r"rows\[0\]: avg_wd must be a finite number"),
        ([{"avg_wd": 1, "correct": 1}], ["avg_wd", "typo"], "must have the signal typo"),
        (
            [
                {"avg_wd": 1, "correct": 1, "detector": {"format_version": 1, "layer": k}}
                for k in (1, 2)
            ],
            None,
            "must share their settings",
        ),
    ],
)
def test_unusable_rows(rows, signals, message):
    with pytest.raises(ValueError, match=message):
        Calibration.fit(rows, signals=signals)


def test_a_data_frame_is_read_by_its_rows():
    frame = pd.DataFrame({"avg_wd": range(8), "correct": [True] * 4 + [False] * 4})
    assert evaluate(frame).signals["avg_wd"].auroc.value == 1
