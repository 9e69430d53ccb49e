"""What `stanchion edit` prints."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from stanchion.cli._terminal import console, new_table, print_json, printable
from stanchion.common.statistics import Estimate

if TYPE_CHECKING:
    from stanchion.repair.editing import Answer, Evaluation, Fact, Trial


def print_answers(
    answers: "list[Answer]", folder: Path, total: int, *, as_json: bool, removed: bool = False
) -> None:
    if as_json:
        print_json({"output": folder, "facts": total, "answers": [*map(asdict, answers)]})
        return
    table = new_table("Prompt", "Removed" if removed else "Target", "Before", "After", "Holds")
    for answer in answers:
        texts = (answer.prompt, answer.target_new, answer.before, answer.after)
        table.add_row(*(printable(text, 200) for text in texts), "yes" if answer.holds else "no")
    held = sum(answer.holds for answer in answers)
    out = console()
    out.print(table)
    out.print(
        f"\nBefore is the base model. The edited one writes {held} of these {len(answers)} "
        f"targets.\nFacts in {printable(folder)}: {total}.",
        soft_wrap=True,
    )


def print_facts(facts: "list[Fact]", *, as_json: bool) -> None:
    if as_json:
        print_json([{k: v for k, v in asdict(fact).items() if k != "source"} for fact in facts])
        return
    table = new_table("Prompt", "Subject", "Target")
    for fact in facts:
        table.add_row(*map(printable, (fact.prompt, fact.subject, fact.target_new)))
    console().print(table)


def print_evaluations(base: "Evaluation", edited: "Evaluation") -> None:
    def cell(value: Estimate | float) -> str:
        if isinstance(value, Estimate):
            return f"{value.value:.1%} ({value.low:.0%} to {value.high:.0%})"
        return f"{value:,}" if isinstance(value, int) else f"{value:.2f}"

    table = new_table("", "Base", "Edited", numeric=("Base", "Edited"))
    for name, value in vars(edited).items():
        if value is not None:
            table.add_row(name.replace("_", " "), cell(getattr(base, name)), cell(value))
    console().print(table)


def print_trials(trials: "list[Trial]", *, as_json: bool) -> None:
    if as_json:
        print_json([*map(asdict, trials)])
        return
    table = new_table("Layers", "λ", "Accuracy", "Drift", numeric=("λ", "Accuracy", "Drift"))
    options = [(",".join(map(str, t.layers)), f"{t.regularization:g}") for t in trials]
    for trial, cells in zip(trials, options, strict=True):
        table.add_row(*cells, f"{trial.accuracy:.0%}", f"{trial.drift:.2g}")
    out = console()
    out.print(table)
    out.print("\nThe best: --layers {} --regularization {}".format(*options[0]), soft_wrap=True)
