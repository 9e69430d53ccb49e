"""The detector, end to end, against plain `generate` or forward calls and POT."""

import json
import random
import tempfile
from argparse import Namespace
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from transformers import AutoModelForCausalLM, AutoTokenizer

from bench import measure, plain_detector
from stanchion.audit.hallucination import Detector
from stanchion.audit.hallucination._defaults import MAX_TOKENS, MODEL, SAMPLES
from stanchion.audit.hallucination._prompts import conversation
from stanchion.common.tables import read_table

PACKAGES = ("torch", "transformers", "POT")
EXAMPLES = Path(__file__).parents[1] / "examples"
ROUNDS, ROWS_PER_ROUND = 3, 6
MEMORY_MODEL, MEMORY_ROWS = "distilbert/distilgpt2", (200, 2000)

Rows = list[dict[str, Any]]


def run(options: Namespace) -> Iterator[dict[str, Any]]:
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    for path in options.rows or [EXAMPLES / "questions.jsonl", EXAMPLES / "sampled_answers.jsonl"]:
        yield _run_file(model, tokenizer, path)
    for count in MEMORY_ROWS:
        peak = measure.peak_megabytes(prepare_file, count)
        yield {"rows": f"{count} made-up, read by distilgpt2", "peak_MB": peak}


def _run_file(model: Any, tokenizer: Any, path: Path) -> dict[str, Any]:
    rows = [record.fields for record in read_table(path, ["question"])]
    is_black_box = "samples" in rows[0]
    # The peer reads each copy of the prompt, so given samples get the shortest one.
    instruction = "" if is_black_box else None
    detector = Detector(model, tokenizer=tokenizer, instruction=instruction)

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

    def pick(seed: int) -> Rows:
        return random.Random(seed).sample(rows, min(len(rows), ROWS_PER_ROUND))

    contenders: dict[str, Callable[[Rows], Rows]] = {
        "ours": lambda batch: list(detector.score_rows(batch)),
        "plain": lambda batch: [plain(row) for row in batch],
    }
    seconds, results = measure.race(contenders, pick, ROUNDS)
    pairs = [
        pair
        for batches in zip(results["ours"], results["plain"], strict=True)
        for pair in zip(*batches, strict=True)
    ]
    # Rounding can tip a random choice, after which the two hold different samples.
    equal = [
        (ours, theirs)
        for ours, theirs in pairs
        if is_black_box or ours["samples"] == theirs["samples"]
    ]
    return {
        "rows": path.name,
        "mode": "black box" if is_black_box else "white box",
        "seconds_per_row": float(seconds["ours"].sum() / len(pairs)),
        "plain_seconds": float(seconds["plain"].sum() / len(pairs)),
        "speed-up": float(np.median(seconds["plain"] / seconds["ours"])),
        "equal_samples": f"{len(equal)} of {len(pairs)}",
        "error": max(
            abs(ours[name] - theirs[name]) / (theirs[name] or 1)
            for ours, theirs in equal
            for name in ("avg_wd", "eigen_wd")
        ),
        "peak_MB": "",
        "quartiles_of_seconds": measure.quartiles(seconds),
    }


def prepare_file(count: int) -> Callable[[], None]:
    detector = Detector(MEMORY_MODEL)

    def score() -> None:
        with tempfile.TemporaryDirectory() as folder:
            source = Path(folder, "rows.jsonl")
            with source.open("w") as file:
                for k in range(count):
                    samples = [f"About {k * j} of them." for j in range(4)]
                    print(
                        json.dumps({"question": f"How many in {k}?", "samples": samples}), file=file
                    )
            detector.score_file(source, Path(folder, "scored.jsonl"))

    return score
