"""The usage join and raters' disagreement on public data, and the rubric on two small models."""

from collections import Counter
from dataclasses import asdict
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from stanchion.audit import risk_reward
from stanchion.common.figures import new_figure
from stanchion.common.files.tables import read_table
from stanchion.experiments._outcome import Claim, Outcome, Setup

_RATERS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct")
_WEB, _SECURITY = "15-1254.00", "15-1299.05"
_QUICK_TASKS = [
    risk_reward.Task(_WEB, "1", "Change the colours of a web page.", "Web Developers"),
    risk_reward.Task(_SECURITY, "2", "Approve a firewall's rules.", "Security Engineers"),
]
_EXPOSURES = {
    "people, GPT-4": ("human_exposure_agg", "gpt4_exposure"),
    "two GPT-4 rubrics": ("gpt4_exposure", "gpt4_exposure_alt_rubric"),
}
_CLAIMS = {
    "Risk varies more than reward across occupations": "it does",
    "Risk offsets the gains of security engineers, but not of web developers": "it does",
    "Most usage is of high-reward, medium-risk tasks": "the majority of conversations",
    "Frontier models agree with experts": "high agreement with six experts",
}


def run(setup: Setup) -> Outcome:
    found: dict[str, Any] = {}
    tasks, raters = _QUICK_TASKS, _RATERS[:1] if setup.quick else _RATERS
    if not setup.quick:
        statements, importance = map(
            setup.find, ("onet_29_3_task_statements_15", "onet_task_ratings_sample")
        )
        tasks = risk_reward.read_tasks(statements, importance, occupations=[_WEB, _SECURITY])
        found = _joins(setup, risk_reward.read_tasks(statements)) | {"exposure": _exposure(setup)}
    models = {name.partition("/")[2]: name for name in raters}
    cache = setup.runs / "replies.jsonl"
    ratings = risk_reward.rate(tasks, models, cache=cache, max_tokens=16, progress=True)
    found["model_labelled"] = {
        name: Counter(
            str(getattr(r, axis)) for r in ratings if r.rater == name for axis in ("reward", "risk")
        )
        for name in models
    }
    reason = "the ratings were not released, and those of a small local model are no evidence"
    claims = [
        Claim.not_testable(claim, paper=paper, reason=reason) for claim, paper in _CLAIMS.items()
    ]
    return Outcome(claims, found, _figure(found))


def _joins(setup: Setup, tasks: list[risk_reward.Task]) -> dict[str, Any]:
    earlier = risk_reward.read_tasks(setup.find("onet_20_1_task_statements_15"))
    index = setup.find("aei_onet_task_mappings")
    joins = {
        "O*NET 20.1": risk_reward.join_usage(earlier, index),
        "29.3, bridged by ids": risk_reward.join_usage(tasks, index, wording=earlier),
        "29.3": risk_reward.join_usage(tasks, index),
    }
    return {
        "matched_usage": {name: usage.matched for name, usage in joins.items()},
        "tasks_in_index": {
            code: [
                sum(c == code for c, _ in joins["29.3"].by_task),
                sum(t.occupation == code for t in tasks),
            ]
            for code in (_WEB, _SECURITY)
        },
    }


def _exposure(setup: Setup) -> dict[str, Any]:
    """Exposure is reward without risk, in three categories that have no order."""
    rows = [row for _, row in read_table(setup.find("gpts_labels_15"), ["gpt4_exposure"])]
    return {
        name: asdict(
            risk_reward.agreement([[int(r[c][1]) for r in rows] for c in columns], level="nominal")
        )
        for name, columns in _EXPOSURES.items()
    }


def _figure(found: dict[str, Any]) -> Figure:
    has_data = "exposure" in found
    figure = new_figure(5 + 8 * has_data, 3.2)
    *others, levels = figure.subplots(1, 1 + 2 * has_data, squeeze=False)[0]
    names = [*"12345", "None"]
    for k, (rater, counts) in enumerate(found["model_labelled"].items()):
        levels.bar(np.arange(6) + 0.4 * k - 0.2, [counts[name] for name in names], 0.4, label=rater)
    levels.set_xticks(range(6), [*names[:-1], "unscored"])
    levels.set(title="Model-labelled levels (illustrative)", ylabel="rewards and risks")
    levels.legend(fontsize=8)
    if has_data:
        equal = {name: each["exact"] for name, each in found["exposure"].items()}
        titles = "Usage that group 15's tasks match", "Equal ratings of exposure"
        for axes, shares, title in zip(
            others, (found["matched_usage"], equal), titles, strict=True
        ):
            axes.bar_label(axes.barh([*shares], [*shares.values()]), fmt="{:.1%}", padding=3)
            axes.set(title=title, xlim=(0, 1))
            axes.invert_yaxis()
            axes.xaxis.set_major_formatter(PercentFormatter(1))
    return figure
