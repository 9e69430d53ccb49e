"""AvgWD and EigenWD against the baselines, on a model's own answers and on given ones."""

import json
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import Any

from stanchion.audit.hallucination import Detector, evaluate
from stanchion.common.files.fields import Row
from stanchion.common.files.stored import replace_atomically, to_json
from stanchion.common.files.tables import read_table
from stanchion.experiments._outcome import Outcome, Setup
from stanchion.experiments.hallucination._claims import judge_claims
from stanchion.experiments.hallucination._figure import draw_figure
from stanchion.experiments.hallucination._questions import QUESTIONS

# Further seeds show how much the sampling matters. They skip the NLI model and SQuAD's passages,
# which take most of the time.
FURTHER_SEEDS = (1, 2)
QUESTIONS_PER_SET = 300
MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
NLI_MODEL = "cross-encoder/nli-deberta-v3-xsmall"
QUICK_SEEDS = (0, 1)
QUICK_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUICK_READER = "distilbert/distilgpt2"

Runs = list[list[Row]]  # the scored rows, once per seed


def run(setup: Setup) -> Outcome:
    white_box, black_box = _score_quickly(setup) if setup.quick else _score(setup)
    sets = {name: _measure("white box", runs) for name, runs in white_box.items()}
    sets |= {name: _measure("black box", runs) for name, runs in black_box.items()}
    model = QUICK_MODEL if setup.quick else MODEL
    return Outcome(judge_claims(sets, model), {"model": model, "sets": sets}, draw_figure(sets))


def _score(setup: Setup) -> tuple[dict[str, Runs], dict[str, Runs]]:
    given = {
        name: setup.find(stem)
        for name, stem in [("SAC3 NQ", "sac3_nq"), ("SAC3 Hotpot", "sac3_hotpot")]
    }
    questions = {}
    for name in ("SciQ", "SQuAD"):
        records = islice(read_table(setup.find(name.lower()), ["question"]), QUESTIONS_PER_SET)
        questions[name] = _write(setup, name.lower(), [record.fields for record in records])

    # These samples were drawn for the bare question, so that is what the reader sees.
    reader = Detector(MODEL, nli_model=NLI_MODEL, instruction="")
    black_box = {name: [_scored(setup, reader, path, "read")] for name, path in given.items()}
    black_box["SAC3"] = [[row for (rows,) in black_box.values() for row in rows]]
    del reader
    detector = Detector(MODEL, nli_model=NLI_MODEL)
    white_box = {
        name: [_scored(setup, detector, path, "seed0")] for name, path in questions.items()
    }
    for seed in FURTHER_SEEDS:
        detector = Detector(MODEL, seed=seed)
        white_box["SciQ"].append(_scored(setup, detector, questions["SciQ"], f"seed{seed}"))
    return white_box, black_box


def _score_quickly(setup: Setup) -> tuple[dict[str, Runs], dict[str, Runs]]:
    source = _write(setup, "quiz", [{"question": q, "answers": a} for q, *a in QUESTIONS])
    reader = Detector(QUICK_READER)
    own, read = [], []
    for seed in QUICK_SEEDS:
        own.append(
            _scored(setup, Detector(QUICK_MODEL, max_tokens=12, seed=seed), source, f"seed{seed}")
        )
        kept = ("question", "answers", "response", "samples")
        read.append(list(reader.score_rows({name: row[name] for name in kept} for row in own[-1])))
    return {"Quiz": own}, {"Quiz, read by distilgpt2": [list(rows) for rows in read]}


def _write(setup: Setup, stem: str, rows: list[dict[str, Any]]) -> Path:
    path = setup.runs / f"{stem}.jsonl"
    with replace_atomically(path) as file:
        file.writelines(to_json(row) + b"\n" for row in rows)
    return path


def _scored(setup: Setup, detector: Detector, source: Path, tag: str) -> list[Row]:
    output = setup.runs / f"{source.name.partition('.')[0]}-{tag}.jsonl"
    detector.score_file(source, output, progress=True)
    return [json.loads(line) for line in output.read_bytes().splitlines()]


def _measure(mode: str, runs: Runs) -> dict[str, Any]:
    """The first seed in full, and every seed's AUROC. Each question has its own random numbers, so
    the intervals over questions already include the noise of sampling."""
    evaluations = [evaluate(rows) for rows in runs]
    pair = asdict(evaluate(runs[0], signals=["avg_wd", "eigen_wd"]))
    return {
        "mode": mode,
        **asdict(evaluations[0]),
        "two_scores_combined": pair["signals"].get("combined"),
        "auroc_by_seed": [
            {name: quality.auroc.value for name, quality in evaluation.signals.items()}
            for evaluation in evaluations
        ],
    }
