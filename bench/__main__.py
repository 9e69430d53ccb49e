"""python -m bench [NAME ...] [--rows, --answers, --facts or --trace FILE] [--output DIR]"""

import argparse
import json
import platform
import sys
from dataclasses import asdict
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import Any

from bench import report
from bench.contest import Result
from stanchion import ops

KERNELS = ("wasserstein", "procrustes", "scheduler", "aggregate", "edit")
JOBS = (
    "detector",
    "checker",
    "guard",
    "editor",
    "merging",
    "adapter",
    "serving",
    "value_iteration",
)
NAMES = (*KERNELS, *JOBS, "bindings", "scaling")
ON_REQUEST = ("gpu_kernels", "gpu_jobs")  # "gpu" is both


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench")
    known = ", ".join([*NAMES, "gpu", *ON_REQUEST])
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {known}; by default no GPU")
    parser.add_argument("--rows", type=Path, nargs="+", help="tables for the detector to score")
    parser.add_argument("--answers", type=Path, nargs="+", help="tables of long answers to check")
    parser.add_argument("--facts", type=Path, help="a table of facts for the editor")
    parser.add_argument("--trace", type=Path, help="for the simulator, in order of arrival")
    parser.add_argument("--output", type=Path, default=Path("out/bench"), help="a folder")
    options = parser.parse_args()
    names = [part for name in options.names for part in (ON_REQUEST if name == "gpu" else [name])]
    if unknown := set(names) - {*NAMES, *ON_REQUEST}:
        parser.error(f"NAME must be one of {known}, got {', '.join(unknown)}")

    # A run of some names replaces only their part of an earlier one.
    options.output.mkdir(parents=True, exist_ok=True)
    path = options.output / "results.json"
    parts = json.loads(path.read_text()) if path.exists() else {}
    for name in names or NAMES:
        print(f"Measuring {name}", file=sys.stderr)
        module = import_module(f"bench.{name}")
        versions = {package: version(package) for package in module.PACKAGES}
        parts[name] = {"machine": _machine(), "versions": versions, "results": []}
        for result in module.run(options):  # each is saved, since a GPU's time may run out
            parts[name]["results"].append(asdict(result))
            path.write_text(json.dumps(parts, indent=1, ensure_ascii=False) + "\n")
            (options.output / "table.md").write_text(report.markdown(table_rows(parts)))
    report.show(table_rows({name: parts[name] for name in names or NAMES}))


def table_rows(parts: dict[str, Any]) -> list[Result]:
    names = [name for name in NAMES + ON_REQUEST if name in parts and name != "scaling"]
    return [Result(**result) for name in names for result in parts[name]["results"]]


def _machine() -> dict[str, Any]:
    return {
        "architecture": platform.machine(),
        "instruction_set": ops.instruction_set(),
        "threads": ops.get_num_threads(),
    }


if __name__ == "__main__":
    main()
