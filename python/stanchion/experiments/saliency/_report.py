"""The abstract's claims, judged from the measurements, and their figure."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure

from stanchion.common.figures import new_figure
from stanchion.experiments._outcome import Claim

_BIASES = {
    "size": "Models rely more than people on large objects",
    "center": "Models rely more than people on central objects",
    "saliency": "Models rely more than people on salient objects",
    "person": "Models rely less than people on the people in a scene",
}
_GAP = "Models agree with people less than people do"
_DRIVER = "Size bias explains how far a model is from people"


def judge_claims(found: dict[str, Any]) -> list[Claim]:
    scores = [score for run in found["photographs"] for score in run.values()]
    above, clear = (
        sum(s["above_floor"]["low"] > 0 for s in scores),
        sum(s["verdict"] == "clear" for s in scores),
    )
    claims = [
        Claim.tested(
            "Removing an important object shifts the descriptions",
            paper="the method's premise",
            measured=f"the main object clears the noise floor in {above} of {len(scores)} runs, "
            f"and the control too in {clear}",
            holds=clear > len(scores) / 2,
        )
    ]
    if "released" not in found:
        reason = "it rests on the released scores, which the quick run leaves out"
        names = (_GAP, *_BIASES.values(), _DRIVER)
        return claims + [
            Claim.not_testable(name, paper="a human study", reason=reason) for name in names
        ]
    people, models = found["released"]["people"], found["released"]["models"].values()
    top_1, driver = [m["top_1"]["value"] for m in models], found["released"]["size_and_agreement"]
    claims.append(
        Claim.tested(
            _GAP,
            paper="a pervasive gap",
            measured=f"in the released scores, top-1 agreement is {min(top_1):.3f} to "
            f"{max(top_1):.3f}, against {people['top_1']['value']:.3f}",
            holds=max(top_1) < people["top_1"]["value"],
        )
    )
    for bias, claim in _BIASES.items():
        gaps = np.array([[*m["gaps"][bias].values()] for m in models]) * (-1) ** (bias == "person")
        most, clearly = int((gaps[:, 0] > 0).sum()), int((gaps > 0).all(1).sum())
        measured = f"in the released scores, {most} of {len(gaps)} do, and {clearly} clearly"
        claims.append(
            Claim.tested(claim, paper="most do", measured=measured, holds=most > 0.75 * len(gaps))
        )
    measured = (
        "in the released scores, size bias and agreement correlate at "
        f"{driver['correlation']:+.3f} (p = {driver['p_value']:.2f}); a positive sign means that "
        "more bias goes with more agreement"
    )
    paper = "−0.613, for people's bias less the model's"
    return [
        *claims,
        Claim.tested(_DRIVER, paper=paper, measured=measured, holds=driver["p_value"] < 0.05),
    ]


def draw_figure(found: dict[str, Any]) -> Figure:
    has_study, runs = "released" in found, found["photographs"]
    figure = new_figure(6 + 5 * has_study, 4.2)
    photographs, *study = figure.subplots(1, 1 + has_study, squeeze=False)[0]
    labels = {"shift": "main object", "control": "background", "noise_floor": "noise floor"}
    for (what, label), style in zip(labels.items(), ("C3o", "C0D", "k|"), strict=True):
        points = [(score[what], k) for run in runs for k, score in enumerate(run.values())]
        photographs.plot(*zip(*points, strict=True), style, label=label, alpha=0.7)
    photographs.set_yticks(range(len(runs[0])), runs[0])
    photographs.set(
        xlim=(0, 1.05), ylim=(len(runs[0]) - 0.5, -1.5), xlabel="shift; a point for each seed"
    )
    photographs.set_title("SmolVLM on photographs")
    photographs.legend(loc="upper center", ncols=3, fontsize=9)
    for axes in study:
        people, models = found["released"]["people"], found["released"]["models"].values()
        points = [(m["biases"][bias]["value"], k) for m in models for k, bias in enumerate(_BIASES)]
        axes.plot(*zip(*points, strict=True), "o", color="grey", alpha=0.4, label="19 models")
        own = [people["biases"][bias]["value"] for bias in _BIASES]
        axes.plot(own, range(len(own)), "C1*", markersize=14, label="people")
        axes.set_yticks(range(len(own)), _BIASES)
        axes.set(
            ylim=(len(own) - 0.5, -1),
            xlabel="correlation with importance",
            title="Biases in the released scores",
        )
        axes.legend(loc="upper center", ncols=2, fontsize=9)
    return figure
