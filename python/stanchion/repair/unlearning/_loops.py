"""Ready loops, which stop when the forget set looks as if it had never been seen."""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from stanchion._options import check_integer
from stanchion.common.lm.loading import without_dropout
from stanchion.common.progress import track
from stanchion.common.training import seeded, shuffled_batches
from stanchion.repair.unlearning._datasets import Collate, Data, Rows, require_apart
from stanchion.repair.unlearning._step import Step, Unlearner


@dataclass(frozen=True)
class History:
    steps: list[Step]
    forget_loss: float  # at the end
    stop_loss: float


class _Set(NamedTuple):
    size: int
    losses: Callable[[list[int]], Tensor]


def unlearn_classifier(
    model: torch.nn.Module,
    forget: Data,
    retain: Data,
    *,
    unseen: Data | None = None,
    optimizer: torch.optim.Optimizer | None = None,
    growth: float = 0.1,
    passes: int = 3,
    batch_size: int = 64,
    max_steps: int = 1000,
    collate: Collate | None = None,
    seed: int = 0,
    progress: bool = False,
) -> History:
    """Changes the model in place. If it raises, the model is as it was.

    Args:
        forget, retain: Each a Dataset of (input, label) or of dicts with "labels", or two tensors.
        unseen: Rows like those of `forget`, which the model never saw. It stops when the mean loss
            of `forget` reaches theirs. Without them, as for a whole class, it stops when the label
            of every row is less likely than by chance, and `forget_loss` is the least row's.
        optimizer: By default AdamW at 1e-3.
        growth, passes: As for `Unlearner`.
        collate: Makes a batch from a list of rows, as for a DataLoader.

    Raises:
        ValueError: If a set is empty, or two have a row in common.
        RuntimeError: If `max_steps` are not enough.
    """
    gone, kept = Rows("forget", model, forget, collate), Rows("retain", model, retain, collate)
    if unseen is None:
        stop = math.log(gone.measured()[2])
        require_apart(gone, kept)

        def losses(rows: list[int]) -> Tensor:
            """Only rows that are still known are pushed, or a few would take all the loss."""
            found = gone.losses(rows)
            return found[found < 1.5 * stop] if (found < 1.5 * stop).any() else found

    else:
        new = Rows("unseen", model, unseen, collate)
        require_apart(gone, kept, new)
        stop, losses = float(new.measured()[0].mean()), gone.losses

    def measure() -> float:
        found = gone.measured()[0]
        return float(found.min() if unseen is None else found.mean())

    optimizer = optimizer or adam(model, 1e-3)
    sets = _Set(len(gone), losses), _Set(len(kept), kept.losses)
    return _unlearn(
        model,
        optimizer,
        *sets,
        measure,
        stop,
        growth,
        passes,
        batch_size,
        max_steps,
        seed,
        progress,
    )


def adam(model: torch.nn.Module, rate: float) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), rate, weight_decay=0, fused=True)


def _unlearn(
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer,
    forget: _Set,
    retain: _Set,
    measure: Callable[[], float],
    stop: float,
    growth: float,
    passes: int,
    batch_size: int,
    max_steps: int,
    seed: int,
    progress: bool,
) -> History:
    unlearner = Unlearner(model, optimizer, growth=growth, passes=passes)
    size, seed = check_integer("batch_size", batch_size, 1), check_integer("seed", seed, 0)
    batches = [
        shuffled_batches(each.size, size, seed + k) for k, each in enumerate((forget, retain))
    ]
    numbers = range(1, check_integer("max_steps", max_steps, 1) + 1)
    steps: list[Step] = []

    def wait(loss: float) -> int:
        """Steps until the next measurement: seldom, but at most half of the way to the stop."""
        longest = -(-forget.size // (8 * size))
        left = math.log(max(stop, 1e-30) / max(loss, 1e-30)) / math.log1p(growth)
        return max(1, int(min(longest, left / 2))) if math.isfinite(loss) else 1

    with undone_on_error(optimizer), without_dropout(model), seeded(seed):
        due = wait(loss := measure())
        for number in track(numbers, "Unlearning", total=max_steps, unit="step", progress=progress):
            if loss >= stop:
                break
            losses = (
                partial(_mean, each, next(rows))
                for each, rows in zip((forget, retain), batches, strict=True)
            )
            steps.append(unlearner.step(*losses))
            if number in (due, max_steps):
                due += wait(loss := measure())
        if not loss >= stop:
            raise RuntimeError(
                f"after {max_steps} steps the forget loss is {loss:.3g}, and not yet {stop:.3g}; "
                "raise growth or max_steps. The model is as it was"
            )
    return History(steps, loss, stop)


def _mean(data: _Set, rows: list[int]) -> Tensor:
    return data.losses(rows).mean()


@contextmanager
def undone_on_error(optimizer: torch.optim.Optimizer) -> Iterator[None]:
    trained = [p for group in optimizer.param_groups for p in group["params"] if p.requires_grad]
    copies = [parameter.detach().to("cpu", copy=True) for parameter in trained]
    states = {parameter: copy.deepcopy(state) for parameter, state in optimizer.state.items()}
    try:
        yield
    except BaseException:
        for parameter, before in zip(trained, copies, strict=True):
            parameter.detach().copy_(before)
        optimizer.state.clear()
        optimizer.state.update(states)
        raise
