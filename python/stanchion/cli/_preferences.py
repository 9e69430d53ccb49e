"""`stanchion preferences`."""

import math
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, BadParameter, Option

from stanchion.cli._terminal import JsonFlag, console, new_table, print_json, printable

if TYPE_CHECKING:
    from stanchion.train.preferences import Choices, Preference


def preferences(
    file: Annotated[Path, Argument(help="A table with a row for each choice.")],
    choice: Annotated[str, Option(help="Its column: ±1, 0/1 or true/false.")] = "choice",
    time: Annotated[
        str | None, Option(help="Its column. [default: time, seconds, rt, response_time]")
    ] = None,
    unit: Annotated[Literal["s", "ms"], Option(help="Of the time column.")] = "s",
    feature: Annotated[
        list[str] | None,
        Option(help="A column of differences between the options, or A-B for two. Repeatable."),
    ] = None,
    group: Annotated[str | None, Option(help="A column; each value gets a boundary.")] = None,
    labeller: Annotated[str | None, Option(help="A column, if people answered repeatedly.")] = None,
    boundary: Annotated[float | None, Option(help="[default: estimated]")] = None,
    delay: Annotated[
        str, Option(metavar="SECONDS|estimate", help="The time to read and click.")
    ] = "estimate",
    min_time: Annotated[
        float | None, Option(help="In seconds; faster clicks are left out. 0 keeps even outliers.")
    ] = None,
    method: Annotated[
        Literal["auto", "laplace", "likelihood", "paper"], Option(help="For boundary and delay.")
    ] = "auto",
    resamples: Annotated[int, Option(help="For the intervals; 0 for none.")] = 200,
    seed: int = 0,
    as_json: JsonFlag = False,
) -> None:
    """Estimate a population's mean preference from choices and response times."""
    from stanchion.train.preferences import Choices, estimate

    try:
        pause = None if delay.casefold() == "estimate" else float(delay)
    except ValueError:
        raise BadParameter(f"--delay must be seconds or estimate, got {delay!r}") from None
    table = Choices(
        file,
        choice=choice,
        time=time,
        features=feature or [],
        group=group,
        labeller=labeller,
        unit=unit,
        min_time=min_time,
    )
    options: dict[str, Any] = {"boundary": boundary, "delay": pause, "min_time": min_time}
    options |= {"method": method, "resamples": resamples, "seed": seed, **table.labels}
    try:
        features = table.features or None
        found = estimate(table.choices, table.seconds, features=features, progress=True, **options)
    except ValueError as error:
        raise ValueError(f"{file}: {str(error).replace('min_time', '--min-time')}") from None
    if as_json:
        more = {"features": list(table.features), "unanswered": table.unanswered}
        print_json(asdict(found) | more)
    else:
        _print(found, table, unit)


def _print(found: "Preference", read: "Choices", unit: str) -> None:
    def text(value: float) -> str:
        return f"{value:.4g}" if math.isfinite(value) else "–"

    def listed(values: Any) -> list[str]:
        return [*map(text, values if read.features else [values])]

    out, names = console(), [*map(printable, read.features)] or ["choice 1"]
    headers = "Mean", "95% from", "to", "Bradley-Terry"
    table = new_table("Preference for", *headers, numeric=headers)
    columns = map(listed, (found.mean, found.low, found.high, found.bradley_terry))
    for row in zip(names, *columns, strict=True):
        table.add_row(*row)
    out.print(table)
    if found.groups:
        numbers = "Rows", "Too fast", "Boundary", "Delay", *names
        table = new_table("Group", *numbers, numeric=numbers)
        for label, group in found.groups.items():
            counts, timing = (
                (f"{group.rows:,}", f"{group.trimmed:,}"),
                (group.boundary, group.delay),
            )
            table.add_row(printable(label), *counts, *map(text, timing), *listed(group.mean))
        out.print("", table, sep="\n")
    notes = [
        f"\n{found.rows:,} choices, with times in {'seconds' if unit == 's' else 'milliseconds'}. "
        f"Left out: {found.trimmed:,} too fast, {read.unanswered:,} unanswered.",
        f"The boundary is {text(found.boundary)}, and the delay {text(found.delay)} s.",
    ]
    if read.unused and not read.features:
        notes.append(f"Not used: {printable(', '.join(read.unused), 200)}. See --feature.")
    out.print("\n".join(notes), soft_wrap=True)
