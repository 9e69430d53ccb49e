"""A command's hold on its outputs, from its first check to its end."""

from collections.abc import Sequence
from contextlib import ExitStack
from contextvars import ContextVar
from pathlib import Path
from typing import Annotated

from typer import Option

from stanchion.common.extras import require_extra
from stanchion.common.files.locks import write_lock
from stanchion.common.files.outputs import FIGURES, check_output

FigureFile = Annotated[Path | None, Option(help="For a picture: .png, .svg or .pdf.")]
HELD: ContextVar[ExitStack] = ContextVar("held")  # closed when the command ends


def claim_output(
    path: Path, *inputs: Path | None, overwrite: bool, suffixes: Sequence[str] = ()
) -> None:
    """`check_output`, under a lock, so that two runs cannot both find the name free."""
    HELD.get().enter_context(write_lock(path))
    check_output(path, *inputs, overwrite=overwrite, suffixes=suffixes)


def claim_figure(path: Path | None, *inputs: Path | None, overwrite: bool) -> None:
    if path is not None:
        require_extra("plots")
        claim_output(path, *inputs, overwrite=overwrite, suffixes=FIGURES)
