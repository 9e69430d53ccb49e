"""What the methods' plots share."""

from pathlib import Path
from typing import TYPE_CHECKING

from stanchion.common.extras import require_extra
from stanchion.common.files.stored import replace_atomically

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def new_figure(width: float, height: float) -> "Figure":
    """In inches. It needs no screen, and pyplot does not know of it."""
    require_extra("plots")
    from matplotlib.figure import Figure

    return Figure(figsize=(width, height), layout="constrained")


def save_figure(figure: "Figure", path: Path) -> None:
    """The name's extension decides the format."""
    with replace_atomically(path) as file:
        figure.savefig(file, format=path.suffix[1:].lower(), dpi=110)


def literal(text: object, limit: int = 48) -> str:
    """A user's text as a label: short, and never read as a formula."""
    line = " ".join(str(text).split())
    return (line if len(line) <= limit else line[: limit - 1] + "…").replace("$", r"\$")
