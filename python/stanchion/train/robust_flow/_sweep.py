"""A batch's residuals at fixed times, under its own labels and under others."""

from collections.abc import Sequence

import torch
from torch import Tensor

from stanchion.train.robust_flow._path import Field, Source, between, residuals, velocity

_SCREENING_PASSES = 2


def mean_residuals(
    field: Field,
    data: Tensor,
    candidates: Sequence[Tensor | None],
    times: Sequence[float],
    source: Source,
) -> Tensor:
    """(samples, candidates). All candidate labels meet the same noise, which then cancels."""
    total = None
    for time in times:
        noise, t = source(data), data.new_full((len(data),), time)
        x, target = between(noise, data, t), data - noise
        found = [residuals(velocity(field, t, x, labels), target) for labels in candidates]
        total = torch.stack(found, 1) if total is None else total + torch.stack(found, 1)
    assert total is not None
    return total / len(times)


def compare_labels(
    field: Field,
    data: Tensor,
    labels: Tensor,
    classes: Tensor,
    times: Sequence[float],
    rivals: int,
    source: Source,
) -> tuple[Tensor, Tensor, Tensor]:
    """By how much each label's residual exceeds the best other class's, and that class; and the
    residuals under all classes, less those under the label."""
    places = torch.arange(len(classes) - 1, device=labels.device)
    others = classes[places + (places >= torch.searchsorted(classes, labels)[:, None])]
    candidates = torch.cat([labels[:, None], others], 1)

    def total(times: Sequence[float]) -> Tensor:
        columns = list(candidates.T.contiguous())
        return len(times) * mean_residuals(field, data, columns, times, source)

    sums = total(times[:_SCREENING_PASSES])
    columns = torch.searchsorted(classes, candidates)
    table = sums.scatter(1, columns, sums - sums[:, :1]) / len(times[:_SCREENING_PASSES])
    if rivals < others.shape[1]:
        nearest = 1 + sums[:, 1:].topk(rivals, largest=False).indices
        kept = torch.cat([torch.zeros_like(nearest[:, :1]), nearest], 1)
        candidates, sums = candidates.gather(1, kept), sums.gather(1, kept)
    if len(times) > _SCREENING_PASSES:
        sums += total(times[_SCREENING_PASSES:])
    table.scatter_(1, torch.searchsorted(classes, candidates), (sums - sums[:, :1]) / len(times))
    best, place = sums[:, 1:].min(1)
    return (sums[:, 0] - best) / len(times), candidates.gather(1, 1 + place[:, None])[:, 0], table


def worse_of(scores: Tensor, others: Tensor) -> Tensor:
    """Once the others have the scores' centre and spread."""
    if spread(others) == 0:
        return scores
    return scores.maximum(
        scores.median() + (others - others.median()) * (spread(scores) / spread(others))
    )


def spread(values: Tensor) -> Tensor:
    """A normal sample's deviation, from the lower half alone, where outliers have no say."""
    return (values.median() - quantile(values, 0.25)) / 0.6745


def quantile(values: Tensor, share: float) -> Tensor:
    """As `torch.quantile`, which refuses over 16 million values."""
    place = share * (len(values) - 1)
    low, high = (values.kthvalue(min(int(place) + k, len(values))).values for k in (1, 2))
    return low.lerp(high, place % 1)
