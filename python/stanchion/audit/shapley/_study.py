"""What explanations did to the people who reviewed a model's cases."""

import warnings
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from scipy import linalg, special, stats

from stanchion._arrays import Floats
from stanchion._options import check_integer, check_number
from stanchion.common.extras import require_extra
from stanchion.common.files.fields import Row, number_of, required, text_of, truth_of
from stanchion.common.files.tables import parse_rows
from stanchion.common.statistics import Estimate, share

_NEEDED = ["user", "explanation", "prediction", "label", "confidence", "seconds", "model_score"]
_FACTORS = ("user", "dataset", "model", "domain_knowledge")
_COUNTERS = {"case_counter": 1, "order": 2}  # each with what is added before its logarithm
_UNDEFINED = Estimate(np.nan, np.nan, np.nan)
_WIDEST = 20  # an interval of log-odds beyond it means that an arm had only one outcome
_CONFIDENCE = {"weak": 0, "moderate": 1, "strong": 2}


@dataclass(frozen=True)
class Effect:
    """A ratio against no explanation: of the odds, or for time of the medians. It may be NaN."""

    pooled: Estimate
    p_value: float  # of `pooled`
    by_explanation: dict[str, Estimate]


@dataclass(frozen=True)
class Study:
    reviews: int
    users: int
    accuracy: Effect
    confidence: Effect
    time: Effect
    automation_bias: Effect  # following the model where it is wrong
    accuracy_rates: tuple[Estimate, Estimate]  # without and with explanations, unadjusted
    following_rates: tuple[Estimate, Estimate]
    following_p_value: float  # of those two rates, by Fisher's exact test


def analyze_reviews(
    reviews: str | Path | Iterable[Row],
    *,
    control: str = "none",
    min_reviews: int = 20,
    threshold: float = 0.5,
) -> Study:
    """Regresses accuracy, confidence, time and following a wrong model on the explanation shown.

    Args:
        reviews: A file, a data frame or dicts, with `user`, `explanation`, `prediction`, `label`,
            `confidence`, `seconds` and `model_score`. Any of `dataset`, `model`,
            `domain_knowledge`, `case_counter` and `order` are adjusted for too.
        control: The `explanation` of reviews without one. An empty cell means it too.
        min_reviews: Users with fewer are left out.
        threshold: The `model_score` from which the model says 1.
    """
    require_extra("stats")
    import pandas

    check_number("threshold", threshold, "(0, 1)")
    rows = list(parse_rows("reviews", reviews, _review, _NEEDED))
    counts, fewest = Counter(r["user"] for r in rows), check_integer("min_reviews", min_reviews, 1)
    if not (kept := [row for row in rows if counts[row["user"]] >= fewest]):
        raise ValueError(f"no user has min_reviews={fewest} reviews")
    table = pandas.DataFrame(kept).dropna(axis=1, how="all")
    shown = table.reindex(columns=["explanation"]).pop("explanation").fillna(control.casefold())
    table["explanation"] = shown.where(shown != control.casefold(), "")
    if table.isna().any(axis=None):
        raise ValueError(f"{table.isna().any().idxmax()} must be given for all reviews or none")
    is_wrong = table[(table.model_score >= threshold) != table.label]
    is_right, follows = table.prediction == table.label, is_wrong.prediction != is_wrong.label
    if (table.explanation == "").nunique() < 2:
        raise ValueError(f"reviews must have the explanation {control!r} and another")
    if not _is_identified(*_design(table)[1:]):
        raise ValueError(
            "the explanations' effects cannot be told from the controls'; "
            "users must review cases both with and without explanations"
        )
    cells = np.bincount(2 * (is_wrong.explanation == "") + follows, minlength=4).reshape(2, 2)
    return Study(
        reviews=len(table),
        users=table.user.nunique(),
        accuracy=_effect(table, is_right, "logistic"),
        confidence=_effect(table, table.confidence, "ordered"),
        time=_effect(table, np.log(table.seconds), "median"),
        automation_bias=_effect(is_wrong, follows, "logistic"),
        accuracy_rates=_rates(table, is_right),
        following_rates=_rates(is_wrong, follows),
        following_p_value=float(stats.fisher_exact(cells).pvalue),
    )


def _review(row: Row) -> dict[str, Any]:
    review: dict[str, Any] = {name: text_of(row, name) for name in _FACTORS}
    review |= {name: number_of(row, name) for name in _COUNTERS}
    review |= {name: required(truth_of, row, name) for name in ("prediction", "label")}
    level = required(text_of, row, "confidence").casefold()
    if level not in _CONFIDENCE and not level.isdecimal():
        raise ValueError(f"confidence must be weak, moderate, strong or a whole number: {level!r}")
    for name in _COUNTERS:
        check_number(name, review[name] or 0, "[0, inf)")
    return review | {
        "user": required(text_of, row, "user"),
        "explanation": (text_of(row, "explanation") or "").casefold() or None,
        "confidence": _CONFIDENCE[level] if level in _CONFIDENCE else int(level),
        "seconds": check_number("seconds", required(number_of, row, "seconds"), "(0, inf)"),
        "model_score": check_number(
            "model_score", required(number_of, row, "model_score"), "[0, 1]"
        ),
    }


def _rates(table: Any, outcomes: Any) -> tuple[Estimate, Estimate]:
    is_control, values = (table.explanation == "").to_numpy(), outcomes.to_numpy(float)
    without, shown = (
        share(part) if len(part) else _UNDEFINED
        for part in (values[is_control], values[~is_control])
    )
    return without, shown


def _controls(table: Any) -> Floats:
    import pandas

    score = table.model_score
    numbers = [score, (table.label - score).abs(), special.entr(score) + special.entr(1 - score)]
    numbers += [np.log(shift + table[name]) for name, shift in _COUNTERS.items() if name in table]
    levels = pandas.get_dummies(table[[name for name in _FACTORS if name in table]])
    controls = np.column_stack([levels, *numbers]).astype(float)
    # An orthogonal basis drops redundant controls, and leaves the effects as they are.
    return np.asarray(linalg.orth(controls - controls.mean(0), 1e-9) * len(table) ** 0.5)


def _design(table: Any) -> tuple[list[str], Floats, Floats]:
    names = sorted(set(table.explanation) - {""})
    arms = (table.explanation.to_numpy()[:, None] == np.array(names, object)).astype(float)
    return names, arms, _controls(table)


def _is_identified(arms: Floats, controls: Floats) -> bool:
    design = np.column_stack([arms, controls, np.ones(len(arms))])
    return bool(np.linalg.matrix_rank(design) == design.shape[1] < len(design))


def _effect(table: Any, outcomes: Any, kind: str) -> Effect:
    if outcomes.nunique() < 2:
        return Effect(_UNDEFINED, np.nan, {})
    names, arms, controls = _design(table)
    (pooled,), p_value = _fit(outcomes, arms.sum(1, keepdims=True), controls, kind)
    each = _fit(outcomes, arms, controls, kind)[0]
    return Effect(pooled, p_value, dict(zip(names, each, strict=True)))


def _fit(outcomes: Any, arms: Floats, controls: Floats, kind: str) -> tuple[list[Estimate], float]:
    from statsmodels import api
    from statsmodels.miscmodels.ordinal_model import OrderedModel
    from statsmodels.tools.sm_exceptions import ModelWarning

    y, count = outcomes.to_numpy(float), arms.shape[1]
    design = np.column_stack([arms, controls, np.ones(len(y))])
    if not _is_identified(arms, controls):
        return [_UNDEFINED] * count, np.nan
    # A fit that fails shows in its intervals.
    with warnings.catch_warnings(action="ignore", category=ModelWarning), np.errstate(all="ignore"):
        if kind == "logistic":
            fit = api.GLM(y, design, family=api.families.Binomial()).fit()
        elif kind == "ordered":
            model = OrderedModel(y, design[:, :-1], distr="logit")
            fit = model.fit(method="bfgs", maxiter=1000, disp=False)
        else:
            fit = api.QuantReg(y, design).fit(max_iter=2000, p_tol=1e-5)
        logs = np.column_stack([fit.params, fit.conf_int()])[:count]
        is_sound = (np.abs(logs) < _WIDEST).all(1)
        ratios = np.exp(np.where(is_sound[:, None], logs, np.nan))
        p_value = float(fit.pvalues[0]) if is_sound[0] else np.nan
    return [Estimate(*row) for row in ratios.tolist()], p_value
