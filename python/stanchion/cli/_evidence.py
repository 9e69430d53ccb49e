"""`stanchion evidence`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import numpy as np
from typer import Argument, Option

from stanchion.cli._outputs import FigureFile, claim_figure
from stanchion.cli._terminal import JsonFlag, Overwrite, console, new_table, print_json
from stanchion.common.figures import save_figure
from stanchion.common.files.fields import Row, number_of, plain_name, required
from stanchion.common.files.tables import parse_rows, require_no_total

if TYPE_CHECKING:
    from stanchion.audit.evidence import Evidence


def evidence(
    file: Annotated[Path, Argument(help="A table with a row for each point.")],
    x: Annotated[
        list[str] | None, Option(help="An input's column. Repeatable. [default: x]")
    ] = None,
    y: Annotated[str, Option(help="The output's column.")] = "y",
    noise: Annotated[
        float | None, Option(help="The deviation of y around its curve. [default: estimated]")
    ] = None,
    gate: Annotated[Literal["linear", "sigmoid"], Option(help="Of the routed model.")] = "linear",
    figure: FigureFile = None,
    seed: int = 0,
    overwrite: Overwrite = False,
    as_json: JsonFlag = False,
) -> None:
    """Weigh a line, a quadratic and two routed lines against each other."""
    from stanchion.audit.evidence import compare

    claim_figure(figure, file, overwrite=overwrite)
    names = [*map(plain_name, [*(inputs := x or ["x"]), y])]
    if len({*names}) < len(names):
        raise ValueError(f"--x and --y must name each column once, got {', '.join(names)}")

    def point(row: Row) -> list[float]:
        return [required(number_of, row, name) for name in names]

    points = np.array([*parse_rows("points", file, point, names)])
    require_no_total(file, points.T.tolist())
    try:
        found = compare(points[:, :-1], points[:, -1], noise=noise, gate=gate, seed=seed)
    except ValueError as error:
        raise ValueError(f"{file}: {error}") from None
    if figure:
        save_figure(found.plot(x_label=inputs[0], y_label=y), figure)
    if as_json:
        curvature = {k: getattr(found.curvature, k) for k in ("mean", "std", "low", "high")}
        fields = "winner", "fits", "log_evidence", "standard_error", "noise"
        print_json({k: getattr(found, k) for k in fields} | {"curvature": curvature})
    else:
        _print(found, len(points))


def _print(found: "Evidence", count: int) -> None:
    headers = "Log evidence", "Less the line's"
    table, logs = new_table("Model", *headers, numeric=headers), found.log_evidence
    for model, value in logs.items():
        table.add_row(model, f"{value:,.2f}", f"{value - logs['linear']:+,.2f}")
    console().print(table)
    if not found.fits:
        print(
            f"\nNo model fits these {count:,} points, so there is no winner: even the best leaves "
            "more than noise in its residuals."
        )
        return
    second, first = sorted(logs.values())[-2:]
    lead = f"{first - second:,.2f} nats" + ", which decides little" * (first - second < 1)
    print(f"\nOn {count:,} points, {found.winner} leads by {lead}. The noise is {found.noise:.4g}.")
    if np.ndim((curvature := found.curvature).mean) == 0:
        print(
            f"The curvature is {curvature.mean:.4g} ({curvature.low:.4g} to {curvature.high:.4g})."
        )
