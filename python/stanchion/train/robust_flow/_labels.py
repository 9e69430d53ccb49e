"""The odds that a label is wrong, from witnesses that are trusted as far as the labels bear out.

The true class is a softmax of the witnesses' weighted sum, and the given label is drawn from it
through a confusion matrix. Both are fitted to the given labels by maximum likelihood.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import one_hot, softplus

from stanchion.train.robust_flow._neighbours import Neighbours

_RINGS = (0, 1, 2, 4, 8, 16, 32, 64)  # of neighbours, by rank
_HARM = 3  # of keeping a wrong label, against losing a right one
_BLOCK_VALUES = 2**17  # of samples times classes
_FIRST_TRUST, _SHRINKAGE, _PRICE_OF_NOISE = 3.0, 0.005, 2.0


def doubt_labels(
    codes: Tensor, neighbours: Neighbours, residuals: Tensor | None, is_sound: Tensor
) -> tuple[Tensor, Tensor]:
    """The log odds against each label, weighed by the harm; and the likeliest other class.

    Args:
        codes: The labels, as numbers from 0 with no gap.
        residuals: The flow's, (samples, classes), if it has been trained.
        is_sound: Which samples are not corrupted. Only these are learnt from.
    """
    witnesses = _Witnesses(codes, neighbours, residuals)
    size = max(256, _BLOCK_VALUES // witnesses.classes)
    chosen = is_sound.nonzero()[torch.randperm(int(is_sound.sum()))[:size], 0]
    trust, confusion = _fit(witnesses(chosen), codes[chosen])
    found = []
    for rows in torch.arange(len(codes)).split(size):
        logs, given = witnesses(rows) @ trust + confusion.T[codes[rows]], codes[rows, None]
        others = logs.scatter(1, given, -torch.inf)
        found.append((others.logsumexp(1) - logs.gather(1, given)[:, 0], others.argmax(1)))
    odds, rivals = map(torch.cat, zip(*found, strict=True))
    return odds + math.log(_HARM), rivals


class _Witnesses:
    """Rings of neighbours, a linear classifier and the flow. The first two never see the sample."""

    def __init__(self, codes: Tensor, neighbours: Neighbours, residuals: Tensor | None) -> None:
        self.classes, self._codes, self._near = int(codes.max()) + 1, codes, neighbours.rows
        points = neighbours.points / neighbours.points.abs().median(0).values.clamp(min=1e-12)
        self._points = torch.nn.functional.pad(points.clamp(-10, 10), (0, 1), value=1).double()
        ridge = torch.eye(self._points.shape[1])
        self._inverse = torch.linalg.inv(self._points.T @ self._points + ridge)
        sums = self._points.new_zeros(self.classes, len(ridge)).index_add_(0, codes, self._points)
        self._slopes, self._flow = self._inverse @ sums.T, None
        if residuals is not None:
            gaps = residuals - residuals.amin(1, keepdim=True)
            usual = gaps.topk(2, largest=False).values[:, 1].median().clamp(min=1e-30)
            self._flow = -(gaps / usual).log1p()

    def __call__(self, rows: Tensor) -> Tensor:
        """(rows, classes, witnesses)."""
        near, points = self._codes[self._near[rows]], self._points[rows]
        empty = torch.zeros(len(rows), self.classes)
        votes = [
            empty.scatter_add(1, ring, torch.ones(ring.shape)) / max(1, ring.shape[1])
            for ring in near.tensor_split(_RINGS[1:-1], 1)
        ]
        leverage = ((points @ self._inverse) * points).sum(1, keepdim=True)
        own = leverage * one_hot(self._codes[rows], self.classes)
        linear = ((points @ self._slopes - own) / (1 - leverage)).float()
        flow = [] if self._flow is None else [self._flow[rows]]
        return torch.stack([*votes, linear, *flow], 2)


def _fit(witnesses: Tensor, codes: Tensor) -> tuple[Tensor, Tensor]:
    """The trust in each witness, and the log chances of each label for each true class."""
    count, classes, width = witnesses.shape
    trust = torch.full([width], _FIRST_TRUST)
    # All wrong labels share `noise`, and a pair of classes departs from it only on evidence.
    noise, pairs = torch.tensor(-1 - math.log(classes)), torch.zeros(classes, classes)

    def confusion() -> Tensor:
        return ((noise + pairs) * (1 - torch.eye(classes))).log_softmax(1)

    def cost() -> Tensor:
        optimizer.zero_grad()
        logs = (witnesses @ softplus(trust)).log_softmax(1) + confusion().T[codes]
        prior = _SHRINKAGE * softplus(trust).square().sum() + 0.1 * pairs.square().sum()
        # Overlapping classes look much like wrong labels, so those must earn their place.
        prior = prior + _PRICE_OF_NOISE * (1 - confusion().diagonal().exp().mean())
        total = (prior - logs.logsumexp(1).sum()) / count
        total.backward()
        return total

    parameters = [each.requires_grad_() for each in (trust, noise, pairs)]
    optimizer = torch.optim.LBFGS(parameters, max_iter=150, line_search_fn="strong_wolfe")
    optimizer.step(cost)
    return softplus(trust.detach()), confusion().detach()
