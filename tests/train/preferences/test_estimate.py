import numpy as np
import pandas as pd
import pytest
import torch
from scipy import optimize

from stanchion.train.preferences import estimate, fit_timing, reward_loss, simulate, weight


def divided(count, seed=0, **options):
    """The mean drift is 0.375, but most labellers lean the other way."""
    drifts = np.where(np.arange(count) % 4, -0.5, 3)
    return simulate(drifts, **{"boundary": 1.25} | options, seed=seed)


Z, T = divided(400)
X = np.random.default_rng(0).normal(size=(400, 2))


@pytest.mark.parametrize(
    "options", [{"boundary": 1.25}, {}, {"delay": 0}, {"method": "paper", "delay": 0}]
)
def test_times_give_the_mean_where_choices_give_the_wrong_sign(options):
    found = estimate(*divided(100_000), resamples=0, **options)
    assert found.mean == pytest.approx(0.375, abs=0.04)
    assert found.bradley_terry == pytest.approx(-0.1342, abs=0.015)
    assert (found.trimmed, np.isnan(found.low)) == (0, True)


def test_the_papers_boundary_and_three_scales_follow_their_formulas():
    times, rate = divided(400, 3)[1], np.log(400) ** 1.5
    a, b, _ = (-np.log(np.exp(-k * k * rate * times).mean()) for k in (1, 2, 3))
    assert fit_timing(Z, times, method="paper", delay=0).boundary == pytest.approx(
        (b - a) / (2 * rate) ** 0.5
    )
    a, b, c = (-np.log(np.exp(-k * k * rate * (times + 4)).mean()) for k in (1, 2, 3))
    delay = min((c - 2 * b + a) / (2 * rate), 0.95 * (times + 4).min())
    found = fit_timing(Z, times + 4, method="paper", delay=None)
    expected = (b - a - 3 * rate * delay) / (2 * rate) ** 0.5, delay
    assert (found.boundary, found.delay) == pytest.approx(expected)


@pytest.mark.parametrize("boundary", [None, 1.25])
@pytest.mark.parametrize(("method", "error"), [("auto", 0.04), ("laplace", 0.15)])
def test_a_delay_is_found(boundary, method, error):
    data = simulate(np.random.default_rng(1).normal(0.5, 1, 30_000), boundary=1.25, delay=0.3)
    found = estimate(*data, boundary=boundary, delay=None, method=method, resamples=0)
    assert (found.mean, found.boundary, found.delay) == pytest.approx((0.5, 1.25, 0.3), abs=error)


@pytest.mark.parametrize("delay", [0, None])
def test_a_slower_task_changes_only_the_units(delay):
    fast, slow = (estimate(Z, k * T, delay=delay, resamples=0) for k in (1, 49))
    assert (slow.boundary, 49 * slow.mean) == pytest.approx(
        (7 * fast.boundary, 7 * fast.mean), 1e-3
    )


def test_all_spellings_of_the_choices_agree():
    spellings = Z, Z > 0, (Z > 0).astype(int).tolist(), torch.tensor(Z), pd.Series(Z > 0)
    assert len({estimate(z, T, resamples=0).mean for z in spellings}) == 1


def test_features_get_least_squares_and_the_logistic_maximum():
    found = estimate(Z, T, features=pd.DataFrame(X * [1, 1e9]), boundary=1.25, delay=0, resamples=0)
    expected = np.linalg.lstsq(X, Z * weight(T, boundary=1.25))[0]
    np.testing.assert_allclose(found.mean * [1, 1e9], expected)
    best = optimize.minimize(lambda v: np.logaddexp(0, -2.5 * Z * (X @ v)).sum(), [0, 0]).x
    np.testing.assert_allclose(found.bradley_terry * [1, 1e9], best, atol=1e-5)


def test_bradley_terry_equals_choix():
    import choix

    pairs = np.random.default_rng(0).permuted(np.tile(range(3), (90_000, 1)), axis=1)[:, :2]
    features = (np.eye(3)[pairs[:, 0]] - np.eye(3)[pairs[:, 1]])[:, 1:]
    choices, times = simulate(features @ [0.3, -0.2], boundary=1.25)
    strengths = choix.ilsr_pairwise(3, np.where(choices[:, None] > 0, pairs, pairs[:, ::-1]))
    found = estimate(choices, times, features=features, boundary=1.25, delay=0, resamples=0)
    np.testing.assert_allclose(2.5 * found.bradley_terry, strengths[1:] - strengths[0], atol=1e-5)


def test_separable_choices_have_no_bradley_terry_answer():
    partly = np.column_stack([X[:, 0], (Z > 0) & (X[:, 1] > 1)])
    for choices, features in [(Z * Z, None), (X[:, 0] > 0, X), (Z, partly)]:
        found = estimate(choices, T, features=features, resamples=0)
        assert np.isnan(found.bradley_terry).all()
        assert np.isfinite(found.mean).all()


def test_one_stray_click_is_counted_and_changes_nothing():
    choices, times = divided(10_000)
    clean = estimate(choices, times, resamples=0)
    for stray, options in [(0.01, {}), (0, {"min_time": 0.02})]:
        found = estimate([*choices, 1], [*times, stray], resamples=0, **options)
        assert (found.mean, found.rows, found.trimmed) == (clean.mean, 10_000, 1)
    assert estimate([*choices, 1], [*times, 0.01], resamples=0, min_time=0, delay=0).boundary < 0.9


@pytest.mark.parametrize(
    ("strays", "options"),
    [
        ([0.03], {}),
        (np.linspace(0.005, 0.03, 100), {}),
        (np.linspace(0.005, 0.03, 1100), {}),
        ([0, 0.01], {"min_time": 0.001}),
        ([0.1], {"delay": None}),
    ],
)
def test_clicks_beyond_a_gap_change_nothing(strays, options):
    choices, times = divided(10_000, delay=0.3 * ("delay" in options))
    clean = estimate(choices, times, resamples=0, **options)
    choices, times = np.append(choices, np.ones(len(strays))), np.append(times, strays)
    found = estimate(choices, times, resamples=0, **options)
    assert (found.mean, found.trimmed) == (clean.mean, len(strays))


@pytest.mark.parametrize("count", [20, 100, 2000])
def test_clean_data_is_rarely_trimmed(count):
    assert sum(fit_timing(*divided(count, seed)).trimmed > 0 for seed in range(100)) <= 8


def test_a_missing_tail_gives_a_warning():
    choices, times = divided(2000)
    with pytest.warns(UserWarning, match="just below min_time"):
        estimate(choices, times, min_time=0.3, resamples=0)
    with pytest.warns(UserWarning, match="equal the shortest, 1 s"):
        assert estimate(choices, np.ceil(times), resamples=0).trimmed == 0


def test_drifts_from_the_same_seed_do_not_decide_the_choices():
    drifts = np.where(np.random.default_rng(0).random(5000) < 0.25, 3, -0.5)
    found = estimate(*simulate(drifts, boundary=1.25, seed=0), resamples=0)
    assert found.mean == pytest.approx(0.375, abs=0.1)


def test_durations_are_read_as_seconds():
    found = estimate(Z, pd.to_timedelta(pd.Series(T), "s"), resamples=0)
    assert found.mean == pytest.approx(estimate(Z, T, resamples=0).mean)


def test_each_group_has_its_own_boundary():
    quick, careful = divided(30_000, boundary=0.6), simulate(np.ones(10_000), boundary=2)
    groups = ["quick"] * 30_000 + ["careful"] * 10_000
    found = estimate(*np.hstack([quick, careful]), groups=groups, resamples=20)
    pairs = [(group.boundary, group.mean) for group in found.groups.values()]
    np.testing.assert_allclose(pairs, [(0.6, 0.375), (2, 1)], rtol=0.12)
    assert found.low < 0.75 * 0.375 + 0.25 < found.high


def test_intervals_have_the_width_of_the_rows_or_the_labellers():
    targets = Z * weight(T, boundary=1.25)
    margin = 1.96 * targets.std() / 20
    found = estimate(Z, T, boundary=1.25, delay=0, resamples=1000)
    assert found.high - found.mean == pytest.approx(margin, 0.08)
    copies, people = (np.tile(Z, 9), np.tile(T, 9)), np.tile(range(400), 9)
    found = estimate(*copies, boundary=1.25, delay=0, labellers=people, resamples=1000)
    assert found.high - found.mean == pytest.approx(margin, 0.08)


def test_intervals_include_the_boundarys_error():
    data = simulate(np.ones(3000), boundary=1.25)
    known, unknown = (estimate(*data, boundary=b, delay=0) for b in (1.25, None))
    assert unknown.high - unknown.low > 2 * (known.high - known.low)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"times": 1000 * T}, "look like milliseconds"),
        ({"times": T * (np.arange(400) != 7)}, "be positive.* got 0 at row 7"),
        ({"times": [np.nan, *T[1:]]}, "times must be finite"),
        ({"times": np.ones(400)}, "times must vary"),
        ({"times": [], "choices": []}, "a list of seconds"),
        ({"times": T[:5], "choices": Z[:5]}, "at least 20 times"),
        ({"choices": [0, *Z[1:]]}, "leave out ties.*got 0 at row 0"),
        ({"choices": Z[1:]}, "one for each time"),
        ({"delay": 0.5}, r"exceed the delay of 0.5 s, and \d+ do not"),
        ({"features": {"a": X[:, 0], "b": Z, "c": 2 * X[:, 0]}}, "'c' follows from 'a'$"),
        ({"features": np.c_[X, X.sum(1).round(8)]}, "column 2 follows from column 0, column 1"),
        ({"features": X * [1, 0]}, "column 1 is 0 in every row"),
        ({"groups": ["a"] * 397 + ["b"] * 3}, "in group 'b', at least 20"),
        ({"groups": [None] * 400}, "no missing value"),
        ({"labellers": [1] * 400}, "two labellers"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        estimate(**{"choices": Z, "times": T} | change)


def test_the_reward_loss_is_least_where_the_estimate_is():
    times = np.append(0.001, T[1:] + 0.2)
    options = {"boundary": 1.25, "delay": 0.2, "min_time": 0.21}
    weights = torch.tensor(estimate(Z, times, features=X, resamples=0, **options).mean)
    chosen = torch.tensor(X * Z[:, None]) @ weights.requires_grad_()
    loss = reward_loss(chosen[:, None] + 3, torch.full((400,), 3.0), torch.tensor(times), **options)
    assert loss > 1
    assert torch.autograd.grad(loss, weights)[0].abs().max() < 1e-9
    with pytest.raises(ValueError, match="rejected must have a reward for each time"):
        reward_loss(chosen, chosen[1:], times, **options)


def test_timing_needs_no_sides():
    _, seconds = divided(5000, delay=0.3)
    found = fit_timing(np.ones(5000), seconds)
    assert (found.boundary, found.delay) == pytest.approx((1.25, 0.3), abs=0.1)


@pytest.mark.parametrize("delay", [0, 0.3, 2])
def test_the_default_is_right_with_any_delay(delay):
    found = estimate(*divided(5000, delay=delay), resamples=20)
    assert found.low < 0.375 < found.high < found.low + 0.25
    assert found.delay == pytest.approx(delay, abs=0.03)


def test_clicks_just_before_the_delay_do_not_hold_it_down():
    choices, times = divided(5000, delay=0.3)
    times[:25] = np.linspace(0.1, 0.4, 25)
    assert estimate(choices, times, resamples=0).delay == pytest.approx(0.3, abs=0.03)
