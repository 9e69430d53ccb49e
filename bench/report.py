"""The one table of results."""

from collections.abc import Iterable

from rich import box
from rich.console import Console
from rich.table import Table

from bench.contest import FASTEST, Result

COLUMNS = (
    "Job",
    "Size",
    "Time",
    "Fastest peer",
    "Speed-up",
    "On one thread",
    "Times the floor",
    "Error",
    "MB",
    "Target: reached",
)


def show(results: Iterable[Result]) -> None:
    table = Table(*COLUMNS, box=box.SIMPLE_HEAD)
    for result in results:
        table.add_row(*_cells(result))
    Console(markup=False, width=200).print(table)


def markdown(results: Iterable[Result]) -> str:
    rows = [COLUMNS, ["---"] * len(COLUMNS), *map(_cells, results)]
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def _cells(result: Result) -> list[str]:
    ratios, alone = result.speed_ups, result.speed_ups_on_one_thread
    fastest = min(ratios, key=ratios.__getitem__, default="")
    return [
        result.job,
        result.size,
        _time(result.seconds["ours"][1]) + f" {result.unit}".rstrip(),
        fastest,
        _times(ratios.get(fastest)),
        _times(min(alone.values(), default=None)),
        _times(result.times_the_floor).rstrip("×"),
        f"{result.errors['ours']:.0e}".replace("e-0", "e-").replace("0e+00", "0")
        if result.errors
        else "",
        "" if result.peak_megabytes is None else f"{result.peak_megabytes:,.0f}",
        "; ".join(
            _target(fastest if peer == FASTEST else peer, target, ratios)
            for peer, target in result.targets.items()
        ),
    ]


def _target(peer: str, target: float, ratios: dict[str, float]) -> str:
    return f"{target:g}× {peer}: {_times(ratios[peer])}" + ", missed" * (ratios[peer] < target)


def _times(ratio: float | None) -> str:
    if ratio is None:
        return ""
    return f"{ratio:,.{0 if ratio >= 20 else 1 if ratio >= 2 else 2}f}×"


def _time(seconds: float) -> str:
    units = ((1, "s"), (1e-3, "ms"), (1e-6, "µs"))
    scale, unit = next((pair for pair in units if seconds >= pair[0]), (1e-9, "ns"))
    return f"{seconds / scale:.{0 if seconds >= 10 * scale else 1}f} {unit}"
