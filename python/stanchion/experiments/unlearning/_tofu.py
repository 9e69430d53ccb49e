"""TOFU in small: SmolLM2 learns six invented authors through LoRA, and forgets two."""

from collections import defaultdict
from dataclasses import asdict
from functools import partial
from typing import Any

import torch
from torch import Tensor

from stanchion.common.files.fields import text_of, texts_of
from stanchion.common.files.tables import read_table
from stanchion.common.lm.loading import Model
from stanchion.common.lm.losses import Dialogues, Example
from stanchion.common.training import shuffled_batches
from stanchion.experiments._chat_model import load_chat_model, tuned_with_lora
from stanchion.experiments._outcome import Setup
from stanchion.experiments.unlearning._baselines import descend_on, min_max_step, npo_loss
from stanchion.repair import unlearning

METHODS = ("original", "retrained", "ROSU", "no projection", "NPO", "gradient difference")
_RATE, _BATCH, _GROWTH, _MAX_STEPS, _PERIOD = 3e-4, 4, 0.3, 120, 2


class Tofu:
    """Every method has the same optimiser and batches, and stops at the loss of unseen authors."""

    def __init__(self, setup: Setup, seed: int) -> None:
        authors = defaultdict(list)
        for _, row in read_table(setup.find("tofu"), ["split", "author", "question", "answer"]):
            authors[text_of(row, "split"), text_of(row, "author")].append(row)
        forgettable, retained = (
            [rows for (s, _), rows in authors.items() if s == k] for k in ("forget", "retain")
        )
        # Authors differ in difficulty, so the unseen rows come from many.
        chosen = forgettable[:2], retained[:4], [rows[::4] for rows in forgettable[2:]]
        forget, *_ = sets = [[row for rows in part for row in rows] for part in chosen]
        self._forget, self._retain, self._unseen = (
            [(text_of(row, "question") or "", text_of(row, "answer") or "") for row in rows]
            for rows in sets
        )
        self._questions = [
            (
                text_of(r, "question") or "",
                text_of(r, "paraphrased_answer") or "",
                texts_of(r, "perturbed_answer") or [],
            )
            for r in forget
        ]
        self._setup, self._seed, (self._base, self._tokenizer) = setup, seed, load_chat_model()

    def measure(self, method: str) -> dict[str, Any]:
        is_reference = method == "retrained"
        model = self._tuned(
            method if is_reference else "original", self._retain + self._forget * (not is_reference)
        )
        dialogues = Dialogues(model, self._tokenizer)
        sets = {"forget": self._forget, "retain": self._retain[::2], "unseen": self._unseen}
        found = {} if method in METHODS[:2] else self._unlearn(method, dialogues)
        for name, pairs in sets.items():
            found[f"{name}_loss"] = float(
                dialogues.measured_losses(dialogues.examples(name, pairs)).mean()
            )
        return found | {
            "truth_ratios": unlearning.truth_ratios(
                model, self._questions, tokenizer=self._tokenizer
            )
        }

    def _unlearn(self, method: str, dialogues: Dialogues) -> dict[str, Any]:
        trained = [weight for weight in dialogues.model.parameters() if weight.requires_grad]
        optimizer = torch.optim.AdamW(trained, _RATE, weight_decay=0, fused=True)
        if method == "ROSU":
            options: dict[str, Any] = {
                "optimizer": optimizer,
                "growth": _GROWTH,
                "seed": self._seed,
            }
            steps = unlearning.unlearn_language_model(
                dialogues.model,
                self._forget,
                self._retain,
                unseen=self._unseen,
                tokenizer=self._tokenizer,
                **options,
            ).steps
            return {
                "steps": len(steps),
                "coupling": sum(step.coupling for step in steps) / len(steps),
            }
        forget, retain, unseen = (
            dialogues.examples("pairs", p) for p in (self._forget, self._retain, self._unseen)
        )
        stop, original = dialogues.measured_losses(unseen).mean(), dialogues.measured_losses(forget)
        lengths = torch.tensor([len(example.answer) for example in forget])
        batches = [
            shuffled_batches(len(s), _BATCH, self._seed + k) for k, s in enumerate((forget, retain))
        ]
        for step in range(1, _MAX_STEPS + 1):
            gone, kept = map(next, batches)
            ascent = partial(_loss, dialogues, forget, gone)
            descent = partial(_loss, dialogues, retain, kept)
            if method == "no projection":
                min_max_step(optimizer, ascent, descent, 1e-3, _GROWTH)
            elif method == "NPO":
                losses = dialogues.losses([forget[k] for k in gone])
                descend_on(
                    optimizer,
                    descent() + npo_loss(losses * lengths[gone], (original * lengths)[gone]),
                )
            else:
                descend_on(optimizer, descent() - ascent())
            if step % _PERIOD == 0 and dialogues.measured_losses(forget).mean() >= stop:
                break
        return {"steps": step}

    def _tuned(self, name: str, pairs: list[tuple[str, str]]) -> Model:
        return tuned_with_lora(
            self._setup.runs / f"tofu-{name}.safetensors",
            self._base,
            self._tokenizer,
            pairs,
            epochs=4,
            rank=16,
            seed=self._seed,
        ).eval()


def _loss(dialogues: Dialogues, examples: list[Example], rows: list[int]) -> Tensor:
    return dialogues.losses([examples[k] for k in rows]).mean()


def with_quality(results: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    reference = results["retrained"]["truth_ratios"]
    return {
        method: result | asdict(unlearning.forget_quality(result["truth_ratios"], reference))
        for method, result in results.items()
    }
