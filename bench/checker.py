"""The risk of a long answer, against the models that peers run for it."""

import random
from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

from bench.contest import Call, Contest, Result, hold
from stanchion.audit.hallucination import Detector
from stanchion.audit.hallucination.checking.checker import Checker
from stanchion.audit.hallucination.checking.measuring import Case
from stanchion.audit.hallucination.checking.terms import sentences_of
from stanchion.common.files.tables import read_table

PACKAGES = ("torch", "transformers", "icu4py")
EXAMPLES = Path(__file__).parents[1] / "examples"
ENCODER, NLI_MODEL = "answerdotai/ModernBERT-base", "cross-encoder/nli-deberta-v3-base"

Rows = list[dict[str, Any]]


def run(options: Namespace) -> Iterator[Result]:
    for path in options.answers or [
        EXAMPLES / "grounded.jsonl",
        EXAMPLES / "sampled_answers.jsonl",
    ]:
        for contest in (_fast, _default):
            yield hold(partial(contest, path), also_on_one_thread=False)


def drawn(path: Path, count: int) -> tuple[Callable[[int], Rows], int]:
    """No two share a context, which would be read only once."""
    rows = [record.fields for record in read_table(path, ["response"])]
    random.Random(0).shuffle(rows)
    rows = [*{row.get("context") or row["question"]: row for row in rows}.values()]
    count = min(count, len(rows))
    return lambda turn: [rows[(turn * count + k) % len(rows)] for k in range(count)], count


def _fast(path: Path) -> Contest:
    detector, (draw, count) = Detector(fast=True), drawn(path, 40)
    return Contest(
        job="Check an answer, fast",
        size=path.name.split(".")[0],
        make_input=draw,
        ours=lambda rows: list(detector.score_rows(rows)),
        unit="an answer",
        per=count,
    )


def _default(path: Path) -> Contest:
    """The verdict alone. With samples, `Detector` also has its model read them for AvgWD."""
    is_grounded = bool(drawn(path, 1)[0](0)[0].get("context"))
    checker, (draw, count) = Checker(fast=False), drawn(path, 6 if is_grounded else 1)

    def ours(rows: Rows) -> None:
        for row in rows:
            evidence = ((row["context"],), ()) if is_grounded else ((), tuple(row["samples"]))
            checker.check(Case(row["question"], row["response"], *evidence))

    ours(draw(99)[:1])  # which loads the models
    name = "ModernBERT-base" if is_grounded else "NLI of every pair"
    return Contest(
        job="Check an answer",
        size=path.name.split(".")[0],
        make_input=draw,
        ours=ours,
        peers={name: _one_pass() if is_grounded else _every_pair()},
        rounds=3 if is_grounded else 1,  # that peer takes minutes
        unit="an answer",
        per=count,
        targets={name: 0.5 if is_grounded else 20},
    )


def _one_pass() -> Call:
    model, tokenizer = AutoModel.from_pretrained(ENCODER, dtype="float32"), _tokenizer(ENCODER)

    @torch.inference_mode()
    def call(rows: Rows) -> None:
        for row in rows:
            prompt = f"{row['question']}\n{row['context']}"
            model(**tokenizer(prompt, row["response"], return_tensors="pt"))

    return call


def _every_pair() -> Call:
    model = AutoModelForSequenceClassification.from_pretrained(NLI_MODEL, dtype="float32")
    tokenizer = _tokenizer(NLI_MODEL)

    @torch.inference_mode()
    def call(rows: Rows) -> None:
        for row in rows:
            claims = [sentence.text for sentence in sentences_of(row["response"])]
            for sample in row["samples"]:  # so that a batch needs little padding
                pairs = [(sample, claim) for claim in claims]
                model(**tokenizer(pairs, padding=True, truncation=True, return_tensors="pt"))

    return call


def _tokenizer(name: str) -> Any:
    return AutoTokenizer.from_pretrained(name)
