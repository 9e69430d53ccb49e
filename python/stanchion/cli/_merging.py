"""`stanchion merge`. The method is imported inside the command, because it loads torch."""

import re
from pathlib import Path, PurePath
from typing import Annotated, Any

from typer import Argument, Option

from stanchion._options import check_integer, check_number
from stanchion.cli._terminal import JsonFlag, console, new_table, print_json, printable


def merge(
    state: Annotated[
        Path, Option(metavar="DIR", help="The merge's state, which is begun or continued.")
    ],
    checkpoints: Annotated[
        list[str] | None,
        Argument(
            metavar="[CHECKPOINT]...",
            help="Fine-tuned models or LoRA adapters, each as PATH or NAME=PATH.",
        ),
    ] = None,
    base: Annotated[
        str | None, Option(help="The model that all were tuned from. Needed once.")
    ] = None,
    output: Annotated[
        Path | None, Option(metavar="DIR", help="A new folder for the merged model.")
    ] = None,
    rank: Annotated[
        int | None, Option(help="The most components per matrix. [default: all]")
    ] = None,
    average: Annotated[
        str | None,
        Option(help="A pattern for matrices to average. [default: embeddings and heads]"),
    ] = None,
    keep: Annotated[str | None, Option(help="components, or weights as in the paper.")] = None,
    scale: Annotated[float, Option(help="Of the merged update.")] = 1.0,
    refine_steps: Annotated[
        int, Option(help="Of the data-free refinement; the paper takes 400.")
    ] = 0,
    check_base: Annotated[bool, Option(help="Refuse what seems to have another base.")] = True,
    as_json: JsonFlag = False,
) -> None:
    """Add fine-tuned models to a merge, and write the merged model."""
    from stanchion.common.files.folder import require_empty
    from stanchion.repair.merging import Checkpoint, ContinualMerger, read_state

    earlier_base, earlier_tasks = read_state(state)
    if not (base := base or earlier_base):
        raise ValueError(f"--base must be given, since {state} names none")
    if not earlier_tasks and not checkpoints:
        raise ValueError(f"{state} holds no task; name a CHECKPOINT to add")
    if output is not None:
        require_empty(output)
        if state.resolve() in (output.resolve(), *output.resolve().parents):
            raise ValueError("--output must lie outside --state")
    # All is checked first, so that a mistyped name costs no wait.
    check_number("--scale", scale, "(-inf, inf)"), check_integer("--refine-steps", refine_steps, 0)
    tasks = [(name, Checkpoint(source)) for name, source in map(_named, checkpoints or [])]
    names = [*earlier_tasks, *(name for name, _ in tasks)]
    if twice := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"two tasks would be named {twice[0]!r}; name a new one as NAME=PATH")
    options: dict[str, Any] = {"rank": rank, "average": average, "keep": keep}
    merger = ContinualMerger(Checkpoint(base), folder=state, progress=True, **options)
    for k, (name, checkpoint) in enumerate(tasks):
        try:
            merger.add(name, checkpoint, check_base=check_base)
        except ValueError as error:
            added = ", ".join(name for name, _ in tasks[:k])
            raise ValueError(f"{error}" + f". Added before it: {added}" * bool(k)) from None
    if output is not None:
        merger.save_model(output, scale=scale, refine_steps=refine_steps)
    if as_json:
        print_json({"base": base, "tasks": merger.tasks, "output": output})
        return
    table, out = new_table("", f"Tasks on {printable(base)}"), console()
    for number, name in enumerate(merger.tasks, 1):
        table.add_row(str(number), printable(name))
    out.print(table)
    if output is not None:
        out.print(f"\nThe merged model is in {printable(output)}.", soft_wrap=True)


def _named(argument: str) -> tuple[str, str]:
    name, separator, source = argument.partition("=")
    if separator and not Path(argument).exists():
        return name, source
    path = Path(argument).resolve() if Path(argument).exists() else PurePath(argument)
    is_usual_file = path.name in ("model.safetensors", "adapter_model.safetensors")
    path = path.parent if is_usual_file else path
    if re.fullmatch(r"checkpoint-\d+", path.name):  # as every run of a Trainer has
        return f"{path.parent.name}/{path.name}", argument
    return path.name.removesuffix(".safetensors"), argument
