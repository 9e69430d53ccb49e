"""A classifier's losses on the rows of a data set."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.utils.data import Subset, TensorDataset, default_collate

from stanchion.common.models import inference
from stanchion.common.overlap import require_disjoint

Data = Any  # a pair of tensors, or anything with a length whose rows can be collated
Collate = Callable[[list[Any]], Any]

_ROWS_AT_ONCE = 128


class Rows:
    def __init__(
        self, name: str, model: torch.nn.Module, data: Data, collate: Collate | None
    ) -> None:
        if (
            isinstance(data, tuple)
            and len(data) == 2
            and all(hasattr(part, "shape") for part in data)
        ):
            if len(data[0]) != len(data[1]):
                raise ValueError(
                    f"{name} must have a label per row, {len(data[0])}, got {len(data[1])}"
                )
            data = TensorDataset(*map(torch.as_tensor, data))
        if not (hasattr(data, "__getitem__") and hasattr(data, "__len__")):
            raise TypeError(
                f"{name} must be a Dataset, or inputs and labels, got {type(data).__name__}"
            )
        if not len(data):
            raise ValueError(f"{name} must not be empty")
        self._name, self._model, self._data, self._collate = name, model, data, collate

    def __len__(self) -> int:
        return len(self._data)

    def losses(self, rows: Sequence[int]) -> Tensor:
        return cross_entropy(*self._outputs(rows), reduction="none")

    def measured(self) -> tuple[Tensor, Tensor, int]:
        """Without dropout: each row's loss, whether it is right, and the number of classes."""
        losses, hits = [], []
        with inference(self._model):
            for rows in torch.arange(len(self)).split(_ROWS_AT_ONCE):
                logits, labels = self._outputs(rows.tolist())
                losses.append(cross_entropy(logits, labels, reduction="none").cpu().double())
                hits.append((logits.argmax(1) == labels).cpu())
        if not torch.cat(losses).isfinite().all():
            raise FloatingPointError(f"the model's losses on {self._name} must be finite")
        return torch.cat(losses), torch.cat(hits), logits.shape[1]

    def _outputs(self, rows: Sequence[int]) -> tuple[Tensor, Tensor]:
        if type(self._data) is TensorDataset and self._collate is None:
            batch = self._data[list(rows)]
        else:
            batch = (self._collate or default_collate)([self._data[row] for row in rows])
        if isinstance(batch, Mapping) and (
            key := next((k for k in ("labels", "label") if k in batch), None)
        ):
            batch = {name: value for name, value in batch.items() if name != key}, batch[key]
        if isinstance(batch, Mapping) or len(batch) != 2:
            raise ValueError(
                f"a batch of {self._name} must be inputs and labels, or a dict with 'labels'"
            )
        (inputs, labels), device = batch, next(self._model.parameters()).device
        if isinstance(inputs, Mapping):
            output = self._model(**{name: value.to(device) for name, value in inputs.items()})
        else:
            output = self._model(inputs.to(device))
        logits = getattr(output, "logits", output).float()
        if logits.ndim != 2 or logits.shape[1] < 2 or labels.shape != logits.shape[:1]:
            raise ValueError(
                f"model must give a logit per class, and {self._name} a label per row; "
                f"got shapes {tuple(logits.shape)} and {tuple(labels.shape)}"
            )
        if (is_bad := (labels < 0) | (labels >= logits.shape[1]) | (labels != labels.long())).any():
            raise ValueError(
                f"the labels of {self._name} must be from 0 to {logits.shape[1] - 1}, got "
                f"{labels[is_bad][0].item()}"
            )
        return logits, labels.to(logits.device, torch.int64)


def require_apart(*sets: Rows) -> None:
    """Subsets of one data set go by their indices, which random augmentation cannot disguise."""
    given = {rows._name: rows._data for rows in sets}
    sources = {id(data.dataset) if isinstance(data, Subset) else None for data in given.values()}
    if len(sources) == 1 and None not in sources:
        require_disjoint({name: data.indices for name, data in given.items()})
    else:
        require_disjoint({name: map(d.__getitem__, range(len(d))) for name, d in given.items()})
