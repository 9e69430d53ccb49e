import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

from stanchion.audit.shapley import analyze_reviews


@pytest.fixture(scope="module")
def reviews():
    """Made-up reviews, in which "bars" doubles the odds of being sure and takes 30% longer."""
    rng, count = np.random.default_rng(0), 3000
    user, shown = rng.integers(5, size=count), rng.choice(["none", "bars", "dots"], count)
    # The slow users see "dots" more often, which only the controls can undo.
    shown[(user > 2) & (rng.random(count) < 0.5)] = "dots"
    score = rng.random(count)
    label, bars = rng.random(count) < score, shown == "bars"
    return pd.DataFrame(
        {
            "User": user,
            "explanation": shown,
            "label": label,
            "prediction": label == (rng.random(count) < expit(1 - user / 4)),
            "model_score": score,
            "confidence": np.digitize(np.log(2) * bars + rng.logistic(size=count), [-1, 1]),
            "seconds": np.exp(user + np.log(1.3) * bars + rng.normal(0, 0.3, count)),
        }
    )


def test_planted_effects_are_found(reviews, tmp_path):
    reviews.to_csv(tmp_path / "reviews.csv", sep=";", decimal=",", index=False)
    study = analyze_reviews(tmp_path / "reviews.csv")
    planted = [(study.accuracy, 1), (study.confidence, 2), (study.time, 1.3)]
    for effect, ratio in planted:
        for name, truth in (("bars", ratio), ("dots", 1)):
            found = effect.by_explanation[name]
            assert abs(np.log(found.value / truth)) < 0.8 * np.log(found.high / found.low) < 0.4
    wrong = reviews[(reviews.model_score >= 0.5) != reviews.label]
    follows = (wrong.prediction != wrong.label).groupby(wrong.explanation != "none").mean()
    assert [rate.value for rate in study.following_rates] == pytest.approx(follows.tolist())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"explanation": "bars"}, "'none' and another"),
        ({"explanation": lambda r: np.where(r.User > 2, "bars", "none")}, "with and without"),
        ({"seconds": 0}, r"reviews\[0\]: seconds"),
        ({"confidence": "sure"}, "weak, moderate"),
        ({"order": lambda r: r.User.where(r.User > 0)}, "all reviews or none"),
        ({"User": range(3000)}, "min_reviews"),
    ],
)
def test_bad_reviews(reviews, change, message):
    with pytest.raises(ValueError, match=message):
        analyze_reviews(reviews.assign(**change))


def test_a_model_that_is_never_wrong_leaves_only_automation_bias_undefined(reviews):
    study = analyze_reviews(reviews[:400].assign(label=reviews.model_score >= 0.5))
    assert np.isnan(study.automation_bias.pooled.value)
    assert study.time.by_explanation["bars"].low > 1
