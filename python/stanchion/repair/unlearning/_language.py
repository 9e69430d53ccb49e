"""Unlearning for a language model, which goes on until it no longer says any of the rows."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import compress
from pathlib import Path
from statistics import median

import numpy as np
import torch
from torch import Tensor

from stanchion._options import check_integer
from stanchion.common.disjoint import require_disjoint
from stanchion.common.lm.loading import Model, Tokenizer, load_model, without_dropout
from stanchion.common.lm.losses import Example
from stanchion.common.progress import track
from stanchion.common.training import seeded, shuffled_batches
from stanchion.repair.unlearning._loops import History, adam, undone_on_error
from stanchion.repair.unlearning._step import Step, Unlearner
from stanchion.repair.unlearning._texts import Item, Row, Texts

# In nats for a telling word. The second is one chance in twenty.
_USUAL_SURPRISE, _LEAST_SURPRISE = 6.0, 3.0
_PUSH_PER_GROWTH, _NATS_PER_GROWTH, _WEIGHT_OF_ODDS = 10.0, 10.0, 0.05
_GENTLE_PASSES = 4  # over the rows, in which the optimiser alone does the forgetting


def unlearn_language_model(
    model: Model,
    forget: Iterable[Item],
    retain: Iterable[Item],
    *,
    unseen: Iterable[Item] | None = None,
    optimizer: torch.optim.Optimizer | None = None,
    growth: float = 0.1,
    passes: int = 3,
    batch_size: int = 4,
    max_steps: int = 1000,
    tokenizer: str | Path | Tokenizer | None = None,
    seed: int = 0,
    progress: bool = False,
) -> History:
    """Changes a loaded causal model in place. If it raises, the model is as it was.

    It stops once the telling words of every row surprise the model, and its greedy reply to no
    row has them. `History.forget_loss` is the least surprising row's, in nats per word.

    Args:
        forget, retain: Pairs of a prompt and its answer, or documents.
        unseen: Rows like those of `forget`, which the model never saw. They show how surprising
            is enough; without them it is 6 nats, and never under 3.
        optimizer: By default AdamW at 1e-5, on the parameters that require gradients. So a peft
            model changes only its adapter.
        growth: How hard a step pushes. Raise it if `max_steps` are not enough.

    Raises:
        RuntimeError: If `max_steps` are not enough.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be loaded, since it is changed in place; got {model!r}")
    run = Run(Texts(*load_model(model, tokenizer)), forget, retain, unseen)
    optimizer = optimizer or adam(model, 1e-5)
    with undone_on_error(optimizer):
        unlearner = Unlearner(model, optimizer, growth=growth, passes=passes)
        return run.go(unlearner, batch_size, max_steps, seed, progress)


class Run:
    def __init__(
        self,
        texts: Texts,
        forget: Iterable[Item],
        retain: Iterable[Item],
        unseen: Iterable[Item] | None,
    ) -> None:
        self.texts, self.kept = texts, texts.rows("retain", retain)
        self.gone = texts.with_words(texts.rows("forget", forget), self.kept)
        new = [] if unseen is None else texts.with_words(texts.rows("unseen", unseen), self.kept)
        sets = {"forget": self.gone, "retain": self.kept, "unseen": new}
        require_disjoint({name: [row.example for row in rows] for name, rows in sets.items()})
        levels = [float(each.mean()) for each in texts.measured(new)] or [_USUAL_SURPRISE]
        if not all(map(math.isfinite, levels)):
            raise FloatingPointError("the model's losses on unseen must be finite")
        self.stop = max(median(levels), _LEAST_SURPRISE)
        self.on_step: Callable[[], None] = lambda: None

    def said(self) -> list[Row]:
        """The rows that the model still gives away, in its own words."""
        pairs = zip(self.gone, self.texts.replies(self.gone), strict=True)
        return [self.texts.as_said(row, text) for row, text in pairs if row.is_said_by(text)]

    def go(
        self, unlearner: Unlearner, batch_size: int, max_steps: int, seed: int, progress: bool
    ) -> History:
        size, seed = check_integer("batch_size", batch_size, 1), check_integer("seed", seed, 0)
        most, steps = check_integer("max_steps", max_steps, 1), list[Step]()
        kept = shuffled_batches(len(self.kept), size, seed)
        batches = self._batches(size, np.random.default_rng(seed))
        with without_dropout(self.texts.dialogues.model), seeded(seed):
            for rows in track(batches, "Unlearning", unit="step", progress=progress):
                if len(steps) == most:
                    raise RuntimeError(
                        f"after {most} steps the model still knows {rows[0].answer[:60]!r}; "
                        "raise growth or max_steps. The model is as it was"
                    )
                is_gentle = len(steps) < _GENTLE_PASSES * -(-len(self.gone) // size)
                retained = [self.kept[k].example for k in next(kept)]
                steps.append(self._step(unlearner, rows, retained, is_gentle))
                self.on_step()
        return History(steps, min(self._levels(self.gone)), self.stop)

    def _levels(self, rows: Sequence[Row]) -> list[float]:
        """One very rare word must not hide that the others are known."""
        return [float(each.clamp(max=2 * self.stop).mean()) for each in self.texts.measured(rows)]

    def _known(self, rows: Sequence[Row]) -> list[Row]:
        return [*compress(rows, (not level >= self.stop for level in self._levels(rows)))]

    def _batches(self, size: int, rng: np.random.Generator) -> Iterator[list[Row]]:
        """Rows leave as they are forgotten, and all are looked at again at the end."""
        rows = [*self.gone]
        while True:
            if not (waiting := self._known(rows)):
                if not (said := self.said()):
                    return
                # A greedy word may be an unlikely one, so these get a step whatever their level.
                rows += (waiting := [row for row in said if row.words])
                yield (waiting or self.gone)[:size]
            waiting = [waiting[k] for k in rng.permutation(len(waiting))]
            while waiting:
                batch: list[Row] = []
                while waiting and len(batch) < size:
                    count = size - len(batch)
                    batch, waiting = batch + self._known(waiting[:count]), waiting[count:]
                if batch:
                    yield batch
                waiting += batch

    def _step(
        self, unlearner: Unlearner, rows: list[Row], kept: list[Example], is_gentle: bool
    ) -> Step:
        """An optimiser's rate may be far too low, and so later steps set their own length."""
        seen = []

        def against() -> Tensor:
            """Whole answers, and the words' log odds, which have a slope even at certainty."""
            terms = []
            for words, tokens in self.texts.surprises(rows):
                seen.append(words.detach())
                known = words[words <= max(self.stop, float(words.detach().min()))]
                odds = known + (-(-known).expm1()).clamp(min=1e-6).log()
                whole = tokens.clamp(max=self.stop).mean() + _WEIGHT_OF_ODDS * odds.mean()
                terms.append(whole if is_gentle else odds.mean())
            loss = torch.stack(terms).mean()
            return loss - loss.detach() + _NATS_PER_GROWTH

        push = _PUSH_PER_GROWTH * (unlearner._growth or 0) if is_gentle else None
        step = unlearner._step(against, lambda: self.texts.dialogues.losses(kept).mean(), push)
        return replace(step, forget_loss=float(torch.cat(seen).mean()))
