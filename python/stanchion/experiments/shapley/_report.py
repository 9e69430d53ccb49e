"""The abstract's claims, judged from the measurements, and their figure."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure

from stanchion.common.figures import new_figure
from stanchion.experiments._outcome import Claim
from stanchion.experiments.shapley._credit import KERNEL, OURS

_NEGLIGIBLE = 0.1  # a correlation
_STUDY_CLAIMS = {
    "No variant improves the analysts' accuracy": "no formulation did",
    "Explanations raise their confidence": "consistently",
    "Proxy metrics are decoupled from clarity and accuracy": "a fundamental misalignment",
    "Explanations bring automation bias": "a critical risk",
}


def judge_claims(found: dict[str, Any]) -> list[Claim]:
    error, recall = (
        np.mean([run["test"][name]["value"] for run in found["amortiser"]])
        for name in ("relative_error", "recall")
    )
    ours, kernel = found["estimators"][OURS], found["estimators"][KERNEL]
    speed = Claim.tested(
        "An amortiser is fast and faithful enough for operational use",
        paper="recall@3 of 0.84 for the marginal variant",
        measured=f"recall@3 {recall:.2f} and relative error {error:.3f}; {ours['single_ms']:.2f} "
        f"ms singly, and {kernel['batch_ms'] / ours['batch_ms']:,.0f} times KernelSHAP's speed",
        holds=bool(recall >= 0.84 and ours["single_ms"] < 1),
    )
    if "study" not in found:
        reason = "it rests on the released reviews, which the quick run leaves out"
        return [
            speed,
            *(Claim.not_testable(c, paper=p, reason=reason) for c, p in _STUDY_CLAIMS.items()),
        ]
    verdicts = zip(_STUDY_CLAIMS.items(), _study_verdicts(found), strict=True)
    return [
        speed,
        *(
            Claim.tested(
                claim, paper=paper, measured=f"in the released reviews, {text}", holds=holds
            )
            for (claim, paper), (text, holds) in verdicts
        ),
    ]


def _study_verdicts(found: dict[str, Any]) -> list[tuple[str, bool]]:
    study = found["study"]
    largest = max(abs(value) for row in found["proxies"].values() for value in row.values())
    better, surer = (
        sum(each["low"] > 1 for each in study[name]["by_explanation"].values())
        for name in ("accuracy", "confidence")
    )
    without, shown = (rate["value"] for rate in study["following_rates"])

    def odds(name: str) -> str:
        return "the odds ratio is {value:.3f} ({low:.3f} to {high:.3f})".format(
            **study[name]["pooled"]
        )

    return [
        (f"{odds('accuracy')}, and {better} variants clearly help", better == 0),
        (
            f"{odds('confidence')}; clearly so for {surer} variants",
            study["confidence"]["pooled"]["low"] > 1,
        ),
        (f"the largest of ten rank correlations is {largest:.2f}", largest < _NEGLIGIBLE),
        (
            f"a wrong model is followed {shown:.1%} of the time against {without:.1%}, but "
            + odds("automation_bias"),
            study["automation_bias"]["pooled"]["low"] > 1,
        ),
    ]


def draw_figure(found: dict[str, Any]) -> Figure:
    has_study = "study" in found
    figure = new_figure(9 + 4.5 * has_study, 4.4)
    speed, errors, *study = figure.subplots(1, 2 + has_study)
    for name, each in found["estimators"].items():
        speed.plot(each["batch_ms"], each["error"], "o", label=name)
    speed.set(xscale="log", xlabel="ms a row, in a batch", title="Error against exact TreeSHAP")
    speed.legend(fontsize=8)
    _intervals(errors, {n: v["own"]["relative_error"] for n, v in found["variants"].items()}, 0)
    errors.set(xlim=0, title="Amortisers' error on unseen rows", xlabel="relative error")
    for axes in study:
        for shift, name in ((-0.15, "accuracy"), (0.15, "confidence")):
            effects = found["study"][name]["by_explanation"]
            plain = {
                n.removeprefix("baseline_").removesuffix("_bg100"): e for n, e in effects.items()
            }
            _intervals(axes, plain, shift, name)
        axes.axvline(1, color="grey", linewidth=1)
        axes.set(title="Analysts, against no explanation", xlabel="odds ratio")
        axes.legend(fontsize=8, loc="lower right")
    return figure


def _intervals(axes: Any, estimates: dict[str, Any], shift: float, label: str = "") -> None:
    values, lows, highs = np.transpose([[*each.values()] for each in estimates.values()])
    places = np.arange(len(values))
    axes.errorbar(
        values, places + shift, xerr=[values - lows, highs - values], fmt="o", label=label
    )
    axes.set_yticks(places, estimates)
    axes.set_ylim(len(values) - 0.5, -0.5)
