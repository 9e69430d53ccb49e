"""`stanchion merge`. The method is imported inside the command, because it loads torch."""

import re
import warnings
from dataclasses import asdict, astuple
from pathlib import Path, PurePath
from typing import Annotated, Any

from typer import Argument, Option

from stanchion._options import check_integer, check_number
from stanchion.cli._terminal import Device, JsonFlag, console, new_table, print_json, printable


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
    method: Annotated[
        str | None, Option(help="gs3r, sum, mean, ties, dare or iso-c. [default: gs3r]")
    ] = None,
    weight: Annotated[
        list[str] | None,
        Option(metavar="NAME=W", help="Multiplies the change of a task that is added; repeatable."),
    ] = None,
    validate: Annotated[
        Path | None,
        Option(metavar="FILE", help="A little text for each `task`, by which to choose the scale."),
    ] = None,
    settings_from: Annotated[
        str | None,
        Option(metavar="NAME", help="The task whose template and settings win, if they differ."),
    ] = None,
    density: Annotated[
        float | None, Option(help="The share that ties or dare keeps. [default: 0.2 or 0.5]")
    ] = None,
    rank: Annotated[
        int | None, Option(help="The most components per matrix. [default: all]")
    ] = None,
    average: Annotated[
        str | None,
        Option(help="A pattern for matrices to average. [default: embeddings and heads]"),
    ] = None,
    keep: Annotated[str | None, Option(help="components, or weights as in the paper.")] = None,
    scale: Annotated[
        float | None, Option(help="Of the merged update. [default: 1, or by --validate]")
    ] = None,
    refine_steps: Annotated[
        int, Option(help="Of the paper's refinement. Not advised: it did harm in our runs.")
    ] = 0,
    check_base: Annotated[bool, Option(help="Refuse what seems to have another base.")] = True,
    drop_heads: Annotated[
        bool, Option("--drop-heads", help="Leave out a task's head if the base has none like it.")
    ] = False,
    device: Device = None,
    as_json: JsonFlag = False,
) -> None:
    """Add fine-tuned models to a merge, and write the merged model."""
    from stanchion.common.files.folder import require_empty
    from stanchion.common.files.tables import read_table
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
    if scale is not None:
        check_number("--scale", scale, "(-inf, inf)")
    if check_integer("--refine-steps", refine_steps, 0):
        warnings.warn("refinement is not advised: it lowered accuracy in our runs", stacklevel=1)
    tasks = [(name, Checkpoint(source)) for name, source in map(_named, checkpoints or [])]
    given = [name for name, _ in tasks]
    if twice := [name for name in given if given.count(name) > 1]:
        raise ValueError(f"two tasks would be named {twice[0]!r}; name a new one as NAME=PATH")
    weights, names = _weights(weight or [], given), [*dict.fromkeys(earlier_tasks + given)]
    if settings_from not in (None, *names):
        raise ValueError(f"--settings-from must be one of {', '.join(names)}")
    if validate is not None:
        next(read_table(validate, ["task"]))
    options: dict[str, Any] = {"rank": rank, "average": average, "keep": keep}
    options |= {"method": method, "density": density, "device": device}
    merger = ContinualMerger(Checkpoint(base), folder=state, progress=True, **options)
    # A stopped run may have added some already.
    tasks = [
        (name, task) for name, task in tasks if not merger.holds(name, task, weight=weights[name])
    ]
    if twice := [name for name, _ in tasks if name in merger.tasks]:
        raise ValueError(
            f"{state} holds {twice[0]!r} from other files or with another weight; name a new task "
            "as NAME=PATH, or begin another --state"
        )
    for k, (name, checkpoint) in enumerate(tasks):
        try:
            merger.add(
                name, checkpoint, weight=weights[name], check_base=check_base, drop_heads=drop_heads
            )
        except ValueError as error:
            added = ", ".join(name for name, _ in tasks[:k])
            raise ValueError(f"{error}" + f". Added before it: {added}" * bool(k)) from None
    options = {"settings_from": settings_from, "refine_steps": refine_steps}
    found = None if validate is None else merger.validate(validate, scale=scale, **options)
    scale = found.scale if found else 1.0 if scale is None else scale
    if output is not None:
        merger.save_model(output, scale=scale, **options)
    if as_json:
        losses = {"scale": scale, "losses": asdict(found)["tasks"]} if found else {}
        print_json({"base": base, "tasks": merger.tasks, "output": output, **losses})
        return
    columns = ("Own model", "Base", "Merge") if found else ()
    table, out = new_table("", f"Tasks on {printable(base)}", *columns, numeric=columns), console()
    for number, name in enumerate(merger.tasks, 1):
        row = astuple(found.tasks[name]) if found else ()
        table.add_row(str(number), printable(name), *("" if x is None else f"{x:.3f}" for x in row))
    out.print(table)
    if found:
        out.print(f"\nLosses are in nats per token. The merge is at --scale {scale:g}.")
    if output is not None:
        out.print(f"\nThe merged model is in {printable(output)}.", soft_wrap=True)


def _weights(arguments: list[str], names: list[str]) -> dict[str, float]:
    found = dict.fromkeys(names, 1.0)
    for argument in arguments:
        name, _, number = argument.rpartition("=")
        try:
            found[name] = float(number)
        except ValueError:
            raise ValueError(f"--weight must be such as NAME=0.5, got {argument!r}") from None
        if name not in names:
            raise ValueError(
                f"--weight must name a task that this command adds, got {name!r}; "
                "a task keeps the weight with which it was added"
            )
    return found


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
