"""A command's hold on its outputs, from its first check to its end."""

from collections.abc import Sequence
from contextlib import ExitStack
from contextvars import ContextVar
from pathlib import Path

from stanchion.common.files.locks import write_lock
from stanchion.common.files.outputs import check_output

HELD: ContextVar[ExitStack] = ContextVar("held")  # closed when the command ends


def claim_output(
    path: Path, *inputs: Path | None, overwrite: bool, suffixes: Sequence[str] = ()
) -> None:
    """`check_output`, under a lock, so that two runs cannot both find the name free."""
    HELD.get().enter_context(write_lock(path))
    check_output(path, *inputs, overwrite=overwrite, suffixes=suffixes)
