"""The runner behind `stanchion reproduce`. Not a public Python API.

An experiment is a module of this package with `run(setup: Setup) -> Outcome`.
"""

import platform
import time
from dataclasses import asdict
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import Any

from stanchion import ops
from stanchion.common.extras import require_extra
from stanchion.common.figures import save_figure
from stanchion.common.stored import replace_atomically, to_json
from stanchion.experiments._outcome import Outcome, Setup

NAMES = (
    "hallucination",
    "editing",
    "scheduling",
    "epidemic",
    "embeddings",
    "unlearning",
    "merging",
    "safety_recovery",
    "forgetting",
    "robust_flow",
    "preferences",
    "value_iteration",
    "robust_mdp",
    "safe_lqr",
    "evidence",
    "shapley",
    "saliency",
    "harm",
    "risk_reward",
)
FIGURE = "figure.png"
_FORMAT_VERSION = 1


def reproduce(name: str, output: Path, *, quick: bool, data: Path | None) -> dict[str, Any]:
    """Runs an experiment, and writes its figure and `result.json`, whose content it returns."""
    if name not in NAMES:
        raise ValueError(f"NAME must be one of {', '.join(NAMES)}, got {name!r}")
    if data is not None and not data.exists():
        raise ValueError(f"--data must exist, got {data}")
    require_extra("plots")
    started = time.monotonic()
    outcome: Outcome = import_module(f"{__name__}.{name}").run(Setup(output, quick, data))
    result = {
        "format_version": _FORMAT_VERSION,
        "experiment": name,
        "quick": quick,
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
    save_figure(outcome.figure, output / FIGURE)
    with replace_atomically(output / "result.json") as file:
        file.write(to_json(result, indent=2) + b"\n")
    return result
