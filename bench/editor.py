"""The editor's search for targets, against the plain loop with the same settings."""

import random
from argparse import Namespace
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from bench import measure, plain_targets
from stanchion.common.models import load_model
from stanchion.common.tables import read_table
from stanchion.repair.editing import Descent, Fact, Locator, read_facts

PACKAGES = ("torch", "transformers")
MODEL = "openai-community/gpt2"
EXAMPLES = Path(__file__).parents[1] / "examples"
ROUNDS, FACTS_PER_ROUND = 3, 24


def run(options: Namespace) -> Iterator[dict[str, Any]]:
    model, tokenizer = load_model(MODEL, device="cpu")
    model.requires_grad_(False)
    path = options.facts or EXAMPLES / "facts.csv"
    rows = [record.fields for record in read_table(path, ["prompt"])]
    for layers in (None, 4):
        yield _race(Locator(model, tokenizer=tokenizer, layers=layers), rows)


def _race(locator: Locator, rows: list[dict[str, Any]]) -> dict[str, Any]:
    size = min(len(rows), FACTS_PER_ROUND)

    def plain(facts: list[Fact]) -> np.ndarray:
        model, tokenizer, layers = locator.model, locator.tokenizer, locator.layers
        found = [plain_targets.shifts(model, tokenizer, fact, layers, Descent()) for fact in facts]
        return torch.stack(found).numpy()

    contenders: dict[str, Callable[[list[Fact]], np.ndarray]] = {
        "ours": lambda facts: locator.targets(facts).shifts,
        "plain": plain,
    }
    seconds, results = measure.race(
        contenders, lambda seed: read_facts(random.Random(seed).sample(rows, size)), ROUNDS
    )
    ours, theirs = (np.concatenate(results[name]) for name in contenders)
    gaps, lengths = (np.linalg.norm(x, axis=(1, 2)) for x in (ours - theirs, theirs))
    errors = gaps / np.maximum(lengths, 1e-30)
    return {
        "layers": ",".join(map(str, locator.layers)),
        "seconds_per_fact": float(np.median(seconds["ours"]) / size),
        "plain_seconds": float(np.median(seconds["plain"]) / size),
        "speed-up": float(np.median(seconds["plain"] / seconds["ours"])),
        "median_error": float(np.median(errors)),
        "largest_error": float(errors.max()),
        "quartiles_of_seconds": measure.quartiles(seconds),
    }
