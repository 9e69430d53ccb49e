"""The weighted loss, and what it knows about each sample."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from stanchion._options import check_integer, check_number
from stanchion.common.files.stored import check_version
from stanchion.common.progress import track
from stanchion.common.training import seeded
from stanchion.train.robust_flow import _sweep
from stanchion.train.robust_flow._labels import doubt_labels
from stanchion.train.robust_flow._neighbours import Neighbours
from stanchion.train.robust_flow._path import (
    Field,
    Samples,
    Source,
    are_classes,
    evaluating,
    noise_seed,
    residuals,
)

_FORMAT_VERSION = 1
_TIMES = tuple(((j + 0.5) / 8) ** 0.5 for j in range(8))
_LABEL_TIMES = (0.3, 0.5, 0.2, 0.4)
_RELATIVE_TEMPERATURE = 0.05
_ODDS_TEMPERATURE = 0.25  # many doubtful labels, each kept in part, would still blur the classes
_REFRESHES = 32  # of a running average's quantile, in an epoch


@dataclass(frozen=True)
class Suspect:
    """A sample that counts for less than half. What was not measured is None."""

    index: int
    weight: float
    is_corrupted: bool
    score: float | None
    margin: float | None
    label: int | None
    likelier_label: int | None


class RobustLoss(nn.Module):
    """The mean squared error of velocities, with a weight for each of `size` samples.

    Every weight is 1 until its sample is scored. All state is in `state_dict()`.

    Args:
        contamination: The share of samples to discard as corrupted (TRS).
        check_labels: Whether sweeps discard samples that another class explains better (CCS).
        method: "neighbours" weighs what a sample's nearest others say beside the flow, and its
            margins are log odds against the labels. "paper" asks the flow alone.
        smoothing: β of the paper's running average, which then scores samples in place of sweeps.
        warm_up: The calls before that average starts.
        temperature: τ of the weights, in units of the residual. By default it follows the scores.
        times, early_times, label_times: Where a sweep scores samples, distant ones, and labels.
        draws: Of noise, at each time.
        rivals: The other classes that a sweep follows up, after two passes with all of them.
    """

    weights: Tensor
    scores: Tensor  # NaN until measured, like the margins
    margins: Tensor
    _labels: Tensor  # -1 without classes, like the likelier ones
    _likelier: Tensor
    _scales: Tensor  # the scores' threshold and temperature, and the margins' temperature
    _counts: Tensor  # calls, and samples since the threshold was found
    _format_version: Tensor

    def __init__(
        self,
        size: int,
        *,
        contamination: float = 0.0,
        check_labels: bool = False,
        method: Literal["neighbours", "paper"] = "neighbours",
        smoothing: float | None = None,
        warm_up: int = 0,
        temperature: float | None = None,
        times: Sequence[float] = _TIMES,
        early_times: Sequence[float] = (0.0, 0.1),
        label_times: Sequence[float] = _LABEL_TIMES,
        draws: int = 2,
        rivals: int = 3,
    ) -> None:
        super().__init__()
        check_integer("size", size, 1)
        self._contamination = check_number("contamination", contamination, "[0, 1)")
        self._check_labels, self._warm_up = bool(check_labels), check_integer("warm_up", warm_up, 0)
        if method not in ("neighbours", "paper"):
            raise ValueError(f'method must be "neighbours" or "paper", got {method!r}')
        self._asks_neighbours = method == "neighbours"
        self._smoothing = self._temperature = None
        if smoothing is not None:
            self._smoothing = check_number("smoothing", smoothing, "[0, 1)")
            if not contamination:
                raise ValueError("smoothing needs a contamination above 0")
        elif warm_up:
            raise ValueError("warm_up needs smoothing; without it, the first sweep ends warm-up")
        if temperature is not None:
            self._temperature = check_number("temperature", temperature, "(0, inf)")
        check_integer("draws", draws, 1)
        self._times = _checked_times("times", times, 1) * draws
        self._early_times = _checked_times("early_times", early_times, 0) * draws
        self._label_times = _checked_times("label_times", label_times, 1) * draws
        self._rivals = check_integer("rivals", rivals, 1)
        for name, buffer in {
            "weights": torch.ones(size),
            "scores": torch.full([size], torch.nan),
            "margins": torch.full([size], torch.nan),
            "_labels": torch.full([size], -1),
            "_likelier": torch.full([size], -1),
            "_scales": torch.full([3], torch.nan),
            "_counts": torch.tensor([0, size]),
            "_format_version": torch.tensor(_FORMAT_VERSION),
        }.items():
            self.register_buffer(name, buffer)
        self.register_load_state_dict_pre_hook(_check_stored_version)  # type: ignore[no-untyped-call]

    def forward(self, predicted: Tensor, target: Tensor, indices: Any) -> Tensor:
        """`indices` are the batch's places in the data, which stay the same in every epoch."""
        rows = torch.as_tensor(indices, device=self.weights.device)
        if predicted.shape != target.shape or not target.numel() or not target.ndim:
            shapes = f"{tuple(predicted.shape)} and {tuple(target.shape)}"
            raise ValueError(f"predicted and target must be batches of one shape, got {shapes}")
        if rows.shape != target.shape[:1] or rows.is_floating_point() or rows.dtype == torch.bool:
            got = f"{rows.dtype} of shape {tuple(rows.shape)}"
            raise ValueError(f"indices must be {len(target)} integers, got {got}")
        low, high = map(int, (rows := rows.long()).aminmax())
        if low < 0 or high >= len(self.weights):
            got = str(low if low < 0 else high)
            raise ValueError(f"indices must be from 0 to {len(self.weights) - 1}, got {got}")
        found = residuals(predicted, target)
        if self._smoothing is not None and self.training:
            self._average(rows, found.detach().to(self.scores), 1 - self._smoothing)
        return (self.weights[rows].to(found) * found).mean()

    def draw_times(self, count: int) -> Tensor:
        """Training times: uniform, or with density 2t for the running average."""
        uniform = torch.rand(count, device=self.weights.device)
        return uniform if self._smoothing is None else uniform.sqrt()

    def sweep(
        self,
        field: Field,
        data: Any,
        labels: Any = None,
        *,
        batch_size: int = 256,
        source: Source = torch.randn_like,
        seed: int = 0,
        progress: bool = False,
    ) -> None:
        """Scores every sample and replaces the weights. After an error, the old ones stand.

        Args:
            field: Called as `field(t, x)`, or `field(t, x, labels)`, on `batch_size` samples.
            data: An array, a tensor or a dataset, in the order of the indices.
            labels: A class for each sample; or any other condition, without `check_labels`.
            source: Draws the noise for a batch of data.
        """
        samples = self._checked_samples(field, data, labels)
        size, count = check_integer("batch_size", batch_size, 1), len(self.weights)
        classes = samples.labels.unique() if self._check_labels else None  # type: ignore[union-attr]
        scores, margins, likelier = (v.clone() for v in (self.scores, self.margins, self._likelier))
        early, tables = torch.zeros_like(scores), []
        batches = torch.arange(count).split(size) if self._has_scores or self._check_labels else ()
        shown = track(batches, "Sweeping", unit="batch", progress=progress)
        with evaluating(field), seeded(noise_seed(check_integer("seed", seed, 0))):
            for rows in shown:
                (x, y), found = samples.batch(rows), []
                if classes is not None and y is not None:
                    margin, rival, table = _sweep.compare_labels(
                        field, x, y, classes.to(y.device), self._label_times, self._rivals, source
                    )
                    y = rival.where(margin > 0, y)  # so a wrong label does not look corrupted
                    likelier[rows] = y.to(likelier)
                    found.append((margins, margin))
                    tables += [table.float().cpu()] * self._asks_neighbours
                for column, times in [(scores, self._times), (early, self._early_times)]:
                    if self._has_scores and times:
                        found.append((column, _sweep.mean_residuals(field, x, [y], times, source)))
                for column, values in found:
                    column[rows] = values.ravel().to(column)
                    if len(bad := rows[~column[rows].isfinite().cpu()]):
                        raise FloatingPointError(f"sample {int(bad[0])} has a non-finite residual")
        if self._has_scores:
            # A trained field learns a coherent cluster of outliers, whose late residuals are then
            # ordinary. Early on the path it cannot yet tell where a sample ends.
            scores = _sweep.worse_of(scores, early)
        if asked := self._ask_neighbours(samples, size, seed, scores, tables):
            scores, margins, likelier = asked
        self._keep(samples, scores, margins, likelier)

    def suspects(self, count: int | None = None) -> list[Suspect]:
        """The samples that are more discarded than kept, with the most doubtful first."""
        corrupted, mislabelled = self._doubts(slice(None))
        doubts = corrupted.maximum(mislabelled)
        rows = doubts.argsort(descending=True, stable=True)[: int((doubts > 0).sum())]
        rows = rows[: None if count is None else check_integer("count", count, 0)]
        columns = (
            self.weights,
            corrupted > 0,
            self.scores,
            self.margins,
            self._labels,
            self._likelier,
        )
        return [
            Suspect(
                row,
                weight,
                is_corrupted,
                score if score == score else None,
                margin if margin == margin else None,
                label if label >= 0 else None,
                likelier if margin > 0 else None,
            )
            for row, weight, is_corrupted, score, margin, label, likelier in zip(
                rows.tolist(), *(column[rows].tolist() for column in columns), strict=True
            )
        ]

    def kept_by_class(self) -> dict[int, float]:
        """Each given class's mean weight. A low one may be a rare class, and not a bad one."""
        if self._labels[0] < 0:
            raise ValueError("the classes are unknown until a sweep is given them as labels")
        classes, codes, sizes = self._labels.cpu().unique(return_inverse=True, return_counts=True)
        shares = codes.bincount(self.weights.cpu().double()) / sizes
        return dict(zip(classes.tolist(), shares.tolist(), strict=True))

    @property
    def _has_scores(self) -> bool:
        return self._contamination > 0 and self._smoothing is None

    def _screen(self, samples: Samples, batch_size: int, seed: int) -> None:
        """A sweep before the field knows anything, unless there was one."""
        is_new = self.scores.isnan().all() and self.margins.isnan().all()
        if is_new and (asked := self._ask_neighbours(samples, batch_size, seed, None, [])):
            self._keep(samples, *asked)

    def _ask_neighbours(
        self,
        samples: Samples,
        batch_size: int,
        seed: int,
        by_flow: Tensor | None,
        tables: list[Tensor],
    ) -> tuple[Tensor, Tensor, Tensor] | None:
        """Each sample's score, margin and likelier label, joined with the flow's findings."""
        if not (self._asks_neighbours and (self._has_scores or self._check_labels)):
            return None
        with seeded(noise_seed(seed, 2)), torch.inference_mode(False), torch.no_grad():
            near = Neighbours.of(samples, len(self.weights), batch_size)
            scores, is_sound = self.scores, torch.ones(len(self.weights), dtype=torch.bool)
            if self._has_scores:
                sparsity = near.sparsity.to(scores)
                if by_flow is not None:
                    scores = _sweep.worse_of(by_flow, sparsity)
                else:  # remoteness is what the early residuals will show
                    scores = _sweep.worse_of(
                        sparsity, near.remoteness.to(scores) * bool(self._early_times)
                    )
                is_sound = (scores <= _sweep.quantile(scores, 1 - self._contamination)).cpu()
            if not self._check_labels or samples.labels is None:
                return scores, self.margins, self._likelier
            classes, codes = samples.labels.cpu().unique(return_inverse=True)
            odds, rivals = doubt_labels(
                codes, near, torch.cat(tables) if tables else None, is_sound
            )
        return scores, odds, classes[rivals.where(odds > 0, codes)]

    def _keep(self, samples: Samples, scores: Tensor, margins: Tensor, likelier: Tensor) -> None:
        self.scores.copy_(scores), self.margins.copy_(margins), self._likelier.copy_(likelier)
        if samples.labels is not None and are_classes(samples.labels):
            self._labels.copy_(samples.labels)
        self._reweigh()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Follows a move to a device but not a cast, since half precision freezes an average."""
        return super()._apply(lambda buffer: buffer.to(fn(buffer).device), recurse)  # type: ignore[no-untyped-call]

    def _checked_samples(self, field: Field, data: Any, labels: Any) -> Samples:
        samples = Samples(field, data, labels, len(self.weights))
        given = samples.labels
        if given is None or not are_classes(given):
            if self._check_labels:
                raise ValueError("check_labels needs labels: one integer class for each sample")
        elif given.min() < 0:
            raise ValueError(f"labels must not be negative, got {int(given.min())}")
        elif self._check_labels and given.min() == given.max():
            raise ValueError(f"check_labels needs two classes, but every label is {int(given[0])}")
        return samples

    def _settings(self) -> dict[str, Any]:
        names = "contamination check_labels smoothing warm_up temperature rivals times"
        found = {k: getattr(self, f"_{k}") for k in [*names.split(), "early_times", "label_times"]}
        return found if self._asks_neighbours else found | {"method": "paper"}

    def _average(self, rows: Tensor, found: Tensor, rate: float) -> None:
        self._counts[0] += 1
        if self._counts[0] <= self._warm_up:
            return
        is_finite = found.isfinite()  # one overflow in half precision must not last
        rows, places, repeats = rows[is_finite].unique(return_inverse=True, return_counts=True)
        means = found.new_zeros(len(rows)).index_add_(0, places, found[is_finite]) / repeats
        old = self.scores[rows]
        self.scores[rows] = means.where(old.isnan(), old.lerp(means, rate))
        self._counts[1] += len(rows)
        if self._counts[1] * _REFRESHES >= len(self.weights):
            self._reweigh()
        else:
            self.weights[rows] = self._weights_of(rows)

    def _reweigh(self) -> None:
        scores, margins = (values[~values.isnan()] for values in (self.scores, self.margins))
        if len(scores):
            self._scales[0] = _sweep.quantile(scores, 1 - self._contamination)
            self._scales[1] = self._temperature or _RELATIVE_TEMPERATURE * _sweep.spread(scores)
            self._counts[1] = 0
        if len(margins):
            papers = self._temperature or _RELATIVE_TEMPERATURE * margins.abs().median()
            self._scales[2] = _ODDS_TEMPERATURE if self._asks_neighbours else papers
        self.weights.copy_(self._weights_of(slice(None)))

    def _doubts(self, rows: Any) -> tuple[Tensor, Tensor]:
        """The log odds of discarding a sample as corrupted, and as mislabelled."""
        temperatures = self._scales[1:].clamp_min(torch.finfo(self._scales.dtype).tiny)
        doubts = torch.stack([self.scores[rows] - self._scales[0], self.margins[rows]], 1)
        corrupted, mislabelled = (doubts / temperatures).nan_to_num(-torch.inf).unbind(1)
        return corrupted, mislabelled

    def _weights_of(self, rows: Any) -> Tensor:
        corrupted, mislabelled = self._doubts(rows)
        weights = (-corrupted).sigmoid() * (-mislabelled).sigmoid()
        return weights.where(weights > 1e-6, 0)  # subnormal gradients are very slow on a CPU


def _checked_times(name: str, times: Sequence[float], fewest: int) -> list[float]:
    if isinstance(times, Tensor):
        times = times.tolist()
    if not hasattr(times, "__len__") or len(times) < fewest:
        raise ValueError(f"{name} must be a list of times, got {times!r}")
    return [check_number(name, time, "[0, 1]") for time in times]


def _check_stored_version(_: nn.Module, state: dict[str, Any], prefix: str, *rest: Any) -> None:
    if (version := state.get(f"{prefix}_format_version")) is not None:
        check_version("the loss's state", int(version), _FORMAT_VERSION)
