"""`stanchion shapley`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
from typer import Argument, Option

from stanchion.cli._functions import load_function
from stanchion.cli._outputs import FigureFile, claim_figure, claim_output
from stanchion.cli._terminal import JsonFlag, Overwrite, console, new_table, print_json, printable
from stanchion.common.figures import save_figure
from stanchion.common.files.fields import number_of, plain_name, text_of, value_of
from stanchion.common.files.outputs import TABLES, write_table
from stanchion.common.files.tables import read_table, require_no_total

if TYPE_CHECKING:
    from stanchion.audit.shapley import Attribution

_FIRST_ROWS = 20


def shapley(
    file: Annotated[Path, Argument(help="A table of typical rows, which fill absent features.")],
    model: Annotated[
        str, Option(help="FILE.py:FUNCTION, which takes a data frame and returns a number a row.")
    ],
    row: Annotated[
        list[int] | None,
        Option(min=1, help="One to explain, from 1. Repeatable. [default: the first 20]"),
    ] = None,
    drop: Annotated[
        list[str] | None, Option(help="A column that is no feature, such as the label. Repeatable.")
    ] = None,
    categorical: Annotated[
        list[str] | None, Option(help="A column whose numbers are codes. Repeatable.")
    ] = None,
    variant: Annotated[str, Option(help="What replaces an absent feature.")] = "marginal",
    coalitions: Annotated[int | None, Option(help="For each row. [default: 512 or more]")] = None,
    output: Annotated[Path | None, Option(help="For every value: .csv or .jsonl.")] = None,
    figure: FigureFile = None,
    seed: int = 0,
    overwrite: Overwrite = False,
    as_json: JsonFlag = False,
) -> None:
    """Explain a model's outputs on rows of a table."""
    from stanchion.audit.shapley import sample

    claim_figure(figure, file, overwrite=overwrite)
    if output:
        claim_output(output, file, overwrite=overwrite, suffixes=TABLES)
    frame = _read(file, drop or [], codes := categorical or [])
    numbers = row or [*range(1, min(len(frame), _FIRST_ROWS) + 1)]
    if max(numbers) > len(frame):
        raise ValueError(
            f"--row must be at most the {len(frame):,} of {file}, got {max(numbers):,}"
        )
    function = load_function("--model", model)

    def predict(rows: Any) -> Any:
        try:
            return function(rows)
        except Exception as error:
            raise ValueError(
                f"{model} failed on the columns {', '.join(rows)}: {error!r}"
            ) from None

    found = sample(
        predict,
        frame.iloc[[number - 1 for number in numbers]],
        frame,
        variant=variant,
        coalitions=coalitions,
        categorical=[name for name in frame if plain_name(name) in map(plain_name, codes)],
        seed=seed,
        progress=True,
    )
    records = _records(found, numbers)
    if output:
        write_table(output, records)
    if figure:
        save_figure(found.plot(), figure)
    print_json(records) if as_json else _print(found)


def _read(file: Path, dropped: Sequence[str], codes: Sequence[str]) -> Any:
    """A column is of numbers if nearly all of its cells are, and then the others are faults."""
    import pandas

    records = [*read_table(file, [*map(plain_name, [*dropped, *codes])])]
    names = dict.fromkeys(name for _, fields in records for name in fields)
    columns = {}
    for name in (name for name in names if plain_name(name) not in map(plain_name, dropped)):
        key, cells = plain_name(name), [{name: fields.get(name)} for _, fields in records]
        values, faults = list[Any](), []
        for (place, _), cell in zip(records, cells, strict=True):
            try:
                values.append(number_of(cell, key))
            except ValueError as error:
                faults.append(f"{file}, {place}: {error}")
        numbers = sum(value is not None for value in values)
        if faults and numbers > 9 * len(faults) and key not in map(plain_name, codes):
            raise ValueError(f"{faults[0]}; if it holds categories, pass --categorical")
        if faults:
            values = [text_of(cell, key) for cell in cells]
        elif all(isinstance(value_of(cell, key), bool) for cell in cells):
            values = [*map(bool, values)]
        elif all(
            value is not None and value.is_integer() and abs(value) < 2**53 for value in values
        ):
            values = [*map(int, values)]
        else:
            values = [np.nan if value is None else value for value in values]
        columns[name] = values
    frame = pandas.DataFrame(columns)
    require_no_total(file, frame.select_dtypes("number").to_numpy().T.tolist())
    return frame


def _records(found: "Attribution", numbers: Sequence[int]) -> list[dict[str, Any]]:
    assert found.standard_errors is not None
    return [
        {
            "row": number,
            "feature": name,
            "shapley_value": float(found.values[k, n]),
            "standard_error": float(found.standard_errors[k, n]),
            "base_value": float(found.base_values[k]),
            "output": float(found.outputs[k]),
        }
        for k, number in enumerate(numbers)
        for n, name in enumerate(found.feature_names)
    ]


def _print(found: "Attribution") -> None:
    values, sizes = found.values, np.abs(found.values).mean(0)
    headers = ("Its value", "Effect") if len(values) == 1 else ("Mean size", "Lowest", "Highest")
    table = new_table("Feature", *headers, numeric=headers)
    for k in (-sizes).argsort(kind="stable"):
        cells = [f"{sizes[k]:.4g}", f"{values[:, k].min():+z.4g}", f"{values[:, k].max():+z.4g}"]
        if len(values) == 1:
            cells = [printable(found.rows.iloc[0, k], 30), cells[1]]
        table.add_row(printable(found.feature_names[k], 50), *cells)
    console().print(table)
    end = (
        f"{found.outputs[0]:.4g}" if len(values) == 1 else f"each of {len(values):,} rows' outputs"
    )
    print(f"\nThe effects lead from a base of {found.base_values.mean():.4g} to {end}.")
