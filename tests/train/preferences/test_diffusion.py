from decimal import Decimal, localcontext

import numpy as np
import pytest
from scipy import integrate, special, stats

from stanchion.train.preferences import simulate, weight
from stanchion.train.preferences._diffusion import log_density


def density(choice, t, drift, boundary):
    tilt = choice * drift * boundary - drift**2 * t / 2
    return np.exp(tilt + log_density(np.asarray(t) / boundary**2)) / 2 / boundary**2


def test_known_weights():
    expected = [9.0, 1.006716013, 0.1551953101, 0.003832161685]
    np.testing.assert_allclose(weight([0.1, 0.5, 1, 2], boundary=1), expected, rtol=1e-8)
    assert weight(1e-9, boundary=2) == pytest.approx(2e9 - 0.5)
    assert weight(1e6, boundary=1) == 0


@pytest.mark.parametrize("u", [0.0005, 0.03, 0.3, 0.6399, 0.64, 1.5, 30])
def test_the_weight_equals_the_papers_series_in_120_digits(u):
    with localcontext(prec=120):
        t, centres = (
            Decimal(u) * Decimal("1.25") ** 2,
            [Decimal("1.25") * c for c in range(1, 400, 2)],
        )
        terms = [(c, (-c * c / 2 / t).exp()) for c in centres]
        above = sum((c * c / t - 1) * e for c, e in terms)
        below = sum((-1) ** k * c * e for k, (c, e) in enumerate(terms))
    assert weight(float(t), boundary=1.25) == pytest.approx(float(above / below), 1e-12, 0)


@pytest.mark.parametrize(("drift", "boundary"), [(-0.5, 1.25), (3, 1.25), (0.7, 0.4)])
def test_the_weighted_choice_is_unbiased(drift, boundary):
    def mean(f):
        def term(t):
            return sum(f(z, t) * density(z, t, drift, boundary) for z in (-1, 1))

        return integrate.quad(term, 0, 60, points=[0.05, 0.5, 2], epsabs=1e-12)[0]

    assert mean(lambda z, t: 1) == pytest.approx(1, 1e-9)
    assert mean(lambda z, t: t) == pytest.approx(boundary / drift * np.tanh(boundary * drift), 1e-9)
    assert mean(lambda z, t: z * weight(t, boundary=boundary)) == pytest.approx(drift, 1e-9)


def test_the_density_equals_pyddms():
    import pyddm

    model = pyddm.gddm(drift=0.8, noise=1, bound=1.25, mixture_coef=0, T_dur=6, dt=0.01)
    found = model.solve_analytical()
    for choice, side in [(1, "correct"), (-1, "error")]:
        expected = density(choice, found.t_domain[1:], 0.8, 1.25)
        np.testing.assert_allclose(found.pdf(side)[1:], expected, atol=1e-5)


@pytest.mark.parametrize("drift", [0, -0.5, 1.2, 1.3, 8])
def test_samples_follow_the_density(drift):
    choices, times = simulate(np.full(100_000, drift), boundary=1.25, delay=0.3)
    grid = np.geomspace(1e-3, 40, 20_000)
    both = sum(density(z, grid, drift, 1.25) for z in (-1, 1))
    shares = integrate.cumulative_trapezoid(both, grid, initial=0)
    assert stats.kstest(times - 0.3, lambda t: np.interp(t, grid, shares)).pvalue > 0.001
    assert np.mean(choices == 1) == pytest.approx(special.expit(2.5 * drift), abs=0.005)


def test_a_huge_drift_takes_its_distance_over_its_speed():
    choices, times = simulate([[1e4, -1e4]], boundary=2)
    assert choices.tolist() == [[1, -1]]
    np.testing.assert_allclose(times, 2e-4, rtol=0.05)
