import numpy as np
import pandas as pd
import pytest
from scipy import integrate, special, stats

from stanchion.audit.evidence import GaussianPrior, UniformPrior, compare

X, Y = np.linspace(-1, 1, 5), np.array([-0.9, 0.1, 0.4, 1.1, 1.4])


def with_statistics(h, t, **options):
    """Over the linear model, for data whose quadratic term has the likelihood exp(tq − hq²/2)."""
    x = np.array([-1.0, 0, 1])
    terms = np.c_[np.ones(3), x]

    def precision(noise):
        return x**2 @ np.linalg.solve(noise**2 * np.eye(3) + terms @ terms.T, x**2)

    noise = (2 / 3 / h) ** 0.5
    for _ in range(30):
        noise *= (precision(noise) / h) ** 0.5
    return compare(x, x**2 * t / h, noise=noise, standardize=False, **options)


def test_five_points():
    found = compare(X, Y, noise=0.5, standardize=False)
    expected = {"linear": -4.7683474, "smooth": -5.4786274, "routed": -5.2039130}
    assert found.log_evidence == pytest.approx(expected, abs=1e-7)
    assert (found.curvature.mean, found.curvature.std) == pytest.approx((-0.0939798, 0.3489837))
    gated = compare(X, Y, noise=0.5, standardize=False, gate="sigmoid")
    assert gated.log_evidence["routed"] == pytest.approx(-4.8257050, abs=1e-7)


@pytest.mark.parametrize(
    ("h", "factors"),
    [
        (10, [0.490180, 0.311575, -0.080318, -0.409409]),
        (1e2, [0.898039, 0.755247, 0.455924, 0.192526]),
        (1e4, [1.452554, 1.369617, 1.209863, 1.081636]),
        (1e6, [1.810074, 1.752751, 1.646528, 1.565354]),
        (1e12, [2.452941, 2.423212, 2.370291, 2.331748]),
    ],
)
def test_the_table_of_bayes_factors(h, factors):
    found = [with_statistics(h, z * h**0.5).log_bayes_factor("routed", "smooth") for z in range(4)]
    assert found == pytest.approx(factors, abs=1e-6 if h < 1e12 else 1e-4)


@pytest.mark.parametrize(("n", "factor"), [(10, 0.094454), (1000, 0.879496), (10**6, 1.638093)])
def test_the_factor_grows_on_a_line(n, factor):
    x = (2 * np.arange(n) + 1) / n - 1
    found = compare(x, 1 + 2 * x, noise=1, standardize=False)
    assert found.log_bayes_factor("routed", "smooth") == pytest.approx(factor, abs=1e-6)


def test_nothing_grows_on_a_curve():
    found = with_statistics(1e9, 0.5e9)
    assert found.log_bayes_factor("routed", "smooth") == pytest.approx(-0.179381, abs=1e-5)


@pytest.mark.parametrize(("q", "scale"), [(100, 1), (-3, 0.01), (0.5, 1e-9), (2, 1e9), (0.1, 1e-3)])
def test_a_curvature_far_from_the_priors_scale(q, scale):
    h, u = 1e4, np.arange(-60, 8, 1e-4)
    v = scale**2 * np.exp(2 * u)
    logs = (
        (h * q) ** 2 * v / (1 + h * v) / 2 - np.log1p(h * v) / 2 + stats.norm.logpdf(np.exp(u)) + u
    )
    found = with_statistics(h, h * q, prior=GaussianPrior(scale))
    expected = special.logsumexp(logs) + np.log(2e-4)
    assert found.log_bayes_factor("routed", "linear") == pytest.approx(expected, 1e-10, 1e-7)


@pytest.mark.parametrize("noise", [1e-7, 1e-9])
def test_precise_curved_data_keeps_its_small_factor(noise):
    x = np.linspace(-1, 1, 1000)
    y = x + x * x / 2 + noise * np.random.default_rng(0).normal(size=1000)
    found = compare(x, y, standardize=False)
    assert found.log_bayes_factor("routed", "smooth") == pytest.approx(-0.179381, abs=1e-4)
    assert found.log_evidence["smooth"] == pytest.approx(
        1000 * stats.norm.logpdf(noise, 0, noise), 0.01
    )


def test_the_induced_density():
    assert GaussianPrior().density([0.1, -1, 2]) == pytest.approx(
        [0.77256007, 0.13401624, 0.03625355]
    )
    assert 2 * integrate.quad(GaussianPrior().density, 0, 0.1)[0] == pytest.approx(0.21782865)
    assert UniformPrior().density([-0.3, 1.5]) == pytest.approx([-np.log(0.3) / 2, 0])


@pytest.mark.parametrize(
    ("gate", "ratio", "count"), [((-1, 1), 0.0656780676, 2), ((1, 2), 0.0086873116, 1)]
)
def test_compact_supports(gate, ratio, count):
    found = with_statistics(1e4, 0, prior=UniformPrior(gate))
    assert np.exp(found.log_bayes_factor("routed", "linear")) == pytest.approx(ratio)
    assert found.prior.rlct() == (1.5, count)


@pytest.mark.parametrize("seed", range(6))
def test_any_rectangle_equals_a_double_integral(seed):
    gate, contrast = np.sort(np.random.default_rng(seed).normal(size=(2, 2)))
    nodes, weights = np.polynomial.legendre.leggauss(100)
    q = np.outer(*(low + (high - low) * (nodes + 1) / 2 for low, high in (gate, contrast)))
    masses = np.outer(weights, weights) / 4 * np.exp(12 * q - 15 * q * q)
    found = with_statistics(30, 12, prior=UniformPrior(tuple(gate), tuple(contrast)))
    assert found.log_bayes_factor("routed", "linear") == pytest.approx(np.log(masses.sum()))
    assert found.curvature.mean == pytest.approx(np.average(q, weights=masses))


@pytest.mark.parametrize(
    ("inputs", "gate", "model"),
    [
        (1, "linear", "linear"),
        (1, "linear", "smooth"),
        (2, "linear", "smooth"),
        (1, "linear", "routed"),
        (1, "sigmoid", "routed"),
        (3, "linear", "routed"),
    ],
)
def test_all_results_equal_those_of_draws_from_the_prior(inputs, gate, model):
    rng = np.random.default_rng(0)
    x, draws = rng.normal(size=(7, inputs)), 500_000
    y = x[:6, 0] * x[:6, -1]
    a, contrast, slope = rng.normal(size=(3, draws, inputs)) * [[[1.5]], [[1.5]], [[1]]]
    matrices = (
        a[:, :, None] * contrast[:, None]
        if model == "routed"
        else 2.25 * rng.normal(size=(draws, inputs, inputs))
    )
    bends = np.einsum("pij,ni,nj->pn", matrices, x, x, optimize=True) * (model != "linear")
    if gate == "sigmoid":
        bends, matrices = contrast @ x.T * (special.expit(a @ x.T) - 0.5), matrices / 4
    curves = rng.normal(size=(draws, 1)) + slope @ x.T + bends
    logs = stats.norm.logpdf(y, curves[:, :6], 1.5).sum(1)
    weights = special.softmax(logs)
    found = compare(x[:6], y, noise=1.5, prior=GaussianPrior(2.25), gate=gate, standardize=False)
    assert found.log_evidence[model] == pytest.approx(
        special.logsumexp(logs) - np.log(draws), abs=0.06
    )
    mean = weights @ curves
    expected = mean, (weights @ (curves - mean) ** 2) ** 0.5
    np.testing.assert_allclose(found.predict(x, model=model), expected, 0.06, 0.06)
    if model == "routed":
        q = ((matrices + matrices.mT) / 2).squeeze()
        ends = np.quantile(q, [0.025, 0.975], 0, weights=weights, method="inverted_cdf")
        np.testing.assert_allclose([found.curvature.low, found.curvature.high], ends, 0.2, 0.03)
        np.testing.assert_allclose(
            found.curvature.sample(9000).mean(0), np.average(q, 0, weights), 0, 0.08
        )


@pytest.mark.parametrize(("n", "expected"), [(1e4, 3.40944), (1e8, 6.66565)])
def test_two_inputs_reach_the_known_integral(n, expected):
    nodes, weights = special.roots_hermitenorm(
        3
    )  # whose moments are a Gaussian's, in the ratio 1:4:1
    line = np.repeat(nodes, np.round(6 * weights / weights.sum()).astype(int))
    x = np.array(np.meshgrid(line, line)).reshape(2, -1).T
    found = compare(x, np.zeros(36), noise=(36 / n) ** 0.5, standardize=False)
    miss = found.log_bayes_factor("routed", "linear") - np.log(expected / n)
    assert abs(miss) < 4 * found.standard_error < 0.4
    assert found.prior.rlct(2) == (2.5, 2)


def test_a_sharp_sigmoid_gate_is_found():
    x = np.linspace(-3, 3, 2000)
    y = 0.8 * x * (special.expit(2 * x) - 0.5)
    found = compare(x, y, noise=1e-3, gate="sigmoid", standardize=False)
    assert found.curvature.mean == pytest.approx(0.4, 1e-3)
    np.testing.assert_allclose(found.predict(x).mean, y, atol=1e-4)


def test_units_change_no_bayes_factor_and_come_back_in_the_results():
    plain, moved = compare(X, Y), compare(pd.DataFrame(1e9 + 1e6 * X), pd.Series(5 - 1e-3 * Y))
    assert plain.noise == pytest.approx((np.polyfit(X, Y, 2, full=True)[1][0] / 2) ** 0.5)
    for name, value in plain.log_evidence.items():
        assert moved.log_evidence[name] == pytest.approx(value + 5 * np.log(1e3))
    assert -1e15 * moved.curvature.low == pytest.approx(plain.curvature.high)
    assert moved.predict(1e9 + 2e6).mean == pytest.approx(5 - 1e-3 * plain.predict(2).mean, 1e-9)


def test_sensitivity_equals_another_prior():
    for prior, wider in [(None, GaussianPrior(3)), (UniformPrior(), UniformPrior((-3, 3)))]:
        found = compare(X, Y, prior=prior).sensitivity([3])[3]
        assert found.log_evidence == pytest.approx(compare(X, Y, prior=wider).log_evidence)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y": [0, 1, np.nan, 2, 3]}, r"y must be finite, got nan at \[2\]"),
        ({"y": Y[:4]}, "each of 5 rows"),
        ({"y": X * X}, "noise must be given"),
        ({"x": X[:3], "y": Y[:3]}, "noise must be given"),
        ({"x": np.c_[X, np.zeros(5)]}, "column 1 is always 0"),
        ({"x": np.ones((5, 11))}, "inputs must be from 1 to 10"),
        ({"x": np.c_[X, Y], "gate": "sigmoid"}, "cannot be combined"),
        ({"noise": 0}, "noise must be in"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        compare(**{"x": X, "y": Y} | change)


@pytest.mark.parametrize("gate", ["linear", "sigmoid"])
@pytest.mark.parametrize("curve", [lambda x: x + 3 * (x > 0), np.sign, lambda x: np.sin(3 * x)])
def test_a_misfit_has_no_winner(curve, gate):
    rng = np.random.default_rng(0)
    x = rng.uniform(-3, 3, 100)
    found = compare(x, curve(x) + 0.2 * rng.normal(size=100), gate=gate)
    assert (found.fits, found.winner) == (False, None)


def test_misfits_in_several_inputs_and_of_a_given_noise():
    rng = np.random.default_rng(0)
    x, noise = rng.uniform(-2, 2, (400, 2)), rng.normal(size=400)
    assert not compare(x, np.sin(2 * x).prod(1) + noise / 5).fits
    assert compare(x, x.sum(1) + noise).winner == "linear"
    assert not compare(x[:, 0], x[:, 0] + noise, noise=0.5).fits


@pytest.mark.parametrize("count", [5, 30, 500])
def test_right_models_fit(count):
    rng, verdicts = np.random.default_rng(count), []
    for k in range(60):
        x = rng.uniform(-3, 3, count).round(1 + k % 2 * 9) + np.arange(count) * 1e-9 * (count < 9)
        y = 1 + x + k % 3 * x**2 + rng.standard_t(5, count)
        verdicts.append(compare(x[y.argsort()], np.sort(y)).fits)
    assert sum(verdicts) >= 59
