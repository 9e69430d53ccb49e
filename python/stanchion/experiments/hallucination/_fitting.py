"""Fitting the heads. Each stage learns from what the one before says of sources it has not seen."""

import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import linalg, optimize
from scipy.special import expit
from sklearn.ensemble import HistGradientBoostingClassifier

from stanchion._arrays import Floats, Labels
from stanchion.audit.hallucination.checking import grounding, heads
from stanchion.audit.hallucination.checking.measuring import Measured
from stanchion.audit.hallucination.checking.terms import Span
from stanchion.experiments.hallucination._examples import Example

Item = tuple[Example, Measured]
Arrays = dict[str, NDArray[Any]]

INNER_FOLDS = 4
TREES, LEAF = 150, 30
RIDGE = 0.3
SAMPLES_RIDGES = {"short": 1e-2, "long": 1e-3}  # short answers are fewer, and differ more by task
PRIOR = 8  # terms' worth of the usual rate, in each bucket


class Boosting(NamedTuple):
    depth: int
    rate: float
    generated_weight: float


# Words alone cannot see many of the generated changes, and lose on real errors by trying to.
FAST, DEFAULT = Boosting(4, 0.07, 0.4), Boosting(4, 0.08, 1)


def fold_of(example: Example, folds: int, salt: str) -> int:
    return zlib.crc32(f"{salt} {example.source}".encode()[::-1]) % 10007 % folds


def overlaps(parts: Sequence[Any], spans: Sequence[Span]) -> Labels:
    return np.array([any(a < p.end and p.start < b for a, b in spans) for p in parts], bool)


def wrong_claims(example: Example, measured: Measured) -> Labels:
    """Of a short answer, only the whole has a label."""
    if example.spans or example.sentences:
        return overlaps(measured.claims, example.spans)
    return np.full(len(measured.claims), example.wrong)


def is_fitted_on(example: Example, measured: Measured) -> bool:
    """SciQ's licence forbids commercial use, so it only tests, as do the made-up cases."""
    return bool(measured.claims) and not example.task.startswith(("SciQ", "made up"))


def fit(items: Sequence[Item]) -> heads.Heads:
    return heads.Heads(fit_context(items) | fit_samples(items))


def fit_context(items: Sequence[Item]) -> Arrays:
    items = [item for item in items if is_fitted_on(*item) and not item[0].case.samples]
    folds = np.array([fold_of(example, INNER_FOLDS, "inner") for example, _ in items])
    labels = [overlaps([t for c in m.claims for t in c.terms], e.spans) for e, m in items]
    sizes = [*map(len, labels)]
    wrong, fold = np.concatenate(labels), np.repeat(folds, sizes)
    is_real = np.repeat([not example.is_generated for example, _ in items], sizes)

    def by_item(values: Floats) -> list[Floats]:
        return np.split(values, np.cumsum(sizes)[:-1])

    arrays, looked_up = _vocabulary(items, wrong, fold, is_real)
    probed: Sequence[Floats | None] = [None] * len(items)
    if items[0][1].reader_states is not None:
        scores: list[Floats] = []
        for name in ("reader", "nli"):
            states = np.vstack([getattr(measured, f"{name}_states") for _, measured in items])
            probes, found = zip(
                *(_probe(states, wrong, fold, rows) for rows in (is_real, ~is_real)), strict=True
            )
            arrays[f"{name}_probe"] = np.column_stack(probes).astype(np.float32)
            scores += found
        probed = by_item(np.column_stack(scores))
    inputs = np.vstack([*map(heads.term_inputs, (m for _, m in items), by_item(looked_up), probed)])
    boosting = FAST if probed[0] is None else DEFAULT
    weights = np.where(is_real, 1, boosting.generated_weight)
    risks = np.empty(len(wrong))
    for half in (fold % 2 == 0, fold % 2 == 1):
        risks[half] = _boosted(inputs[~half], wrong[~half], weights[~half], boosting).predict_proba(
            inputs[half]
        )[:, 1]
    arrays |= _full_trees(_boosted(inputs, wrong, weights, boosting))
    return arrays | _fit_sentences(items, by_item(risks))


def _fit_sentences(items: Sequence[Item], term_risks: Sequence[Floats]) -> Arrays:
    inputs = [
        heads.sentence_inputs(m.claims, r) for (_, m), r in zip(items, term_risks, strict=True)
    ]
    wrong = np.concatenate([overlaps(m.claims, e.spans) for e, m in items])
    weights = _logistic(np.vstack(inputs), wrong, 1e-4)
    real = [k for k, (example, _) in enumerate(items) if not example.is_generated]
    risks = [expit(heads.linear(inputs[k], weights)) for k in real]
    smooth = np.concatenate([heads.smoothed(items[k][1].claims, term_risks[k]) for k in real])
    marked = np.concatenate(
        [
            overlaps([t for c in items[k][1].claims for t in c.terms], items[k][0].spans)
            for k in real
        ]
    )
    thresholds = np.arange(0.05, 0.6, 0.01)
    f1 = [marked[smooth >= t].sum() / (marked.sum() + (smooth >= t).sum()) for t in thresholds]
    return {
        "sentence": weights,
        "power": _power(risks, [items[k][0].wrong for k in real]),
        "span_threshold": thresholds[[np.argmax(f1)]],
    }


def fit_samples(items: Sequence[Item]) -> Arrays:
    items = [item for item in items if is_fitted_on(*item) and item[0].case.samples]
    arrays = {}
    for length, ridge in SAMPLES_RIDGES.items():
        # Without answers of one length, those of the other stand in.
        own = [item for item in items if bool(item[0].sentences) == (length == "long")] or items
        inputs = np.vstack([heads.sample_inputs(measured, length) for _, measured in own])
        wrong = np.concatenate([wrong_claims(*item) for item in own])
        arrays[length] = _logistic(inputs, wrong, ridge)
    return arrays


def _vocabulary(
    items: Sequence[Item], wrong: Labels, fold: NDArray[Any], is_real: Labels
) -> tuple[Arrays, Floats]:
    buckets = np.concatenate([heads.buckets(measured.claims) for _, measured in items])
    features = [m.term_features for _, m in items if m.term_features is not None]
    missing = np.concatenate([each[:, 0] > 0 for each in features]) & is_real
    sources = np.unique([example.source for example, _ in items], return_inverse=True)[1]
    source = np.repeat(sources, [*map(len, features)])

    def table(rows: Labels) -> Floats:
        # By sources, since a word that one source repeats is no commoner for that.
        used = np.unique(source[rows] * heads.BUCKETS + buckets[rows]) % heads.BUCKETS
        shares = np.bincount(used, minlength=heads.BUCKETS) / len(np.unique(source[rows]))
        rows = rows & missing
        errors, counts = (np.bincount(buckets[rows], w, heads.BUCKETS) for w in (wrong[rows], None))
        rates = (errors + PRIOR * wrong[rows].mean()) / (counts + PRIOR)
        return np.column_stack([-np.log(shares.clip(min=0.01)), rates]).astype(np.float16)

    return {"vocabulary": table(is_real)}, _unseen(
        fold, lambda k: table(is_real & (fold != k))[buckets[fold == k]]
    )


def _probe(
    states: Floats, wrong: Labels, fold: NDArray[Any], rows: Labels
) -> tuple[Floats, Floats]:
    """A ridge regression on these rows, and every row's score from one without its fold."""
    moments = []
    for k in range(INNER_FOLDS):
        chosen = rows & (fold == k)
        block = np.column_stack([states[chosen], np.ones(chosen.sum()), wrong[chosen]]).astype(
            np.float32
        )
        moments.append((block.T @ block).astype(np.float64))

    def solved(moment: Floats) -> Floats:
        gram = moment[:-1, :-1] / moment[-2, -2]
        variances = np.diag(gram) - gram[-1] ** 2
        return np.asarray(
            linalg.solve(
                gram + np.diag(RIDGE * variances + 1e-9),
                moment[:-1, -1] / moment[-2, -2],
                assume_a="pos",
            )
        )

    def scores(k: int) -> Floats:
        weights = solved(np.sum(moments, 0) - moments[k]).astype(np.float32)
        return np.asarray(states[fold == k] @ weights[:-1] + weights[-1])

    return solved(np.sum(moments, 0)), _unseen(fold, scores)


def _unseen(fold: NDArray[Any], predict: Callable[[int], Floats]) -> Floats:
    stacked = np.concatenate([predict(k) for k in range(INNER_FOLDS)])
    return np.asarray(stacked[np.argsort(np.argsort(fold, kind="stable"))], np.float32)


def _boosted(inputs: Floats, wrong: Labels, weights: Floats, boosting: Boosting) -> Any:
    directions = [*grounding.FEATURES.values()]
    return HistGradientBoostingClassifier(
        max_iter=TREES,
        learning_rate=boosting.rate,
        max_depth=boosting.depth,
        min_samples_leaf=LEAF,
        l2_regularization=10,
        max_features=0.3,
        max_bins=63,
        monotonic_cst=directions + [1] * (inputs.shape[1] - len(directions)),
        early_stopping=False,
        random_state=0,
    ).fit(inputs, wrong, sample_weight=weights)


def _full_trees(model: Any) -> Arrays:
    """A leaf above the last level becomes a node that always goes left."""
    inner, count = 2**model.max_depth - 1, len(model._predictors)
    columns, thresholds = np.zeros((count, inner), np.int32), np.full((count, inner), np.inf)
    leaves = np.zeros((count, inner + 1))
    for tree, (predictor,) in enumerate(model._predictors):
        waiting = [(0, predictor.nodes[0])]
        while waiting:
            place, node = waiting.pop()
            if place >= inner:
                leaves[tree, place - inner] = node["value"]
            elif node["is_leaf"]:
                waiting.append((2 * place + 1, node))
            else:
                columns[tree, place], thresholds[tree, place] = (
                    node["feature_idx"],
                    node["num_threshold"],
                )
                children = predictor.nodes[[node["left"], node["right"]]]
                waiting += zip((2 * place + 1, 2 * place + 2), children, strict=True)
    leaves[0] += model._baseline_prediction.item()
    return {"columns": columns, "thresholds": thresholds, "leaves": leaves}


def _logistic(inputs: Floats, wrong: Labels, ridge: float) -> Floats:
    """With no negative slope, so that more doubt never lowers a risk."""
    design = np.column_stack([inputs, np.ones(len(inputs))])
    is_slope = np.arange(design.shape[1]) < inputs.shape[1]

    def loss(w: Floats) -> tuple[float, Floats]:
        odds, slopes = design @ w, w * is_slope
        value = np.mean(np.logaddexp(0, odds) - wrong * odds) + ridge * slopes @ slopes / 2
        return value, design.T @ (expit(odds) - wrong) / len(odds) + ridge * slopes

    limits = [(0 if each else None, None) for each in is_slope]
    return np.asarray(optimize.minimize(loss, 0.0 * is_slope, jac=True, bounds=limits).x)


def _power(risks: Sequence[Floats], wrong: Sequence[bool]) -> Floats:
    def loss(power: float) -> float:
        pooled = np.array([heads.pooled(each, power) for each in risks]).clip(1e-4, 1 - 1e-4)
        return float(-np.log(np.where(wrong, pooled, 1 - pooled)).mean())

    return np.array([optimize.minimize_scalar(loss, bounds=(1, 8), method="bounded").x])
