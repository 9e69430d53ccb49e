"""The editor's search for targets, against the plain loop with the same settings, and an add."""

import random
import warnings
from argparse import Namespace
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import torch

from bench import measure, plain_targets
from bench.contest import FASTEST, Contest, Outputs, Result, hold
from stanchion.common.files.tables import read_table
from stanchion.common.lm.loading import load_model
from stanchion.repair.editing import Descent, Editor, Fact, Locator, read_facts

PACKAGES = ("torch", "transformers")
MODEL = "openai-community/gpt2"
EXAMPLES = Path(__file__).parents[1] / "examples"
ROUNDS, FACTS_PER_ROUND = 3, 24


def run(options: Namespace) -> Iterator[Result]:
    for layers in (None, 4):
        make = partial(contest, options.facts or EXAMPLES / "facts.csv", layers)
        yield hold(make, also_on_one_thread=False)
    for grow in (True, False):
        make = partial(_adding, options.facts or EXAMPLES / "facts.csv", grow)
        yield hold(make, also_on_one_thread=False)


def _adding(path: Path, grow: bool) -> Contest:
    """The corpus has no bearing on the time, so a small one serves."""
    rows = islice((record.fields for record in read_table(path, ["prompt"])), 6)
    first, *facts = read_facts([*rows])
    with warnings.catch_warnings(action="ignore"):
        editor = Editor(MODEL, text=EXAMPLES.parent / "README.md", grow=grow, cache=False)
    editor.prepare([first, *facts])
    editor.add(first)
    return Contest(
        job="Add a fact, after its targets",
        size="gpt2, " + ("growing" if grow else "rewriting 7 layers"),
        make_input=facts.__getitem__,
        ours=editor.add,
        rounds=len(facts),
    )


def contest(path: Path, layers: int | None) -> Contest:
    model, tokenizer = load_model(MODEL, device="cpu")
    model.requires_grad_(False)
    locator = Locator(model, tokenizer=tokenizer, layers=layers)
    rows = [record.fields for record in read_table(path, ["prompt"])]
    size = min(len(rows), FACTS_PER_ROUND)

    def ours(facts: list[Fact]) -> np.ndarray:
        return locator.targets(facts).shifts

    def plain(facts: list[Fact]) -> np.ndarray:
        found = [
            plain_targets.shifts(model, tokenizer, f, locator.layers, Descent()) for f in facts
        ]
        return torch.stack(found).numpy()

    def errors(outputs: Outputs) -> dict[str, float]:
        found, theirs = map(np.concatenate, outputs.values())
        gaps, lengths = (np.linalg.norm(x, axis=(1, 2)) for x in (found - theirs, theirs))
        return {"ours": (gaps / np.maximum(lengths, 1e-30)).max()}

    return Contest(
        job="Find an edit's targets",
        size=f"gpt2, {len(locator.layers)} of its layers",
        make_input=lambda seed: read_facts(random.Random(seed).sample(rows, size)),
        ours=ours,
        peers={"a plain loop": plain},
        rounds=ROUNDS,
        unit="a fact",
        per=size,
        operations=partial(measure.product_operations, ours),
        errors=errors,
        targets={FASTEST: 10},
    )
