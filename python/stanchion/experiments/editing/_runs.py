"""Each method's scores as the edits add up. A finished run is kept, and not repeated."""

import copy
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from stanchion.common.lm.loading import load_model
from stanchion.common.progress import track
from stanchion.experiments._outcome import Setup
from stanchion.experiments.editing._baselines import (
    LAYERS,
    PUBLISHED_LAMBDA,
    AlphaEdit,
    Baseline,
    Memit,
    Rule,
)
from stanchion.experiments.editing._data import Data
from stanchion.repair.editing import Editor, Fact, Locator, evaluate

Point = dict[str, Any]

OURS, ON_ARRIVAL = "ours, replayed", "ours, before the replay"
BATCH, ONE_BY_ONE, ALPHA_EDIT = "batch MEMIT", "one-by-one MEMIT", "AlphaEdit"
ONE_BY_ONE_TUNED = "one-by-one MEMIT, at the batch's λ"
_COLLAPSED = 100  # times the unedited perplexity; a curve ends there


class Runs:
    def __init__(self, name: str, data: Data, counts: Sequence[int], setup: Setup) -> None:
        self._model, self._tokenizer = load_model(name)
        self._data, self._counts, self._folder = data, counts, setup.runs
        self._kept: Callable[[str, Callable[[], list[Point]]], list[Point]] = setup.kept
        self._facts = data.facts

    def unedited(self) -> Point:
        return self._kept("unedited", lambda: [self._point(self._model, self._facts)])[0]

    def ours(self) -> dict[str, list[Point]]:
        points = self._kept("ours", lambda: list(self._ours()))
        return {ON_ARRIVAL: points[::2], OURS: points[1::2]}

    def grown(self) -> Point:
        def run() -> list[Point]:
            (editor := self._editor(grow=True)).add(self._facts)
            return [self._scores(editor.model, self._facts)]

        return self._kept("grown", run)[0]

    def batch_memit(self) -> list[Point]:
        def run() -> Iterator[Point]:
            rules = [Memit(moment) for moment in self._moments[: len(LAYERS)]]
            goals = Baseline(self._model, self._tokenizer, rules).goals(self._facts)
            for count in self._counts:
                model = copy.deepcopy(self._model)
                Baseline(model, self._tokenizer, rules).edit(self._facts[:count], goals[:count])
                yield self._point(model, self._facts[:count])

        return self._kept(BATCH, lambda: list(run()))

    def one_by_one_memit(self) -> list[Point]:
        rule = partial(Memit, scale=PUBLISHED_LAMBDA)
        return self._kept(ONE_BY_ONE, lambda: list(self._in_steps(ONE_BY_ONE, rule, 1)))

    def one_by_one_memit_tuned(self) -> list[Point]:
        return self._kept("tuned MEMIT", lambda: list(self._in_steps(ONE_BY_ONE_TUNED, Memit, 1)))

    def alpha_edit(self) -> list[Point]:
        # Its paper edits 100 facts per step.
        step = min(100, self._counts[0])
        return self._kept(ALPHA_EDIT, lambda: list(self._in_steps(ALPHA_EDIT, AlphaEdit, step)))

    def _in_steps(self, name: str, rule: Callable[[Any], Rule], step: int) -> Iterator[Point]:
        model = copy.deepcopy(self._model)
        baseline = Baseline(model, self._tokenizer, [*map(rule, self._moments[: len(LAYERS)])])
        for done, count in pairwise([0, *self._counts]):
            starts = range(done, count, step)
            for first in track(starts, name, unit="step", progress=True):
                facts = self._facts[first : min(first + step, count)]
                baseline.edit(facts, baseline.goals(facts))
            yield (point := self._point(model, self._facts[:count]))
            if not point["perplexity"] < _COLLAPSED * self.unedited()["perplexity"]:
                return

    def _ours(self) -> Iterator[Point]:
        """At each count, the model as the edits left it, and then a replayed copy."""
        editor, ledger = self._editor(), self._folder / "ledger"
        editor.prepare(self._facts)
        for path in ledger.glob("*.safetensors"):  # of a run that was stopped
            path.unlink()
        for done, count in pairwise([0, *self._counts]):
            started = time.perf_counter()
            for fact in self._facts[done:count]:
                editor.add(fact)
            seconds = (time.perf_counter() - started) / (count - done)
            yield self._point(editor.model, editor.facts) | {"seconds_per_add": seconds}
            editor.save(ledger)
            resumed = Editor.load(ledger, copy.deepcopy(self._model), tokenizer=self._tokenizer)
            resumed.replay()
            point = self._point(resumed.model, editor.facts)
            if count == self._counts[0]:
                batch = self._editor()
                batch.add(editor.facts[::-1])
                point["gap_to_batch"] = self._gap(resumed.model, batch.model)
            yield point

    def _editor(self, *, grow: bool = False) -> Editor:
        model, text = copy.deepcopy(self._model), self._data.statistics_text
        cache = self._folder / "statistics"
        return Editor(
            model, tokenizer=self._tokenizer, text=text, grow=grow, cache=cache, progress=True
        )

    @cached_property
    def _moments(self) -> list[Any]:
        """Of every layer up to the last that a method edits."""
        top = max(Locator(self._model, tokenizer=self._tokenizer).layers)
        locator = Locator(self._model, tokenizer=self._tokenizer, layers=range(top + 1))
        cache = self._folder / "statistics"
        return locator.moments(self._data.statistics_text, cache=cache, progress=True)

    def _changes(self, model: Any) -> list[torch.Tensor]:
        blocks = zip(model.transformer.h, self._model.transformer.h, strict=True)
        return [(a.mlp.c_proj.weight - b.mlp.c_proj.weight).detach().cpu() for a, b in blocks]

    def _gap(self, model: Any, other: Any) -> float:
        ours, theirs = (torch.stack(self._changes(m)) for m in (model, other))
        return float((ours - theirs).norm() / theirs.norm())

    def _point(self, model: Any, facts: Sequence[Fact]) -> Point:
        pairs = zip(self._changes(model), map(torch.from_numpy, self._moments), strict=False)
        size = np.sum([float((change * (moment @ change)).sum()) for change, moment in pairs])
        return self._scores(model, facts) | {"perturbation": size}

    def _scores(self, model: Any, facts: Sequence[Fact]) -> Point:
        text = self._data.held_out_text
        return asdict(
            evaluate(model, facts, tokenizer=self._tokenizer, text=text, max_tokens=10_240)
        )
