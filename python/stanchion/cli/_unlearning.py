"""`stanchion unlearn`. The method is imported inside the command, because it loads torch."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Option

from stanchion.cli._terminal import (
    Device,
    DeviceMap,
    JsonFlag,
    console,
    new_table,
    print_json,
    printable,
)

_ROWS = "`question` and `answer` rows, `messages` rows, or documents"


def unlearn(
    model: Annotated[str, Option(help="The name or folder of the model.")],
    forget: Annotated[Path, Option(metavar="FILE", help=f"What it must stop saying: {_ROWS}.")],
    retain: Annotated[Path, Option(metavar="FILE", help="Rows like those, which it must keep.")],
    output: Annotated[Path, Option(metavar="DIR", help="A new folder for the model.")],
    unseen: Annotated[
        Path | None, Option(metavar="FILE", help="Rows that it never saw, to show how far to go.")
    ] = None,
    lora: Annotated[
        bool, Option("--lora", help="Train a small adapter and merge it. It takes less memory.")
    ] = False,
    growth: Annotated[float, Option(help="The size of a step.")] = 0.1,
    max_steps: Annotated[int, Option(help="After these it gives up.")] = 1000,
    seed: Annotated[int, Option(help="Decides the batches.")] = 0,
    device: Device = None,
    device_map: DeviceMap = None,
    show: Annotated[int, Option(min=0, help="How many rows of each file to print.")] = 10,
    as_json: JsonFlag = False,
) -> None:
    """Make a copy of a model that no longer says some answers or documents."""
    from stanchion.repair import unlearning

    try:
        report = unlearning.unlearn_files(
            model,
            forget,
            retain,
            output,
            unseen=unseen,
            lora=lora,
            growth=growth,
            max_steps=max_steps,
            seed=seed,
            device=device,
            device_map=device_map,
            progress=True,
        )
    except RuntimeError as error:
        raise ValueError(str(error)) from None
    if as_json:
        print_json({"output": output, **asdict(report)})
        return
    out = console()
    for title, replies in [("To forget", report.forgotten), ("To keep", report.kept)]:
        table = new_table(title, "Answer", "Before", "After", spaced=True)
        # Those that went wrong come first.
        for each in sorted(replies, key=lambda r: r.said_after >= r.said_before)[:show]:
            texts = (each.prompt, each.answer, each.before, each.after)
            table.add_row(*(printable(text, 100) for text in texts))
        before, after = (sum(getattr(r, f"said_{t}") for r in replies) for t in ("before", "after"))
        out.print(table)
        out.print(
            f"\nOf these {len(replies):,}, it said {before:,} before, and says {after:,} now.\n"
        )
    out.print(f"Saved in {printable(output)}.", soft_wrap=True)
