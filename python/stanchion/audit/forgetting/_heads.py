"""A head's hits on cached states, and Just LM-Head Tuning (JLT)."""

import copy
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from stanchion._options import check_integer, check_number
from stanchion.audit.forgetting._learners import Learner, Readout
from stanchion.common.training import descend, inference

_ROWS_AT_ONCE = 64


@dataclass(frozen=True, kw_only=True)
class Tuning:
    """How a head is tuned. The paper's 3 epochs at 5e-4 are too few for one example per class."""

    epochs: int = 30
    rate: float = 5e-3
    batch_size: int = 32

    def __post_init__(self) -> None:
        check_integer("epochs", self.epochs, 1)
        check_number("rate", self.rate, "(0, inf)")
        check_integer("batch_size", self.batch_size, 1)


def tune_head(
    learner: Learner,
    inputs: Any,
    labels: Sequence[Any],
    *,
    tuning: Tuning | None = None,
    seed: int = 0,
) -> None:
    """Gives the model a head that is tuned on these examples, such as one for each class.

    A head that was tied to the embeddings is untied, so the backbone keeps every bit. The head's
    parameters are new ones, which an existing optimiser does not know.
    """
    if not len(labels) or len(inputs) != len(labels):
        raise ValueError(f"inputs must have a label each, got {len(inputs)} and {len(labels)}")
    readout = learner._read("inputs", inputs, labels)
    learner._install(tuned_copy(learner._current_head(), readout, tuning or Tuning(), seed))


def tuned_copy(head: nn.Module, readout: Readout, tuning: Tuning, seed: int) -> nn.Module:
    tuned = copy.deepcopy(head).float().eval().requires_grad_()

    def loss(rows: list[int]) -> Tensor:
        return cross_entropy(*_outputs(tuned, readout.at(rows)))

    descend(tuned.parameters(), loss, len(readout.targets), seed=seed, **vars(tuning))
    return tuned


def hits(head: nn.Module, readout: Readout, among: Sequence[tuple[int, ...]] = ()) -> np.ndarray:
    """Whether each row gets its label; with `among`, if only those labels can be given.

    Greedy decoding writes an answer if and only if each of its tokens is the likeliest after the
    tokens before it, so nothing needs to be generated.
    """
    following, found = defaultdict(set), []
    for label in set(among):
        for k, token in enumerate(label):
            following[label[:k]].add(token)
    with inference(head):
        for first in range(0, len(readout.targets), _ROWS_AT_ONCE):
            part = readout.at(range(len(readout.targets))[first : first + _ROWS_AT_ONCE])
            logits, targets = _outputs(head, part)
            if not logits.isfinite().all():
                raise FloatingPointError("the head's logits must be finite")
            chosen = logits.argmax(1)
            if among:
                prefixes = [label[:k] for label in part.targets for k in range(len(label))]
                # A head that grows may have no output yet for any of them.
                allowed = [
                    sorted(t for t in following[prefix] if t < logits.shape[1]) or [0]
                    for prefix in prefixes
                ]
                chosen = targets.new_tensor(
                    [a[int(row[a].argmax())] for row, a in zip(logits, allowed, strict=True)]
                )
            found += [
                bool(row.all()) for row in (chosen == targets).split(list(map(len, part.targets)))
            ]
    return np.array(found)


def _outputs(head: nn.Module, readout: Readout) -> tuple[Tensor, Tensor]:
    logits = head(torch.cat(readout.states).to(next(head.parameters()))).float()
    return logits, torch.tensor(
        [t for label in readout.targets for t in label], device=logits.device
    )
