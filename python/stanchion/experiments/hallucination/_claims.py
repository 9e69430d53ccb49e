"""The abstract's claims, and the rule that decides each."""

from collections.abc import Iterator
from typing import Any

from stanchion.experiments._outcome import Claim

Sets = dict[str, dict[str, Any]]

SCORES = {"avg_wd": "AvgWD", "eigen_wd": "EigenWD"}
PAPER_BASELINES = ("eigen_score", "token_entropy", "lexical_distance", "semantic_entropy")
COMPETITIVE_MARGIN = 0.03


def judge_claims(sets: Sets, model: str) -> list[Claim]:
    return list(_claims(sets, model))


def _claims(sets: Sets, model: str) -> Iterator[Claim]:
    yield _beats_chance(
        "A model's samples lie further apart in transport cost when its answer is wrong.",
        {name: result for name, result in sets.items() if result["mode"] == "white box"},
    )
    yield _beats_chance(
        "An auxiliary model's states extend the detector to black-box models.",
        {name: result for name, result in sets.items() if result["mode"] == "black box"},
    )
    for score in SCORES:
        yield _is_competitive(score, sets)
    yield _are_complementary(sets)
    yield Claim.not_testable(
        "This holds across five open models and four benchmarks.",
        paper="Five open-source LLMs, four benchmarks.",
        reason=f"One small model draws the answers here: {model}.",
    )


def _interval(estimate: dict[str, float], sign: str = "") -> str:
    return "{:{s}.3f} ({:{s}.2f} to {:{s}.2f})".format(*estimate.values(), s=sign)


def _beats_chance(claim: str, sets: Sets) -> Claim:
    aurocs = {
        f"{name} {title}": result["signals"][score]["auroc"]
        for name, result in sets.items()
        for score, title in SCORES.items()
    }
    listed = "; ".join(f"{name} {_interval(auroc)}" for name, auroc in aurocs.items())
    return Claim.tested(
        claim,
        paper="An effective signal.",
        measured=f"AUROC, which must be surely above 0.5: {listed}.",
        holds=all(auroc["low"] > 0.5 for auroc in aurocs.values()),
    )


def _is_competitive(score: str, sets: Sets) -> Claim:
    gaps = {}
    for name, result in sets.items():
        differences = result["signals"][score]["differences"]
        best = min(
            (b for b in PAPER_BASELINES if b in differences), key=lambda b: differences[b]["value"]
        )
        gaps[f"{name}, against {best},"] = differences[best]
    listed = "; ".join(f"{name} {_interval(gap, '+')}" for name, gap in gaps.items())
    return Claim.tested(
        f"{SCORES[score]} consistently matches or beats training-free baselines.",
        paper="Competitive or superior AUROC.",
        measured=f"AUROC minus the best baseline's, to be -{COMPETITIVE_MARGIN} or more: {listed}.",
        holds=all(gap["value"] >= -COMPETITIVE_MARGIN for gap in gaps.values()),
    )


def _are_complementary(sets: Sets) -> Claim:
    claim, paper = "AvgWD and EigenWD complement each other.", "Two complementary signals."
    gains = {
        name: min(both["differences"].values(), key=lambda gain: gain["value"])
        for name, result in sets.items()
        if (both := result["two_scores_combined"]) is not None
    }
    if not gains:
        return Claim.not_testable(claim, paper=paper, reason="Too few wrong or right answers.")
    listed = "; ".join(f"{name} {_interval(gain, '+')}" for name, gain in gains.items())
    return Claim.tested(
        claim,
        paper=paper,
        measured=f"AUROC of both minus the better one's, to be surely above 0 once: {listed}.",
        holds=any(gain["low"] > 0 for gain in gains.values()),
    )
