"""Each sample's nearest others, which see detail that a briefly trained flow still blurs."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from stanchion.train.robust_flow._path import Samples

_WIDTH, _NEAREST, _MOST_REFERENCES = 48, 64, 16_384
_BLOCK_VALUES = 2**24
_FOR_SPARSITY = 10


@dataclass(frozen=True)
class Neighbours:
    """On the host. Samples are compared along the data's leading directions."""

    points: Tensor  # (samples, directions)
    rows: Tensor  # (samples, neighbours), from the nearest
    sparsity: Tensor  # the log of the mean distance to the first few
    remoteness: Tensor  # the squared distance to the data's centre

    @classmethod
    def of(cls, samples: Samples, count: int, batch_size: int) -> Self:
        """Among a bounded share of the samples, so that time grows in step with their number."""
        points, left_out = _projected(samples, count, batch_size)
        references = torch.randperm(count)[:_MOST_REFERENCES]
        others, found = points[references], []
        for rows in torch.arange(count).split(_BLOCK_VALUES // len(references)):
            distances = torch.cdist(points[rows], others)
            distances[(rows[:, None] == references).to(points.device)] = torch.inf
            near, places = distances.topk(min(_NEAREST, count - 1), largest=False)
            whole = near[:, :_FOR_SPARSITY].hypot(left_out[rows, None]).mean(1).nan_to_num()
            found.append((references[places.cpu()], whole.clamp(min=1e-30).log().cpu()))
        nearest, sparsity = map(torch.cat, zip(*found, strict=True))
        return cls(points.cpu(), nearest, sparsity, (points.square().sum(1) + left_out**2).cpu())


def _projected(samples: Samples, count: int, batch_size: int) -> tuple[Tensor, Tensor]:
    """The samples' coordinates, and the lengths of what these leave out."""

    def read(rows: Tensor) -> Tensor:
        return samples.finite_batch(rows)[0].reshape(len(rows), -1).float()

    order = torch.randperm(count)
    width = read(order[:1]).shape[1]
    some = read(order[: max(2 * _WIDTH, min(4096, _BLOCK_VALUES // width))])
    centre, basis = some.median(0).values, None
    if width > _WIDTH:
        # Rows count alike, so that a few huge ones do not take the directions.
        rows = torch.nn.functional.normalize(some - centre)
        basis = torch.svd_lowrank(rows, min(_WIDTH, len(rows)), niter=3)[2]
    found = []
    for rows in torch.arange(count).split(batch_size):
        whole = read(rows) - centre
        part = whole if basis is None else whole @ basis
        found.append((part, (whole.square().sum(1) - part.square().sum(1)).relu().sqrt()))
    points, left_out = map(torch.cat, zip(*found, strict=True))
    return points, left_out
