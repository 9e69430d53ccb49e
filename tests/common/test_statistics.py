import numpy as np
import pytest
from scipy import stats
from sklearn.calibration import calibration_curve
from sklearn.metrics import roc_auc_score

from stanchion.common.statistics import auroc, auroc_difference, calibration_error, mean_of_runs

POSITIVE = np.arange(150) < 60


def test_auroc_with_ties_equals_scikit_learn():
    scores = (np.random.default_rng(0).normal(size=150) + POSITIVE).round()
    assert auroc(scores, POSITIVE).value == pytest.approx(roc_auc_score(POSITIVE, scores))


def test_intervals_cover_the_truth_95_times_in_100():
    rng = np.random.default_rng(1)
    strong, weak = stats.norm.cdf([1.5 / 2**0.5, 1 / 2**0.5])
    covered = []
    for _ in range(2000):
        noise = rng.multivariate_normal([0, 0], [[1, 0.8], [0.8, 1]], 150).T
        first, second = noise + np.outer([1.5, 1], POSITIVE)
        single, gap = auroc(first, POSITIVE), auroc_difference(first, second, POSITIVE)
        covered.append([single.low < strong < single.high, gap.low < strong - weak < gap.high])
    assert np.mean(covered, axis=0) == pytest.approx([0.95, 0.95], abs=0.015)


def test_perfect_separation_of_few_rows_is_not_certain():
    estimate = auroc(np.arange(4.0), np.arange(4) >= 2)
    assert (estimate.value, estimate.low) == (1, pytest.approx(0.025**0.5))


def test_calibration_error_equals_scikit_learns_bins():
    rng = np.random.default_rng(2)
    probabilities = rng.random(500)
    positive = rng.random(500) < probabilities**2
    observed, predicted = calibration_curve(positive, probabilities, n_bins=10, strategy="quantile")
    assert calibration_error(probabilities, positive) == pytest.approx(
        abs(observed - predicted).mean()
    )


@pytest.mark.parametrize(("hits", "count"), [(0, 5), (3, 7), (40, 40), (190, 200)])
def test_a_share_has_wilsons_interval(hits, count):
    from scipy.stats import binomtest

    from stanchion.common.statistics import share

    ours = share(np.arange(count) < hits)
    assert ours.value == hits / count
    assert (ours.low, ours.high) == pytest.approx(
        binomtest(hits, count).proportion_ci(method="wilson")
    )


def test_the_mean_of_runs_has_students_interval():
    runs = [0.2, 0.5, 0.1, 0.4]
    found = mean_of_runs(runs)
    expected = stats.ttest_1samp(runs, 0).confidence_interval()
    assert (found.value, found.low, found.high) == pytest.approx((0.3, *expected))
