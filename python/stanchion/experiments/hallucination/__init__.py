"""The risk, AvgWD and EigenWD against their baselines, on a model's own and on given answers."""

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
from stanchion.experiments.hallucination import _prompts, _risk
from stanchion.experiments.hallucination._claims import judge_claims
from stanchion.experiments.hallucination._examples import long_answers
from stanchion.experiments.hallucination._figure import draw_figure
from stanchion.experiments.hallucination._questions import QUESTIONS

QUESTIONS_PER_SET = 300
MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
NLI_MODEL = "cross-encoder/nli-deberta-v3-xsmall"
QUICK_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUICK_READER = "distilbert/distilgpt2"

# Not `risk`, whose shipped heads have seen some of these rows.
SIGNALS = [
    *("avg_wd", "eigen_wd", "response_wd", "eigen_score", "token_entropy", "lexical_distance"),
    *("semantic_entropy", "distinct_answers", "answer_length"),
]

Sets = dict[str, list[Row]]


def run(setup: Setup) -> Outcome:
    white_box, black_box = _score_quickly(setup) if setup.quick else _score(setup)
    sets = {name: _measure("white box", rows) for name, rows in white_box.items()}
    sets |= {name: _measure("black box", rows) for name, rows in black_box.items()}
    if setup.matches("ragtruth"):
        table = _risk.full_table(setup, {"SAC3": black_box["SAC3"], **white_box})
        on_prompts = [*_prompts.claims([*long_answers(setup.find("ragtruth"))])]
    else:
        table, on_prompts = _risk.quick_table(), []
    model = QUICK_MODEL if setup.quick else MODEL
    return Outcome(
        [*judge_claims(sets, model), *_risk.claims(table), *on_prompts],
        {"model": model, "sets": sets, "risk": table},
        draw_figure(sets, table),
    )


def _score(setup: Setup) -> tuple[Sets, Sets]:
    given = {
        name: setup.find(stem)
        for name, stem in [("SAC3 NQ", "sac3_nq"), ("SAC3 Hotpot", "sac3_hotpot")]
    }
    questions = {}
    for name in ("SciQ", "SQuAD"):
        records = islice(read_table(setup.find(name.lower()), ["question"]), QUESTIONS_PER_SET)
        questions[name] = _write(setup, name.lower(), [record.fields for record in records])

    # These samples were drawn for the bare question, so that is what the reader sees.
    black_box = {
        name: _scored(setup, path, MODEL, nli_model=NLI_MODEL, instruction="")
        for name, path in given.items()
    }
    black_box["SAC3"] = [row for rows in black_box.values() for row in rows]
    white_box = {
        name: _scored(setup, path, MODEL, nli_model=NLI_MODEL) for name, path in questions.items()
    }
    return white_box, black_box


def _score_quickly(setup: Setup) -> tuple[Sets, Sets]:
    source = _write(setup, "quiz", [{"question": q, "answers": a} for q, *a in QUESTIONS])
    own = _scored(setup, source, QUICK_MODEL, max_tokens=12)
    given = [
        {name: row[name] for name in ("question", "answers", "response", "samples")} for row in own
    ]
    read = _scored(setup, _write(setup, "answers", given), QUICK_READER)
    return {"Quiz": own}, {"Quiz, read by distilgpt2": read}


def _write(setup: Setup, stem: str, rows: list[dict[str, Any]]) -> Path:
    path = setup.runs / f"{stem}.jsonl"
    with replace_atomically(path) as file:
        file.writelines(to_json(row) + b"\n" for row in rows)
    return path


def _scored(setup: Setup, source: Path, model: str, **options: Any) -> list[Row]:
    """Once a set is whole, it is kept whichever heads are shipped later."""
    output = setup.runs / f"{source.name.partition('.')[0]}-scored.jsonl"

    def score() -> list[Row]:
        Detector(model, fast=True, **options).score_file(source, output, progress=True)
        rows = map(json.loads, output.read_bytes().splitlines())
        return [row for row in rows if row["detect_error"] is None]

    rows: list[Row] = setup.kept(output.stem, score)
    return rows


def _measure(mode: str, rows: list[Row]) -> dict[str, Any]:
    """Each question has its own random numbers, so the intervals include the noise of sampling."""
    signals = [name for name in SIGNALS if any(row[name] is not None for row in rows)]
    pair = asdict(evaluate(rows, signals=["avg_wd", "eigen_wd"]))
    return {
        "mode": mode,
        **asdict(evaluate(rows, signals=signals)),
        "two_scores_combined": pair["signals"].get("combined"),
    }
