"""`stanchion edit`. The method is imported inside each command, because it loads torch."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from stanchion.cli import _editing_report as report
from stanchion.cli._terminal import Device, DeviceMap, Dtype, JsonFlag, default_of, print_json

if TYPE_CHECKING:
    from stanchion.repair.editing import EditedFolder

group = typer.Typer(no_args_is_help=True, help="Write facts into a language model.")

_FACTS_HELP = "A table with `prompt`, `subject` and `target_new`, or a CounterFact or zsRE file."
FactsFile = Annotated[Path, Argument(metavar="FACTS", help=_FACTS_HELP)]
Folder = Annotated[Path, Argument(metavar="DIR", help="The output of `edit apply`.")]
ModelName = Annotated[str, Option(help="The name or folder of the model to edit.")]
Corpus = Annotated[
    Path,
    Option(
        metavar="CORPUS",
        help="Text on which the model should stay as it is: plain, or a table with `text`.",
    ),
]
Module = Annotated[
    str | None, Option(help="The linear map to edit within a layer. [default: the MLP's last]")
]
Chat = Annotated[
    bool | None,
    Option("--chat/--no-chat", help="Ask through the chat template. [default: if there is one]"),
]
MaxSteps = Annotated[int | None, Option(help="Of the search for a target.")]
MaxTokens = Annotated[int | None, Option(help="How much of CORPUS to read. [default: 200000]")]


@group.command()
def apply(
    facts: FactsFile,
    model: ModelName,
    text: Corpus,
    output: Annotated[Path, Option(metavar="DIR", help="The folder to write, or to resume.")],
    grow: Annotated[
        bool | None,
        Option(
            "--grow/--rewrite",
            help="Add neurons for each subject, or change the weights that the model has. "
            "[default: grow, unless --layers, --module or --regularization is given]",
        ),
    ] = None,
    layers: Annotated[str | None, Option(help="Such as 3, 0-6 or 2,4,6.")] = None,
    regularization: Annotated[
        float | None, Option(help="λ of a rewrite; higher is gentler. [default: from the keys]")
    ] = None,
    module: Module = None,
    chat: Chat = None,
    max_steps: MaxSteps = None,
    max_tokens: MaxTokens = None,
    device: Device = None,
    device_map: DeviceMap = None,
    dtype: Dtype = None,
    as_json: JsonFlag = False,
) -> None:
    """Write exactly these facts into a copy of a model."""
    from stanchion.repair import editing

    folder = _folder(output, device, device_map)
    answers = folder.apply(
        model,
        facts,
        text=text,
        grow=grow,
        layers=None if layers is None else _layers(layers),
        regularization=regularization,
        module=module,
        chat=chat,
        descent=None if max_steps is None else editing.Descent(max_steps=max_steps),
        max_tokens=max_tokens,
        dtype=dtype,
    )
    report.print_answers(answers, output, len(folder.facts()), as_json=as_json)


@group.command()
def add(
    directory: Folder,
    facts: FactsFile,
    replace: Annotated[
        bool, Option("--replace", help="Let a fact take the place of the one with its prompt.")
    ] = False,
    device: Device = None,
    device_map: DeviceMap = None,
    as_json: JsonFlag = False,
) -> None:
    """Add facts to an edited model."""
    answers = (folder := _folder(directory, device, device_map)).add(facts, replace=replace)
    report.print_answers(answers, directory, len(folder.facts()), as_json=as_json)


@group.command()
def remove(
    directory: Folder,
    facts: Annotated[
        Path | None, Argument(metavar="[FACTS]", help="A table with `prompt`.")
    ] = None,
    prompt: Annotated[list[str] | None, Option(help="The prompt of a fact; repeatable.")] = None,
    device: Device = None,
    device_map: DeviceMap = None,
    as_json: JsonFlag = False,
) -> None:
    """Take facts out of an edited model."""
    given: list[str | Path] = [*(prompt or []), *([facts] if facts else [])]
    if not given:
        raise ValueError("FACTS or --prompt must name the facts to remove")
    answers = (folder := _folder(directory, device, device_map)).remove(given)
    report.print_answers(answers, directory, len(folder.facts()), as_json=as_json, removed=True)


@group.command("list")
def list_facts(directory: Folder, as_json: JsonFlag = False) -> None:
    """Print the facts in an edited model's ledger."""
    report.print_facts(_folder(directory).facts(), as_json=as_json)


@group.command()
def evaluate(
    directory: Folder,
    facts: Annotated[
        Path | None, Argument(metavar="[FACTS]", help=f"{_FACTS_HELP} [default: the ledger's]")
    ] = None,
    text: Annotated[
        Path | None, Option(help="For the perplexity; other text than the edits were given.")
    ] = None,
    device: Device = None,
    device_map: DeviceMap = None,
    as_json: JsonFlag = False,
) -> None:
    """Score an edited model beside its base model."""
    from stanchion.repair import editing

    folder = _folder(directory, device, device_map)
    stored = folder.facts()
    chosen = editing.read_facts(facts) if facts else stored
    editor = folder.editor()

    def score() -> editing.Evaluation:
        model, tokenizer = editor.model, editor.tokenizer
        return editing.evaluate(
            model, chosen, tokenizer=tokenizer, chat=editor.chat, text=text, progress=True
        )

    with editor.disabled():
        base = score()
    if as_json:
        print_json({"base": asdict(base), "edited": asdict(score())})
    else:
        report.print_evaluations(base, score())


@group.command()
def search(
    facts: FactsFile,
    model: ModelName,
    text: Corpus,
    layers: Annotated[
        list[str] | None, Option(help="A choice, such as 3 or 0-6; repeatable. [default: three]")
    ] = None,
    sample: Annotated[int, Option(help="How many of the facts to try.")] = 32,
    module: Module = None,
    chat: Chat = None,
    max_tokens: MaxTokens = None,
    max_steps: MaxSteps = None,
    seed: Annotated[int, Option(help="Decides the sample.")] = 0,
    device: Device = None,
    device_map: DeviceMap = None,
    dtype: Dtype = None,
    as_json: JsonFlag = False,
) -> None:
    """Compare layers and λ for a rewrite, on a sample of the facts."""
    from stanchion.repair import editing

    trials = editing.search(
        model,
        facts,
        text=text,
        layer_choices=[_layers(choice) for choice in layers or []],
        module=module,
        chat=chat,
        descent=None if max_steps is None else editing.Descent(max_steps=max_steps),
        sample=sample,
        seed=seed,
        progress=True,
        max_tokens=default_of(editing.search, "max_tokens") if max_tokens is None else max_tokens,
        device=device,
        device_map=device_map,
        dtype=dtype,
    )
    report.print_trials(trials, as_json=as_json)


def _folder(path: Path, device: str | None = None, device_map: str | None = None) -> "EditedFolder":
    from stanchion.repair.editing import EditedFolder

    return EditedFolder(path, device=device, device_map=device_map, progress=True)


def _layers(text: str) -> list[int]:
    try:
        spans = [[int(end) for end in part.split("-", 1)] for part in text.split(",")]
    except ValueError:
        spans = []
    if not spans or not all(span[0] <= span[-1] < 10_000 for span in spans):
        raise ValueError(f"--layers must be such as 3, 0-6 or 2,4,6, got {text!r}")
    return [layer for span in spans for layer in range(span[0], span[-1] + 1)]
