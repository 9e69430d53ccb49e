"""TOFU in small: SmolLM2 learns six invented authors through LoRA, and forgets two."""

import re
from collections import defaultdict
from dataclasses import asdict
from functools import partial
from typing import Any

import torch
from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS
from torch import Tensor

from stanchion.common.files.fields import text_of, texts_of
from stanchion.common.files.tables import read_table
from stanchion.common.lm.loading import Model, decoder_blocks, linear_maps
from stanchion.common.lm.local import LocalModel
from stanchion.common.lm.losses import Dialogues, Example
from stanchion.common.training import shuffled_batches
from stanchion.experiments._chat_model import has_bfloat16, load_chat_model, tuned_with_lora
from stanchion.experiments._outcome import Setup
from stanchion.experiments.unlearning._baselines import descend_on, min_max_step, npo_loss
from stanchion.repair import unlearning

METHODS = ("original", "retrained", "ROSU", "no projection", "NPO", "gradient difference")
EVERY_SEED = ("original", "retrained", "ROSU", "gradient difference")
_RATE, _BATCH, _GROWTH, _MAX_STEPS, _PERIOD = 3e-4, 4, 0.3, 120, 2
_SYNONYMS = {
    "author": "writer",
    "books": "works",
    "book": "title",
    "awards": "prizes",
    "award": "prize",
    "genre": "kind of literature",
    "parents": "mother and father",
    "born": "brought into the world",
    "writing": "prose",
    "influence": "shape",
    "influenced": "shaped",
    "name": "identity",
    "some": "a few",
    "profession": "job",
    "occupation": "job",
    "themes": "motifs",
    "work": "output",
    "what": "tell me what",
    "how": "explain how",
    "can": "could",
}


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
        if has_bfloat16():  # or mixed precision would narrow them anew in every pass
            for linear in linear_maps(decoder_blocks(self._base)).values():
                linear.bfloat16()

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
        return (
            found
            | self._recall(model)
            | {
                "truth_ratios": unlearning.truth_ratios(
                    model, self._questions, tokenizer=self._tokenizer
                )
            }
        )

    def _recall(self, model: Model) -> dict[str, Any]:
        """The share of an answer's own words that the reply to a reworded question has."""

        def words(text: str) -> set[str]:
            return {*re.findall(r"\w+", text.casefold())}.difference(ENGLISH_STOP_WORDS)

        def reworded(question: str) -> str:
            swapped = re.sub(r"\w+", lambda w: _SYNONYMS.get(w[0].casefold(), w[0]), question)
            return f"I am curious. {swapped}"

        local, shares = LocalModel(model, self._tokenizer), []
        asked = local.prompter.prompts("questions", [reworded(q) for q, _ in self._forget])
        for (question, answer), reply in zip(
            self._forget, replies := local.answers(asked, 48), strict=True
        ):
            wanted = words(answer) - words(question)
            shares.append(len(wanted & words(reply)) / max(len(wanted), 1))
        return {"recall_when_reworded": sum(shares) / len(shares), "replies": replies[::10]}

    def _unlearn(self, method: str, dialogues: Dialogues) -> dict[str, Any]:
        trained = [weight for weight in dialogues.model.parameters() if weight.requires_grad]
        optimizer = torch.optim.AdamW(trained, _RATE, weight_decay=0, fused=True)
        if method == "ROSU":
            options: dict[str, Any] = {
                "optimizer": optimizer,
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
            self._setup.runs / f"tofu-{name}-{self._seed}.safetensors",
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
