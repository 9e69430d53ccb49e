"""What the user brings to a network, and what comes back."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any

from stanchion._options import check_integer
from stanchion.common.extras import require_extra

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True, eq=False)
class Node:
    """One participant. Its model is trained in place.

    Only parameters that require gradients are shared. Buffers, such as batch-norm statistics,
    frozen parameters and the optimiser's state stay local.

    Args:
        data: Batches, such as a DataLoader. It is started again when it runs out.
        loss: Called as `loss(model, batch)`. By default, the cross-entropy of `(inputs, labels)`.
        local_steps: Optimiser steps per round.
    """

    model: "torch.nn.Module"
    optimizer: "torch.optim.Optimizer"
    data: Iterable[Any]
    _: KW_ONLY
    loss: Callable[[Any, Any], "torch.Tensor"] | None = None
    local_steps: int = 1

    def __post_init__(self) -> None:
        require_extra("models")
        import torch

        kinds = {"model": torch.nn.Module, "optimizer": torch.optim.Optimizer, "data": Iterable}
        for name, kind in kinds.items():
            if not isinstance(value := getattr(self, name), kind):
                raise TypeError(f"{name} must be a {kind.__name__}, got {type(value).__name__}")
        check_integer("local_steps", self.local_steps, 1)
        shared = {id(p) for p in self.model.parameters() if p.requires_grad}
        trained = {id(p) for group in self.optimizer.param_groups for p in group["params"]}
        if not shared & trained:
            raise ValueError("optimizer must train parameters of this model, and trains none")


@dataclass(frozen=True)
class Round:
    """One round of one real node, or of all simulated ones."""

    number: int  # from 1
    loss: float  # the mean over the local steps
    over_bound: int  # nodes that had more than `trim` peers known to be faulty
    failures: Mapping[str, str]  # the cause for each real peer that gave no usable model
