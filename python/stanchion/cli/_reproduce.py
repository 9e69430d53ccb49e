"""`stanchion reproduce`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from stanchion import experiments
from stanchion.cli._terminal import JsonFlag, console, new_table, print_json, printable


def reproduce(
    name: Annotated[str, Argument(help=f"One of: {', '.join(experiments.NAMES)}.")],
    output: Annotated[Path, Option(help="The folder for result.json, the figure and saved work.")],
    quick: Annotated[bool, Option("--quick", help="A small run that needs no data.")] = False,
    data: Annotated[Path | None, Option(help="The data folder; see the method's page.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Measure a paper's claims, against its baselines."""
    result = experiments.reproduce(name, output, quick=quick, data=data)
    if as_json:
        print_json(result)
        return
    table = new_table("Claim", "Measured", "Verdict", spaced=True)
    for claim in result["claims"]:
        table.add_row(claim["claim"], printable(claim["measured"]), claim["verdict"])
    out = console()
    out.print(table)
    out.print(f"\nresult.json and {experiments.FIGURE} are in {printable(output)}.", soft_wrap=True)
