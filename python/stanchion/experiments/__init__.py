"""The runner behind `stanchion reproduce`. Not a public Python API.

An experiment is a module of this package with `run(setup: Setup) -> Outcome`.
"""

import hashlib
import json
import platform
import time
from contextlib import suppress
from dataclasses import asdict
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import Any

from stanchion import ops
from stanchion._options import check_choice
from stanchion.common.extras import require_extra
from stanchion.common.figures import save_figure
from stanchion.common.files.locks import write_lock
from stanchion.common.files.stored import replace_atomically, to_json
from stanchion.common.files.tables import is_table
from stanchion.experiments._outcome import Outcome, Setup

# With the extras that each needs beside `plots`.
_EXTRAS = {
    "hallucination": ["models"],
    "editing": ["models"],
    "scheduling": ["models"],
    "epidemic": ["models"],
    "embeddings": ["models"],
    "unlearning": ["models"],
    "merging": ["models"],
    "safety_recovery": ["models"],
    "forgetting": ["models"],
    "robust_flow": ["models", "bench"],
    "preferences": [],
    "value_iteration": [],
    "robust_mdp": [],
    "safe_lqr": [],
    "evidence": [],
    "shapley": ["bench"],
    "saliency": ["vision"],
    "harm": [],
    "risk_reward": [],
}
NAMES = tuple(_EXTRAS)
FIGURE = "figure.png"
_FORMAT_VERSION = 1
_OWN_FILES = ("setup.json", "result.json")


def reproduce(name: str, output: Path, *, quick: bool, data: Path | None) -> dict[str, Any]:
    """Runs an experiment, and writes its figure and `result.json`, whose content it returns."""
    check_choice("NAME", name, NAMES)
    if data is not None and not data.exists():
        raise ValueError(f"--data must exist, got {data}")
    if quick and data is not None:
        raise ValueError("--quick reads no --data; give one of them")
    for extra in (*_EXTRAS[name], "plots"):
        require_extra(extra)
    with write_lock(output):
        run = {"experiment": name, "quick": quick, "data": data and data.resolve()}
        _claim_folder(output, run | {"files": _digests(data)})
        return _run(name, Setup(output, quick, data))


def _claim_folder(output: Path, run: dict[str, Any]) -> None:
    """Saved work is known by its name alone, so a folder serves one kind of run."""
    path, run = output / "setup.json", json.loads(to_json(run))
    if any(output.glob("runs/*")) or (output / "result.json").exists():
        earlier = {}
        with suppress(OSError, ValueError, TypeError):
            earlier = dict(json.loads(path.read_bytes()))
        if any(earlier.get(name, ...) != run[name] for name in ("experiment", "quick", "data")):
            raise ValueError(
                f"{output} holds another run (see its setup.json); choose a new folder"
            )
        for name, known in earlier.get("files", {}).items():
            if run["files"].get(name) != known:
                raise ValueError(f"{name} has changed since {output} began; choose a new folder")
    with replace_atomically(path) as file:
        file.write(to_json(run))


def _digests(data: Path | None) -> dict[str, str]:
    """Of the tables that an experiment can find."""
    found = {}
    for path in sorted([*data.glob("*"), *data.glob("*/*")]) if data else ():
        if data and path.is_file() and is_table(path) and path.name not in _OWN_FILES:
            with path.open("rb") as file:
                found[str(path.relative_to(data))] = hashlib.file_digest(
                    file, "sha256"
                ).hexdigest()[:16]
    return found


def _run(name: str, setup: Setup) -> dict[str, Any]:
    started = time.monotonic()
    outcome: Outcome = import_module(f"{__name__}.{name}").run(setup)
    result = {
        "format_version": _FORMAT_VERSION,
        "experiment": name,
        "quick": setup.quick,
        "claims": [asdict(claim) for claim in outcome.claims],
        "measurements": outcome.measurements,
        "environment": {
            "stanchion": version("stanchion"),
            "python": platform.python_version(),
            "instruction_set": ops.instruction_set(),
            "threads": ops.get_num_threads(),
            "seconds": round(time.monotonic() - started, 1),
        },
    }
    save_figure(outcome.figure, setup.output / FIGURE)
    with replace_atomically(setup.output / "result.json") as file:
        file.write(to_json(result, indent=2) + b"\n")
    return result
