"""The routed model's evidence on linear data, and its posterior against a plain sampler."""

import timeit
from functools import partial
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from scipy import special, stats

from stanchion.audit.evidence import GaussianPrior, UniformPrior, compare
from stanchion.common.figures import new_figure
from stanchion.experiments._outcome import Claim, Outcome, Setup

# The inputs, the options, and the multiplicity that theory gives.
SETTINGS: dict[str, tuple[int, dict[str, Any], int]] = {
    "Gaussian": (1, {}, 2),
    "uniform, reaching 0": (1, {"prior": UniformPrior()}, 2),
    "uniform, gate from 1 to 2": (1, {"prior": UniformPrior(gate=(1, 2))}, 1),
    "sigmoid gate": (1, {"gate": "sigmoid"}, 2),
    "two inputs": (2, {}, 2),
}
SEEDS, QUICK_SEEDS = range(20), range(3)
_ROWS, _COPIES = 100, [10.0**k for k in range(0, 13, 2)]
_X, _Y, _NOISE = np.linspace(-1, 1, 5), np.array([-0.9, 0.1, 0.4, 1.1, 1.4]), 0.5


def run(setup: Setup) -> Outcome:
    seeds, sizes = (QUICK_SEEDS, 4) if setup.quick else (SEEDS, 6)
    x, y = np.random.default_rng(0).normal(size=(2, 10**sizes))
    found = {
        "growth": {
            name: _growth(inputs, options) for name, (inputs, options, _) in SETTINGS.items()
        },
        "noisy": {10**k: [_noisy(10**k, seed) for seed in seeds] for k in range(1, sizes + 1)},
        "posterior": _posterior(2_000_000),
        "seconds": float(np.median(timeit.repeat(partial(compare, x, y), number=1, repeat=5))),
    }
    return Outcome(judge_claims(found), found, draw_figure(found))


def _growth(inputs: int, options: dict[str, Any]) -> list[float]:
    """n^(λ − λ of the line) × Z/Z of the line, which grows as log n if the multiplicity is 2.

    The points lie on a line. Copies of them are given as a smaller noise, which is the same.
    """
    x = np.random.default_rng(0).uniform(-1, 1, (_ROWS, inputs))
    power = GaussianPrior().rlct(inputs)[0] - (inputs + 1) / 2
    runs = (compare(x, x.sum(1), noise=k**-0.5, standardize=False, **options) for k in _COPIES)
    return [
        (_ROWS * copies) ** power * np.exp(run.log_bayes_factor("routed", "linear"))
        for copies, run in zip(_COPIES, runs, strict=True)
    ]


def _noisy(size: int, seed: int) -> float:
    rng = np.random.default_rng([size, seed])
    x = rng.uniform(-1, 1, size)
    found = compare(x, 1 + 2 * x + rng.normal(size=size), noise=1, standardize=False)
    return found.log_bayes_factor("routed", "smooth")


def _posterior(draws: int) -> dict[str, Any]:
    """Rejection from the prior of a gate and two experts, which knows nothing of quadratics."""
    rng = np.random.default_rng(0)
    intercept, slope, a, contrast = rng.normal(size=(4, draws, 1))
    gate = 0.5 + a * _X
    curves = intercept + (gate * (slope + contrast / 2) + (1 - gate) * (slope - contrast / 2)) * _X
    logs = stats.norm.logpdf(_Y, curves, _NOISE).sum(1)
    sampled = (a * contrast)[rng.exponential(size=draws) > logs.max() - logs, 0]
    found, shares = compare(_X, _Y, noise=_NOISE, standardize=False), np.linspace(0, 1, 20_001)
    test = stats.kstest(sampled, lambda q: np.interp(q, found.curvature.quantile(shares), shares))
    edges = np.linspace(-1.5, 1.5, 62)
    return {
        "samples": len(sampled),
        "statistic": test.statistic,
        "p_value": test.pvalue,
        "log_evidence": [found.log_evidence["routed"], special.logsumexp(logs) - np.log(draws)],
        "edges": edges,
        "sampled": np.histogram(sampled, edges)[0] / len(sampled),
        "exact": np.diff(np.interp(edges, found.curvature.quantile(shares), shares)),
    }


def multiplicity(growth: list[float]) -> float:
    """1 plus the slope of its log against log log n, at the two largest sizes."""
    log_logs = np.log(np.log(np.multiply(_ROWS, _COPIES[-2:])))
    return float(1 + np.polyfit(log_logs, np.log(growth[-2:]), 1)[0])


def judge_claims(found: dict[str, Any]) -> list[Claim]:
    posterior, sizes = found["posterior"], list(found["noisy"])
    first, last = (np.mean(found["noisy"][size]) for size in (sizes[0], sizes[-1]))
    slope = np.polyfit(np.log(np.log(sizes)), [np.mean(v) for v in found["noisy"].values()], 1)[0]
    return [
        Claim.tested(
            "The posterior equals that of a quadratic under the closed-form prior",
            paper="a theorem",
            measured=f"{posterior['samples']:,} draws of a gate and two experts lie within "
            f"{posterior['statistic']:.4f} of it (KS test, p = {posterior['p_value']:.2f})",
            holds=bool(posterior["p_value"] > 0.01),
        ),
        Claim.tested(
            "On linear data, the log Bayes factor over a smooth prior grows as log log n",
            paper="a theorem",
            measured=f"it goes from {first:.2f} at {sizes[0]} points to {last:.2f} at "
            f"{sizes[-1]:,}, with a slope of {slope:.2f} in log log n",
            holds=bool(0.5 < slope < 1.5),
        ),
        *(
            Claim.tested(
                f"The multiplicity is {expected} ({name})",
                paper="a theorem",
                measured=f"it is {multiplicity(found['growth'][name]):.2f}",
                holds=bool(abs(multiplicity(found["growth"][name]) - expected) < 0.4),
            )
            for name, (*_, expected) in SETTINGS.items()
        ),
    ]


def draw_figure(found: dict[str, Any]) -> Figure:
    figure = new_figure(13, 4.2)
    noisy, growth, posterior = figure.subplots(1, 3)
    sizes, factors = list(found["noisy"]), np.array(list(found["noisy"].values()))
    noisy.plot(np.log(np.log(sizes)), factors, ".", color="grey", alpha=0.4)
    noisy.plot(np.log(np.log(sizes)), factors.mean(1), "o-")
    noisy.set_xticks(np.log(np.log(sizes)), [f"$10^{len(str(size)) - 1}$" for size in sizes])
    noisy.set(xlabel="n, on a log log scale", ylabel="log Bayes factor")
    noisy.set_title("Routed over smooth, on noisy lines")
    for name, values in found["growth"].items():
        growth.semilogx(np.multiply(_ROWS, _COPIES), np.divide(values, values[1]), "o-", label=name)
    growth.set(xlabel="n", ylabel="evidence without its power of n; 1 at $10^4$")
    growth.set_title("Multiplicity 2 rises, and 1 stays level")
    growth.legend()
    edges, width = found["posterior"]["edges"], np.diff(found["posterior"]["edges"])
    posterior.stairs(found["posterior"]["sampled"] / width, edges, fill=True, label="sampled a × δ")
    posterior.stairs(found["posterior"]["exact"] / width, edges, color="black", label="closed form")
    posterior.set(xlabel="curvature", ylabel="density", title="The posterior from five points")
    posterior.legend()
    return figure
