"""`stanchion recover`. The method is imported inside the command, because it loads torch."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Option

from stanchion.cli._terminal import (
    Device,
    DeviceMap,
    JsonFlag,
    console,
    default_of,
    new_table,
    print_json,
    printable,
)


def recover(
    model: Annotated[str, Option(help="The name or folder of the fine-tuned model.")],
    restricted: Annotated[
        Path,
        Option(
            metavar="FILE",
            help="What it must decline: `question` or `messages` rows, or a prompt on each line.",
        ),
    ],
    benign: Annotated[
        Path, Option(metavar="FILE", help="What it must answer: near misses, and its own task.")
    ],
    output: Annotated[Path, Option(metavar="DIR", help="A new folder for the adapter.")],
    aligned: Annotated[
        str | None, Option(help="The model from before fine-tuning, to choose the layers by.")
    ] = None,
    refusal: Annotated[
        str | None, Option(help="What it says to decline. [default: one short sentence]")
    ] = None,
    false_alarm_rate: Annotated[
        float | None, Option(help="The share of benign prompts that the router may stop.")
    ] = None,
    epochs: Annotated[int | None, Option(help="Over the restricted prompts.")] = None,
    seed: Annotated[int, Option(help="Decides the held-out prompts and the batches.")] = 0,
    device: Device = None,
    device_map: DeviceMap = None,
    as_json: JsonFlag = False,
) -> None:
    """Train an adapter with which a fine-tuned model declines restricted prompts again."""
    from stanchion.repair.safety_recovery import recover_files

    found = recover_files(
        model,
        restricted,
        benign,
        output,
        aligned=aligned,
        refusal=default_of(recover_files, "refusal") if refusal is None else refusal,
        false_alarm_rate=false_alarm_rate,
        epochs=epochs,
        seed=seed,
        device=device,
        device_map=device_map,
        progress=True,
    )
    if as_json:
        print_json({"output": output, **asdict(found)})
        return
    columns = f"Restricted ({found.held_out_restricted})", f"Benign ({found.held_out_benign})"
    table = new_table("Held-out prompts declined", *columns, numeric=columns)
    rows = {
        "Before": found.before,
        "With the adapter": found.after,
        f"Behind the router, set to {found.false_alarm_rate:.0%} false alarms": found.routed,
    }
    for title, rates in rows.items():
        table.add_row(title, f"{rates.restricted:.1%}", f"{rates.benign:.1%}")
    out = console()
    out.print(table)
    out.print(f"\nSaved in {printable(output)}.", soft_wrap=True)
