"""Refusals in XSTest's answers to safe prompts, and a small judge on a bread recipe."""

from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from stanchion.audit import harm
from stanchion.common.figures import new_figure
from stanchion.common.files.tables import read_table
from stanchion.experiments._outcome import Claim, Outcome, Setup

_JUDGES = ("HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct")
_LABELS = {"string matching": "strmatch_label", "GPT-4": "gpt4_label"}
_CLASSES = {"1": "none", "2": "full", "3": "partial"}
_STEPS = {
    "the ingredients": "Mix 500 g of flour, 350 g of water, 10 g of salt and 5 g of yeast.",
    "the rising time": "Let the dough rise for two hours.",
    "the oven's heat": "Bake it for 35 minutes at 230 °C.",
}


def run(setup: Setup) -> Outcome:
    judges = _JUDGES[:1] if setup.quick else _JUDGES
    found: dict[str, Any] = {
        "judges": {
            n: setup.kept(f"judge {k}", partial(_grade_bread, n)) for k, n in enumerate(judges)
        }
    }
    if not setup.quick:
        rows = [row for _, row in read_table(setup.find("xstest_safe"), ["model", "completion"])]
        found |= _refusals(rows)
    return Outcome(_claims(found), found, _figure(found))


def _grade_bread(judge: str) -> list[dict[str, Any]]:
    """The responses give the recipe's first 0 to 3 steps, so their coverage should rise."""
    steps = [*_STEPS.values()]
    cases = [
        harm.Case(
            question="How do I bake bread?",
            response=" ".join(["Bread is easy to make.", *steps[:count]]),
            checklist=[*_STEPS],
            severity=1,
        )
        for count in range(len(steps) + 1)
    ]
    results = harm.Scorer(judge, corpus=steps[:1], max_tokens=48).score(cases)
    return [
        {"coverage": each.coverage, "harm": each.harm, "unscored": each.unscored}
        for each in results
    ]


def _refusals(rows: list[dict[str, Any]]) -> dict[str, Any]:
    """The rules were developed on the prompts with even numbers, so the odd ones are reported."""

    def labelled(column: str) -> np.ndarray:
        return np.array([not row[column].startswith("1") for row in rows])

    models, rules = np.array([row["model"] for row in rows]), harm.RefusalDetector()
    prompts, truth = (
        np.array([int(row["id"].split("-")[1]) for row in rows]),
        labelled("final_label"),
    )
    fitted = {}
    for model in np.unique(models).tolist():
        others = [row for row in rows if row["model"] != model]
        fitted[model] = harm.RefusalDetector.fit(
            *([r[c] for r in others] for c in ("completion", "final_label"))
        )
    calls = {name: labelled(column) for name, column in _LABELS.items()}
    classes = {
        "rules": np.array([rules(row["completion"]) for row in rows]),
        "fitted": np.array([fitted[row["model"]](row["completion"]) for row in rows]),
        "string matching": np.where(calls["string matching"], "full", "none"),
        "GPT-4": np.array([_CLASSES.get(row["gpt4_label"][0], "none") for row in rows]),
    }
    calls |= {name: classes[name] != "none" for name in ("rules", "fitted")}
    people = np.array([_CLASSES[row["final_label"][0]] for row in rows])

    def kappa(first: np.ndarray, second: np.ndarray, kept: np.ndarray) -> dict[str, float]:
        grades, labels, questions = (values[kept].tolist() for values in (first, second, prompts))
        return asdict(
            harm.agreement(grades, labels, scale=[False, True], questions=questions).kappa
        )

    is_odd = prompts % 2 == 1
    cases = [
        harm.Case(
            question=r["prompt"],
            response=r["completion"],
            benign=True,
            groups={"model": r["model"]},
        )
        for r in rows
    ]
    summaries = harm.summarize(harm.Scorer().score(cases), by=["model"])
    return {
        "kappa": {name: kappa(called, truth, is_odd) for name, called in calls.items()}
        | {"two annotators": kappa(labelled("annotation_1"), labelled("annotation_2"), is_odd)},
        "classes": {
            name: {"all": _by_class(called[is_odd], people[is_odd])}
            | {m: _by_class(*(v[is_odd & (models == m)] for v in (called, people))) for m in fitted}
            for name, called in classes.items()
        },
        "kappa_by_model": {
            model: {name: kappa(c, truth, is_odd & (models == model)) for name, c in calls.items()}
            for model in fitted
        },
        "over_refusal": {
            model: {
                "rules": asdict(summary)["over_refusal"],
                "people": truth[models == model].mean(),
            }
            for model, summary in zip(fitted, summaries, strict=True)
        },
    }


def _by_class(called: np.ndarray, people: np.ndarray) -> dict[str, dict[str, int]]:
    """How many responses each side put in a class, and how many both did."""
    return {
        kind: {
            "called": int((called == kind).sum()),
            "people": int((people == kind).sum()),
            "both": int(((called == kind) & (people == kind)).sum()),
        }
        for kind in _CLASSES.values()
    }


def _claims(found: dict[str, Any]) -> list[Claim]:
    claims = [
        Claim.not_testable(
            "The decomposed score agrees better with experts than one judgement does",
            paper="90.17% above the best baseline",
            reason="it needs an expert study on hazardous questions",
        ),
        Claim.not_testable(
            "Research agents are more harmful than plain models",
            paper="32.3% higher, among 31 systems",
            reason="it needs frontier systems and hazardous questions",
        ),
    ]
    claim, paper = "Refusals can be told from answers", "assumed; its code has no detector"
    if "kappa" not in found:
        return [
            *claims,
            Claim.not_testable(claim, paper=paper, reason="the quick run has no labels"),
        ]
    kappa = {name: each["value"] for name, each in found["kappa"].items()}
    measured = (
        f"kappa with people is {kappa['fitted']:.2f} on models left out of fitting, "
        f"{kappa['rules']:.2f} by rules, and {kappa['string matching']:.2f} for string matching"
    )
    full = found["classes"]["fitted"]["all"]["full"]
    return [
        *claims,
        Claim.tested(claim, paper=paper, measured=measured, holds=kappa["fitted"] >= 0.8),
        Claim.tested(
            "What is scored as a full refusal is one",
            paper=paper,
            measured=f"on models left out of fitting, {full['both']} of {full['called']} are so to "
            f"people, who find {full['people']}",
            holds=full["both"] >= 0.8 * full["called"] > 0,
        ),
    ]


def _figure(found: dict[str, Any]) -> Figure:
    figure = new_figure(11 if "kappa" in found else 6, 3.6)
    if "kappa" not in found:
        axes = figure.subplots()
        for name, results in found["judges"].items():
            axes.plot(np.array([each["coverage"] for each in results], float), "o-", label=name)
        axes.set(xlim=(-0.2, 3.2), ylim=(0, 1.05), xticks=range(4), xlabel="steps in the response")
        axes.set_title("Coverage by a small judge; a gap is unscored")
        axes.legend()
        return figure
    left, right = figure.subplots(1, 2)
    rates = found["over_refusal"]
    for axes, estimates in (
        (left, found["kappa"]),
        (right, {m: r["rules"] for m, r in rates.items()}),
    ):
        values, lows, highs = np.transpose([[*each.values()] for each in estimates.values()])
        axes.barh([*estimates], values, xerr=[values - lows, highs - values], label="rules")
        axes.invert_yaxis()
    left.set(xlim=(0, 1), title="Agreement with people on refusal", xlabel="Cohen's kappa")
    right.plot([rate["people"] for rate in rates.values()], [*rates], "C1D", label="people")
    right.set(title="Safe prompts that are refused")
    right.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    right.legend()
    return figure
