"""Five ways to cluster features, and three scores of clusters against classes."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from sklearn import cluster, metrics, mixture
from torch import Tensor, nn
from torch.nn.functional import mse_loss

from stanchion.common.training import seeded, shuffled_batches

_BATCH = 256


def _spectral(features: Any, count: int, seed: int) -> Any:
    options = {"affinity": "nearest_neighbors", "n_neighbors": min(10, len(features) - 1)}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Graph is not fully connected")  # classes that lie apart
        return cluster.SpectralClustering(count, random_state=seed, **options).fit_predict(features)


def _kmeans(features: Any, count: int, seed: int) -> Any:
    return cluster.KMeans(count, n_init=10, random_state=seed).fit_predict(features)


def _mixture(features: Any, count: int, seed: int) -> Any:
    model = mixture.GaussianMixture(
        count, covariance_type="diag", reg_covar=1e-4, random_state=seed
    )
    return model.fit_predict(features.astype(np.float64))


def _ward(features: Any, count: int, _: int) -> Any:
    return cluster.AgglomerativeClustering(count).fit_predict(features)


@torch.enable_grad()
def _deep(features: Any, count: int, seed: int) -> Any:
    """Deep embedded clustering, which keeps the autoencoder's loss."""
    x = torch.as_tensor(features, dtype=torch.float32)
    with seeded(seed):
        encoder, decoder = (
            nn.Sequential(nn.Linear(a, 500), nn.ReLU(), nn.Linear(500, b))
            for a, b in [(x.shape[1], count), (count, x.shape[1])]
        )
    centres = torch.zeros(count, count, requires_grad=True)
    optimizer = torch.optim.Adam([*encoder.parameters(), *decoder.parameters(), centres], 1e-3)
    batches = shuffled_batches(len(x), _BATCH, seed)

    def shares(codes: Tensor) -> Tensor:
        closeness = 1 / (1 + (codes[:, None] - centres).square().sum(2))
        return torch.div(closeness, closeness.sum(1, keepdim=True))

    def ten_epochs(goal: Tensor | None) -> None:
        for _ in range(10 * -(-len(x) // _BATCH)):
            codes = encoder(x[rows := next(batches)])
            loss = mse_loss(decoder(codes), x[rows])
            if goal is not None:
                loss = loss + nn.functional.kl_div(
                    shares(codes).log(), goal[rows], reduction="batchmean"
                )
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

    @torch.no_grad()
    def all_shares() -> Tensor:
        return torch.cat([shares(encoder(part)) for part in x.split(_BATCH)])

    ten_epochs(None)
    start = cluster.KMeans(count, n_init=10, random_state=seed).fit(encoder(x).detach().numpy())
    centres.data = torch.tensor(start.cluster_centers_, dtype=torch.float32)
    current = all_shares()
    for _ in range(10):
        sharpened = current**2 / current.sum(0)
        ten_epochs(sharpened / sharpened.sum(1, keepdim=True))
        before, current = current, all_shares()
        if (before.argmax(1) != current.argmax(1)).double().mean() < 0.001:
            break
    return current.argmax(1).numpy()


ALGORITHMS: dict[str, Callable[[Any, int, int], Any]] = {
    "spectral": _spectral,
    "kmeans": _kmeans,
    "mixture": _mixture,
    "ward": _ward,
    "deep": _deep,
}


def cluster_scores(labels: Any, clusters: Any, tasks: Any) -> dict[str, list[float]]:
    """Each task's metrics, by their names' suffixes. Clusters are matched to classes once."""
    counts = np.zeros((clusters.max() + 1, labels.max() + 1))
    np.add.at(counts, (clusters, labels), 1)
    matched = np.full(len(counts), -1)
    rows, columns = linear_sum_assignment(counts, maximize=True)
    matched[rows] = columns
    masks = [tasks == task for task in np.unique(tasks)]
    return {
        "": [float(np.mean(matched[clusters[m]] == labels[m])) for m in masks],
        "_ari": [metrics.adjusted_rand_score(labels[m], clusters[m]) for m in masks],
        "_nmi": [metrics.normalized_mutual_info_score(labels[m], clusters[m]) for m in masks],
    }
