"""The detector, end to end, against plain `generate` or forward calls and POT."""

import json
import random
import tempfile
from argparse import Namespace
from collections.abc import Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from transformers import AutoModelForCausalLM, AutoTokenizer

from bench import measure, plain_detector
from bench.contest import FASTEST, Contest, Outputs, Result, hold
from stanchion.audit.hallucination import Detector
from stanchion.audit.hallucination._prompts import conversation
from stanchion.audit.hallucination._settings import MAX_TOKENS, MODEL, SAMPLES
from stanchion.common.files.tables import read_table

PACKAGES = ("torch", "transformers", "POT")
EXAMPLES = Path(__file__).parents[1] / "examples"
ROUNDS, ROWS_PER_ROUND = 3, 4
MEMORY_MODEL, MEMORY_ROWS = "distilbert/distilgpt2", (100, 1000)

Rows = list[dict[str, Any]]


def run(options: Namespace) -> Iterator[Result]:
    for path in options.rows or [EXAMPLES / "questions.jsonl", EXAMPLES / "sampled_answers.jsonl"]:
        yield hold(partial(contest, path), also_on_one_thread=False)
    for count in MEMORY_ROWS:
        yield hold(partial(_whole_file, count), also_on_one_thread=False)


def contest(path: Path) -> Contest:
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
    tokenizer: Any = AutoTokenizer.from_pretrained(MODEL)
    rows = [record.fields for record in read_table(path, ["question"])]
    is_black_box = "samples" in rows[0]
    # The peer reads each copy of the prompt, so given samples get the shortest one.
    instruction = "" if is_black_box else None
    detector = Detector(model, fast=True, tokenizer=tokenizer, instruction=instruction)

    def plain(row: dict[str, Any]) -> dict[str, Any]:
        messages = conversation(row["question"].strip(), row.get("context"), instruction)
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        if is_black_box:
            answers = tokenizer(row["samples"], add_special_tokens=False)["input_ids"]
            return plain_detector.scores(plain_detector.read(model, prompt, answers))
        ends = [tokenizer.eos_token_id]
        return plain_detector.generate(
            model, tokenizer, prompt, samples=SAMPLES, max_tokens=MAX_TOKENS, ends=ends
        )

    def ours(batch: Rows) -> Rows:
        return list(detector.score_rows(batch))

    def errors(outputs: Outputs) -> dict[str, float]:
        pairs = list(zip(*(chain(*rounds) for rounds in outputs.values()), strict=True))
        # Rounding can tip a random choice, after which the two hold different samples.
        equal = [(a, b) for a, b in pairs if is_black_box or a["samples"] == b["samples"]]
        gaps = [abs(a[k] - b[k]) / (b[k] or 1) for a, b in equal for k in ("avg_wd", "eigen_wd")]
        return {"ours": max(gaps), "rows with other samples": len(pairs) - len(equal)}

    size = min(len(rows), ROWS_PER_ROUND)
    return Contest(
        job="Detect, " + ("black box" if is_black_box else "white box"),
        size=path.name.split(".")[0],
        make_input=lambda seed: random.Random(seed).sample(rows, size),
        ours=ours,
        peers={"transformers and POT": lambda batch: [plain(row) for row in batch]},
        rounds=ROUNDS,
        unit="a row",
        per=size,
        operations=partial(measure.product_operations, ours),
        errors=errors,
        targets={FASTEST: 3},
    )


def _whole_file(count: int) -> Contest:
    detector = Detector(MEMORY_MODEL, fast=True)

    def score(_: None) -> None:
        with tempfile.TemporaryDirectory() as folder:
            source = Path(folder, "rows.jsonl")
            with source.open("w") as file:
                for k in range(count):
                    samples = [f"About {k * j} of them." for j in range(4)]
                    row = {"question": f"How many in {k}?", "samples": samples}
                    print(json.dumps(row), file=file)
            detector.score_file(source, Path(folder, "scored.jsonl"))

    return Contest(
        job="Detect with distilgpt2",
        size=f"a file of {count:,} rows",
        make_input=lambda _: None,
        ours=score,
        rounds=1,
        unit="a row",
        per=count,
    )
