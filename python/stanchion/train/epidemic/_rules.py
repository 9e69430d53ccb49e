"""The kernel's rules, and the baselines that the simulator adds to them."""

from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import NDArray

from stanchion import ops
from stanchion._arrays import HOST, Placement
from stanchion._options import RobustRule

Matrix = NDArray[np.floating[Any]]
Peers = NDArray[np.int64]

GraphRule = Literal["cs_plus", "gts", "clipped_gossip"]
Rule = Literal[RobustRule, "mean", GraphRule]


def combine(rows: Matrix, peers: Peers, trim: int, rule: Any, work: Placement = HOST) -> Matrix:
    """The new model of each node i, from its own row and the rows `peers[i]`."""
    if rule in get_args(GraphRule):
        return np.array([_gossip(rows[i], rows[near], trim, rule) for i, near in enumerate(peers)])
    if rule == "mean":
        trim, rule = 0, "trimmed_mean"
    results = ops.robust_aggregate_round(work.place(rows), peers, faulty=trim, rule=rule)
    return np.asarray(HOST.place(results))


def fixed_graph(nodes: int, degree: int, seed: int) -> Peers:
    """Each node's neighbours in a random circulant graph, which is connected and regular."""
    if degree % 2 and nodes % 2:
        raise ValueError(f"a fixed graph of {nodes} nodes needs an even `peers`, got {degree}")
    rng = np.random.default_rng(seed)
    steps = np.r_[1, rng.permutation(np.arange(2, (nodes + 1) // 2))][: degree // 2]
    offsets = np.r_[steps, -steps, np.full(degree % 2, nodes // 2)]
    ring = rng.permutation(nodes)
    return np.asarray(ring[(ring.argsort()[:, None] + offsets) % nodes], np.int64)


def _gossip(own: Matrix, others: Matrix, trim: int, rule: str) -> Matrix:
    """On a regular graph, all Metropolis weights are 1 / (degree + 1)."""
    differences = np.vstack([others, own]) - own
    norms = np.linalg.norm(differences, axis=1)
    farthest = np.argsort(-norms, kind="stable")
    scales = np.ones_like(norms)
    if rule == "gts":
        scales[farthest[:trim]] = 0
    elif trim:
        if rule == "cs_plus":
            radius = norms[farthest[2 * trim]]
        else:
            radius = np.sqrt(np.sum(norms[farthest[trim:]] ** 2) / trim)
        np.divide(radius, norms, out=scales, where=norms > radius)
    return np.asarray(own + scales @ differences / len(differences))
