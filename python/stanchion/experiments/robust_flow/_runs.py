"""One flow for each way of handling a spoilt set."""

import time
from typing import Any

import numpy as np
import torch
from cleanlab.filter import find_label_issues
from cleanlab.outlier import OutOfDistribution
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_predict
from torch import Tensor

from stanchion import ops
from stanchion.common.statistics import auroc
from stanchion.common.training import seeded
from stanchion.experiments.robust_flow._problems import CORRUPTED, Problem
from stanchion.train.robust_flow import MLP, RobustLoss, sample, train

PLAIN, HUBER, FILTERED, OURS, ORACLE = "plain", "Huber", "cleanlab first", "sweeps", "oracle"
AVERAGE = "running average"
SHOWN_POINTS, SHOWN_DIGITS = 600, 20

Scores = dict[str, Any]


class _Huber(RobustLoss):
    """Of each sample's whole error, so that a far one pulls no harder than a near one."""

    def forward(self, predicted: Tensor, target: Tensor, indices: Any) -> Tensor:
        errors = (predicted - target).flatten(1).square().mean(1).add(1e-12).sqrt()
        bend = float(errors.detach().median())
        return 2 * torch.nn.functional.huber_loss(errors, torch.zeros_like(errors), delta=bend)


def methods_for(problem: Problem) -> list[str]:
    return [PLAIN, HUBER, FILTERED, *[AVERAGE] * (problem.labels is None), OURS, ORACLE]


def measure(problem: Problem, method: str, steps: int, seed: int) -> dict[str, Any]:
    """All methods start from one field, and take the same number of steps."""
    data, labels, shape = problem.data, problem.labels, problem.data.shape[1:]
    with seeded(seed):
        classes = None if labels is None else int(labels.max()) + 1
        field = MLP(shape, classes=classes, width=128 if len(shape) == 1 else 256)
    started, scores = time.process_time(), Scores()
    is_kept = ~(problem.is_corrupted | problem.is_mislabelled) if method == ORACLE else slice(None)
    if method == FILTERED:
        is_kept, scores = _filtered(problem)
    loss = _loss(problem, method, len(data[is_kept]), steps)
    kept_labels = None if labels is None else labels[is_kept]
    train(field, loss, data[is_kept], kept_labels, steps=steps, seed=seed)
    found: dict[str, Any] = {"seconds": time.process_time() - started}
    if method in (OURS, AVERAGE):
        scores = {"corrupted": loss.scores.numpy(), "mislabelled": loss.margins.numpy()}
    for name, truth in [
        ("corrupted", problem.is_corrupted),
        ("mislabelled", problem.is_mislabelled),
    ]:
        if scores and truth.any():
            found[f"auroc_{name}"] = auroc(scores[name], truth.numpy()).value
    if method == OURS and labels is not None:
        changed = [s for s in loss.suspects() if s.likelier_label is not None]
        rights = [problem.true_labels[s.index] == s.likelier_label for s in changed]
        found |= {"likelier_is_right": np.mean(rights), "kept_by_class": loss.kept_by_class()}
    return found | _judged(problem, field, seed)


def _loss(problem: Problem, method: str, size: int, steps: int) -> RobustLoss:
    share = CORRUPTED * bool(problem.is_corrupted.any())
    if method == OURS:
        return RobustLoss(size, contamination=share, check_labels=problem.labels is not None)
    if method == AVERAGE:
        return RobustLoss(size, contamination=share, smoothing=0.99, warm_up=steps // 4)
    return _Huber(size) if method == HUBER else RobustLoss(size)


def _filtered(problem: Problem) -> tuple[Any, Scores]:
    """Outliers by their neighbours' distance, and labels by a cross-validated classifier."""
    features, scores = problem.data.flatten(1).numpy(), {}
    is_kept = np.ones(len(features), bool)
    if problem.is_corrupted.any():
        scores["corrupted"] = -OutOfDistribution().fit_score(features=features, verbose=False)
        is_kept &= scores["corrupted"] <= np.quantile(scores["corrupted"], 1 - CORRUPTED)
    if problem.labels is not None:
        labels = problem.labels.numpy()
        model = LogisticRegression(C=2 / features.shape[1], max_iter=500)  # or it learns the noise
        chances = cross_val_predict(model, features, labels, method="predict_proba")
        is_given = np.eye(chances.shape[1], dtype=bool)[labels]
        scores["mislabelled"] = np.where(is_given, 0, chances).max(1) - chances[is_given]
        is_kept &= ~find_label_issues(labels, chances, filter_by="predicted_neq_given", n_jobs=1)
    return torch.from_numpy(is_kept), scores


def _judged(problem: Problem, field: MLP, seed: int) -> dict[str, Any]:
    """With labels, W2 is the mean over the classes."""
    test, labels = problem.test, None if problem.labels is None else problem.test_labels
    made, found = sample(field, test.shape, labels, steps=16, seed=seed), Scores()
    groups = [slice(None)] if labels is None else [labels == k for k in labels.unique()]
    pairs = [[made[rows].flatten(1), test[rows].flatten(1)] for rows in groups]
    found["w2"] = np.mean([float(matrix[0, 1]) for matrix in ops.wasserstein_matrices(pairs)])
    if problem.classify is not None and labels is not None:
        found["class_accuracy"] = (problem.classify(made) == labels).double().mean().item()
    if seed == 0:
        is_image = test.ndim > 2
        wanted = torch.arange(SHOWN_DIGITS if is_image else SHOWN_POINTS)
        wanted %= int(problem.test_labels.max()) + 1
        shown = sample(field, (len(wanted), *test.shape[1:]), None if labels is None else wanted)
        found["shown"] = {"samples": shown.double().numpy().round(2), "labels": wanted.numpy()}
    return found
