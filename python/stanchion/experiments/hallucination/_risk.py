"""How well `risk` finds wrong answers, and the heads that are fitted on all of the rows."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from stanchion.audit.hallucination.checking.heads import Heads, shipped
from stanchion.audit.hallucination.checking.matching import matches_any
from stanchion.audit.hallucination.checking.measuring import Case, Models, measure
from stanchion.common.files.fields import Row
from stanchion.common.files.tables import read_table
from stanchion.common.progress import track
from stanchion.experiments._outcome import Claim, Setup
from stanchion.experiments.hallucination import _fitting, _generated, _measures, _scorers
from stanchion.experiments.hallucination._examples import Example, KeptModels, long_answers
from stanchion.experiments.hallucination._results import tool_results
from stanchion.experiments.hallucination._rewordings import rewordings

Table = dict[str, dict[str, float]]  # by scorer, and then by measure

TIERS = ("fast", "default")
LEFT_OUT = "calibration error, mean over the tasks left out"
OVERLAP = "the samples' overlap"
CREDIT = (
    "Fitted on the labels of RAGTruth (Niu et al., 2024), of SelfCheckGPT's WikiBio set (Manakul "
    "et al., 2023) and of SAC3 (Zhang et al., 2023), on SQuAD (Rajpurkar et al., 2016), and on "
    "rows generated from those. It holds none of their text."
)
# For the fast tier and the default one.
_TARGETS = {
    "WikiBio, NonFact AUC-PR": (0.915, 0.93),
    "WikiBio, Factual AUC-PR": (0.62, 0.68),
    "qa AUROC": (0.84, 0.87),
    "summary AUROC": (0.70, 0.76),
    "data2txt AUROC": (0.65, 0.78),
    "span F1": (0.28, 0.40),
    **{f"{f}, {c} AUROC": (None, 0.95) for f in ("excerpt", "made up") for c in _generated.CHANGES},
    LEFT_OUT: (0.12, 0.10),
}
_TERSE_ROWS = slice(300, 520)  # of SQuAD, after those that a model answers


def quick_table() -> Table:
    """The shipped heads, on the made-up cases."""
    examples, table = list(rewordings()), {}
    for tier, models in zip(TIERS, (None, Models()), strict=True):
        items = [(each, measure(each.case, models)) for each in examples]
        table[tier] = _measured(items, _scorers.by_heads(shipped(tier)))
    return table | {"word counting": _measured(items, _scorers.by_word_counts)}


def full_table(setup: Setup, short: Mapping[str, Sequence[Row]]) -> Table:
    """Also writes each tier's heads into the output folder."""
    examples, table = _examples(setup, short), {}
    for tier, models in zip(TIERS, (None, KeptModels(setup.runs / "measured")), strict=True):
        items = [
            (each, measure(each.case, models))
            for each in track(examples, f"Measuring, {tier}", progress=True)
        ]
        table[tier] = setup.kept(f"risk {tier}", partial(_tier, setup, tier, items))
    control = _scorers.cross_validated(items, _scorers.without_evidence)
    overlaps = [
        (_short_example(name, row), _scorers.Scored(row["lexical_distance"], []))
        for name, rows in short.items()
        for row in rows
    ]
    return table | {
        "word counting": _measured(items, _scorers.by_word_counts),
        "length": _measured(items, _scorers.by_length),
        "no evidence": _measures.measures([*zip(examples, control, strict=True)]),
        OVERLAP: _measures.measures(overlaps),
    }


def _examples(setup: Setup, short: Mapping[str, Sequence[Row]]) -> list[Example]:
    grounded = list(long_answers(setup.find("ragtruth")))
    questions = [record.fields for record in read_table(setup.find("squad"), ["context"])]
    excerpts = list(_generated.excerpts(grounded, 0))
    examples = [
        *grounded,
        *_generated.changed_answers(grounded, 0),
        *excerpts,
        *_generated.other_contexts(excerpts, 0),
        *_generated.records(grounded, 0),
        *tool_results(grounded, 0),
        *_generated.terse_answers(questions[_TERSE_ROWS], 0),
        *rewordings(),
        *long_answers(setup.find("wikibio")),
        *(_short_example(name, row) for name, rows in short.items() for row in rows),
        *(each for name, rows in short.items() for row in rows for each in _dissenters(name, row)),
    ]
    # The reader keeps its last context.
    return sorted(filter(_generated.changes_a_claim, examples), key=lambda each: each.case.passages)


def _short_example(task: str, row: Row) -> Example:
    question, passages = row["question"].strip(), (row["context"],) if "context" in row else ()
    is_right = (
        row["correct"]
        if "correct" in row
        else matches_any(row["response"], row["answers"], question)
    )
    case = Case(question, row["response"], passages, tuple(row["samples"]))
    return Example(task, str(row.get("title", question)), case, not is_right)


def _dissenters(task: str, row: Row) -> Iterator[Example]:
    """A sample in the response's place, since a greedy answer is seldom the odd one out."""
    samples = list(row["samples"])
    for k, sample in enumerate(samples):
        if sample and not matches_any(sample, [row["response"]], row["question"]):
            others = [*samples[:k], row["response"], *samples[k + 1 :]]
            fields = {name: row[name] for name in ("question", "answers", "title") if name in row}
            yield _short_example(
                f"{task}, sampled", fields | {"response": sample, "samples": others}
            )
            return


def _measured(items: Sequence[_fitting.Item], scorer: _scorers.Scorer) -> dict[str, float]:
    return _measures.measures([(example, scorer(example, each)) for example, each in items])


def _tier(setup: Setup, tier: str, items: list[_fitting.Item]) -> dict[str, float]:
    scored = _scorers.cross_validated(items, _scorers.by_fitted_heads)
    found = _measures.measures([(e, s) for (e, _), s in zip(items, scored, strict=True)])
    (heads := _fitting.fit(items)).save(setup.output / f"{tier}.safetensors", CREDIT)
    errors = {}
    for task in (*_measures.GROUNDED, "biography", *_measures.SHORT):
        own = [item for item in items if item[0].task == task]
        sources = {example.source for example, _ in own}  # which takes their generated rows along
        others = [item for item in items if item[0].source not in sources]
        arrays, case = dict(heads.arrays), own[0][0].case
        arrays |= _fitting.fit_context(others) if case.passages else {}
        arrays |= _fitting.fit_samples(others) if case.samples else {}
        scorer = _scorers.by_heads(Heads(arrays))
        errors[f"calibration error, {task} left out"] = _measures.calibration(
            [(example, scorer(example, measured)) for example, measured in own]
        )
    return found | errors | {LEFT_OUT: sum(errors.values()) / len(errors)}


def claims(table: Table) -> Iterator[Claim]:
    targets: dict[str, Any] = dict(_TARGETS)
    if OVERLAP in table:
        level = table[OVERLAP][name := "short answers, mean AUROC"]
        targets[name] = (level, level + 0.02)
    for name, wanted in targets.items():
        if name in table["fast"]:
            aims = {tier: aim for tier, aim in zip(TIERS, wanted, strict=True) if aim is not None}
            sign = -1 if name == LEFT_OUT else 1
            yield Claim.tested(
                f"Risk, {name}: " + ", ".join(f"{tier} {aim:.3g}" for tier, aim in aims.items()),
                paper="The project's own target.",
                measured="; ".join(
                    f"{who} {own[name]:.3f}" for who, own in table.items() if name in own
                ),
                holds=all(sign * table[tier][name] >= sign * aim for tier, aim in aims.items()),
            )
