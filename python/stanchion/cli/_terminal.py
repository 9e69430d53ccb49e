"""Printing. Users' text is never read as markup or as a terminal's control codes."""

import inspect
import math
import re
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich import box
from rich.console import Console
from rich.table import Table

from stanchion.common.files.stored import to_json

if TYPE_CHECKING:
    from stanchion.common.statistics import Estimate

JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace an earlier output.")]
Device = Annotated[str | None, typer.Option(help="Such as cpu or cuda. [default: the best]")]
DeviceMap = Annotated[
    str | None, typer.Option(help="Such as auto: spreads a large model over GPUs and memory.")
]
Dtype = Annotated[str | None, typer.Option(help="Such as float32 or bfloat16.")]

# Control codes, overrides of the writing direction, and halves of surrogate pairs.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def default_of(function: Callable[..., Any], name: str) -> Any:
    """So that a command's default is that of the call behind it."""
    return inspect.signature(function).parameters[name].default


def console() -> Console:
    width = None if sys.stdout.isatty() else 110
    return Console(markup=False, emoji=False, highlight=False, width=width)


def printable(value: object, limit: int | None = None) -> str:
    """On one line, and shortened to `limit` characters."""
    text = _UNPRINTABLE.sub("\ufffd", " ".join(str(value).split()))
    return text if limit is None or len(text) <= limit else text[: limit - 1] + "…"


def figure_text(value: float, style: str) -> str:
    return format(value, style) if math.isfinite(value) else "–"


def interval(estimate: "Estimate | None", style: str) -> str:
    if estimate is None:
        return "–"
    value, low, high = (figure_text(each, style) for each in vars(estimate).values())
    return f"{value} ({low} to {high})" if math.isfinite(estimate.low) else value


def new_table(*headers: str, numeric: tuple[str, ...] = (), spaced: bool = False) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, leading=int(spaced))
    for header in headers:
        table.add_column(header, justify="right" if header in numeric else "left", overflow="fold")
    return table


def print_json(value: Any) -> None:
    sys.stdout.buffer.write(to_json(value, indent=2) + b"\n")


def print_error(message: str) -> None:
    print(f"error: {printable(message)}", file=sys.stderr)
