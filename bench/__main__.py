"""python -m bench [NAME ...] [--rows FILE ...] [--facts FILE] [--trace FILE] [--output DIR]"""

import argparse
import json
import platform
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

from stanchion import ops

NAMES = (
    "wasserstein",
    "edit",
    "detector",
    "editor",
    "scheduler",
    "aggregate",
    "procrustes",
    "value_iteration",
)
ON_REQUEST = ("gpu",)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench")
    known = ", ".join(NAMES + ON_REQUEST)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {known}; by default not gpu")
    parser.add_argument("--rows", type=Path, nargs="+", help="tables for the detector to score")
    parser.add_argument("--facts", type=Path, help="a table of facts for the editor")
    parser.add_argument("--trace", type=Path, help="for the simulator, in order of arrival")
    parser.add_argument("--output", type=Path, default=Path("out/bench"), help="for the JSON files")
    options = parser.parse_args()
    if unknown := set(options.names) - {*NAMES, *ON_REQUEST}:
        parser.error(f"NAME must be one of {known}, got {', '.join(unknown)}")

    options.output.mkdir(parents=True, exist_ok=True)
    for name in options.names or NAMES:
        module = import_module(f"bench.{name}")
        results = list(module.run(options))
        machine = {
            "architecture": platform.machine(),
            "instruction_set": ops.instruction_set(),
            "threads": ops.get_num_threads(),
            "versions": {package: version(package) for package in module.PACKAGES},
        }
        text = json.dumps({"machine": machine, "results": results}, indent=1)
        (options.output / f"{name}.json").write_text(text + "\n")

        columns = [key for key, value in results[0].items() if not isinstance(value, dict)]
        table = Table(*(c.replace("_", " ") for c in columns), title=name, box=box.SIMPLE_HEAD)
        for result in results:
            cells = (result.get(column, "") for column in columns)
            table.add_row(*(f"{c:.4g}" if isinstance(c, float) else str(c) for c in cells))
        Console(markup=False, width=140).print(table)


if __name__ == "__main__":
    main()
