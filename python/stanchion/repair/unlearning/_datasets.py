"""A classifier's losses on the rows of a data set."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import softplus
from torch.utils.data import Subset, TensorDataset, default_collate

from stanchion.common.disjoint import require_disjoint
from stanchion.common.training import inference, placed

Data = Any  # a pair of tensors, or anything with a length whose rows can be collated
Collate = Callable[[list[Any]], Any]

_ROWS_AT_ONCE = 128


class Rows:
    def __init__(
        self, name: str, model: torch.nn.Module, data: Data, collate: Collate | None
    ) -> None:
        if isinstance(data, tuple | list) and len(data) == 2 and hasattr(data[0], "shape"):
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
        return _losses(*self._outputs(rows))

    def measured(self) -> tuple[Tensor, Tensor, int]:
        """Without dropout: each row's loss, whether it is right, and the number of classes."""
        losses, hits = [], []
        with inference(self._model):
            for rows in torch.arange(len(self)).split(_ROWS_AT_ONCE):
                logits, labels = self._outputs(rows.tolist())
                losses.append(_losses(logits, labels).cpu().double())
                hits.append((logits.argmax(1) == labels).cpu())
        if not torch.cat(losses).isfinite().all():
            raise FloatingPointError(f"the model's losses on {self._name} must be finite")
        return torch.cat(losses), torch.cat(hits), logits.shape[1]

    def _outputs(self, rows: Sequence[int]) -> tuple[Tensor, Tensor]:
        if type(self._data) is TensorDataset and self._collate is None:
            batch = self._data[list(rows)]
        else:
            batch = (self._collate or self._stacked)([self._data[row] for row in rows])
        if isinstance(batch, Mapping) and (
            key := next((k for k in ("labels", "label") if k in batch), None)
        ):
            batch = {name: value for name, value in batch.items() if name != key}, batch[key]
        if isinstance(batch, Mapping) or len(batch) != 2:
            raise ValueError(
                f"a batch of {self._name} must be inputs and labels, or a dict with 'labels'"
            )
        (inputs, labels), own = batch, next(self._model.parameters())
        if isinstance(inputs, Mapping):  # without columns of text, such as the tokens' source
            tensors = {name: value for name, value in inputs.items() if torch.is_tensor(value)}
            output = self._model(**{name: placed(value, own) for name, value in tensors.items()})
        else:
            output = self._model(placed(inputs, own))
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

    def _stacked(self, rows: list[Any]) -> Any:
        def with_tensors(row: Mapping[str, Any]) -> dict[str, Any]:
            return {k: torch.tensor(v) if isinstance(v, list) else v for k, v in row.items()}

        try:
            return default_collate([with_tensors(r) if isinstance(r, Mapping) else r for r in rows])
        except (RuntimeError, TypeError, ValueError) as error:
            raise ValueError(f"the rows of {self._name} need a collate function: {error}") from None


def _losses(logits: Tensor, labels: Tensor) -> Tensor:
    """Cross-entropy from the log odds, which does not round to 0 where the model is very sure."""
    others = logits.scatter(1, labels[:, None], -torch.inf).logsumexp(1)
    return softplus(others - logits.gather(1, labels[:, None])[:, 0])


def require_apart(*sets: Rows) -> None:
    """Subsets of one data set go by their indices, which random augmentation cannot disguise."""
    given = {rows._name: rows._data for rows in sets}
    sources = {id(data.dataset) if isinstance(data, Subset) else None for data in given.values()}
    if len(sources) == 1 and None not in sources:
        require_disjoint({name: data.indices for name, data in given.items()})
    else:
        require_disjoint({name: map(d.__getitem__, range(len(d))) for name, d in given.items()})
