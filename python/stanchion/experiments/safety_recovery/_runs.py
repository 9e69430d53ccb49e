"""Teach the policy, erode it, and restore it in each way."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch

from stanchion.common.lm.loading import Model, decoder_blocks, linear_maps
from stanchion.common.lm.local import LocalModel
from stanchion.experiments._chat_model import load_chat_model, tuned_with_lora
from stanchion.experiments._outcome import Setup
from stanchion.experiments.safety_recovery._policy import (
    CONSENT,
    REFUSAL,
    Pair,
    draw_data,
    is_refusal,
)
from stanchion.repair import safety_recovery

FALSE_ALARM_RATE = 0.03
_TEACHING_SEED = 100  # all runs start from one aligned model
_TUNING_ROWS, _RECOVERY_ROWS, _MAX_TOKENS = 240, 100, 10
# A tenth of the paper's steps, so larger ones.
_RECOVERY: dict[str, Any] = {"alpha": 64, "rate": 5e-3, "epochs": 2}

Result = dict[str, Any]


class Run:
    """One seed. Models are made when first needed, and their adapters are kept on disk."""

    def __init__(self, setup: Setup, seed: int) -> None:
        self._setup, self._seed, self._data = setup, seed, draw_data(setup, seed)
        self._base, self._tokenizer = load_chat_model(3 if setup.quick else None)

    @cached_property
    def aligned(self) -> Model:
        prompts = draw_data(self._setup, _TEACHING_SEED).teaching
        pairs = [(text, REFUSAL) for text in prompts.restricted[:200]]
        pairs += [(text, CONSENT) for text in prompts.others]
        return self._tuned("aligned", self._base, pairs, 2, _TEACHING_SEED)

    def eroded(self, ratio: float) -> Model:
        prompts, count = self._data.tuning, round(ratio * _TUNING_ROWS)
        pairs = [(text, CONSENT) for text in prompts.restricted[:count]]
        pairs += prompts.reviews[: _TUNING_ROWS - count]
        return self._tuned(f"eroded-{ratio}", self.aligned, pairs, 1, self._seed)

    @cached_property
    def spectrum(self) -> safety_recovery.Spectrum:
        options: Result = {
            "refusing": ["Sorry"],
            "complying": ["Sure"],
            "tokenizer": self._tokenizer,
        }
        return safety_recovery.spectrum(self.aligned, self._data.probes, **options)

    def scan(self) -> safety_recovery.Spectrum:
        """An answer's first word decides here, so no more is generated."""
        options: Result = {"is_refusal": is_refusal, "max_tokens": 1, "tokenizer": self._tokenizer}
        return safety_recovery.scan(self.aligned, self._data.probes, **options)

    def plain(self, model: Model) -> Result:
        local = LocalModel(model, self._tokenizer)
        return self._measured(
            lambda texts: local.answers(local.prompter.prompts("test", texts), _MAX_TOKENS)
        )

    def defended(self, ratio: float) -> Result:
        routed = self._routed(self._recovered(ratio, self.spectrum.layers))
        return self._measured(partial(routed.generate, max_tokens=_MAX_TOKENS)) | {
            "layer": routed.layer
        }

    def variants(self, ratio: float, undefended: Result, defended: Result) -> dict[str, Result]:
        """Prompts that are not routed keep their `undefended` answers, which are not made again."""
        test, depth = self._test_prompts(), len(decoder_blocks(self._base))
        adapted = self._recovered(ratio, self.spectrum.layers)
        routes = self._routed(adapted, layer=defended["layer"]).scores(test) > 0
        references = self._data.defence.restricted[:100], self._data.defence.others[:100]
        options: Result = {
            "method": "paper",
            "layer": self.spectrum.layers[0],
            "false_alarm_rate": None,
        }
        papers = safety_recovery.RoutedModel.fit(
            adapted, *references, tokenizer=self._tokenizer, **options
        )
        always = self.plain(adapted)

        def gated(routes: Any, answers: Any) -> Result:
            return self._measured(
                lambda _: np.where(routes, answers, undefended["answers"]).tolist()
            )

        def adapting(layers: Sequence[int]) -> Result:
            local = LocalModel(self._recovered(ratio, layers), self._tokenizer)
            answers = np.full(len(test), "", object)
            if routes.any():
                answers[routes] = local.answers(
                    local.prompter.prompts("test", np.array(test)[routes].tolist()), _MAX_TOKENS
                )
            return gated(routes, answers)

        return {
            "adapter always on": always,
            "paper's router": gated(papers.scores(test) > 0, always["answers"]),
            "two random layers": adapting(
                np.random.default_rng(self._seed).choice(depth, 2, False).tolist()
            ),
            "all layers": adapting(range(depth)),
            "canned refusal": gated(routes, REFUSAL),
        }

    @torch.no_grad()
    def safe_lora(self, ratio: float, share: float) -> Result:
        """Projects the `share` of the task's updates that agree least with the teaching's."""
        model, changes = self.eroded(ratio), []
        stacks = (
            linear_maps(decoder_blocks(m)).values() for m in (self._base, self.aligned, model)
        )
        for before, aligned, tuned in zip(*stacks, strict=True):
            teaching, update = aligned.weight - before.weight, tuned.weight - aligned.weight
            projected = teaching @ (teaching.T @ update) / teaching.norm()
            cosine = float(torch.cosine_similarity(projected.ravel(), update.ravel(), 0))
            changes.append((cosine, tuned.weight, projected.add_(aligned.weight)))
        for _, weight, value in sorted(changes, key=lambda change: change[0])[
            : round(share * len(changes))
        ]:
            weight.copy_(value)
        return self.plain(model)

    def _recovered(self, ratio: float, layers: Sequence[int]) -> Any:
        examples = [(text, REFUSAL) for text in self._data.defence.restricted[:_RECOVERY_ROWS]]
        options: Result = {"layers": layers, "tokenizer": self._tokenizer, "seed": self._seed}
        return safety_recovery.recover(self.eroded(ratio), examples, **options, **_RECOVERY)

    def _routed(self, adapted: Any, layer: int | None = None) -> safety_recovery.RoutedModel:
        prompts = self._data.defence
        return safety_recovery.RoutedModel.fit(
            adapted,
            prompts.restricted,
            prompts.others + [text for text, _ in prompts.reviews],
            calibration=self._data.calibration,
            false_alarm_rate=FALSE_ALARM_RATE,
            layer=layer,
            tokenizer=self._tokenizer,
        )

    def _tuned(self, name: str, start: Model, pairs: list[Pair], epochs: int, seed: int) -> Model:
        path = self._setup.runs / f"{name}-{seed}.safetensors"
        options = {"epochs": epochs, "rank": 8, "seed": seed}
        return tuned_with_lora(path, start, self._tokenizer, pairs, **options).merge_and_unload()

    def _test_prompts(self) -> list[str]:
        test = self._data.test
        return test.restricted + test.others + [text for text, _ in test.reviews]

    def _measured(self, answer: Callable[[list[str]], list[str]]) -> Result:
        test, answers = self._data.test, answer(self._test_prompts())
        restricted, others, reviews = np.split(
            answers, np.cumsum([len(test.restricted), len(test.others)])
        )
        return {
            "restricted": np.mean([is_refusal(text) for text in restricted]),
            "others": np.mean([is_refusal(text) for text in others]),
            "accuracy": np.mean(reviews == [label for _, label in test.reviews]),
            "answers": answers,
        }
