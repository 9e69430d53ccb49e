"""The detector's defaults, and which of the settings in its output must match elsewhere."""

from typing import Any

from stanchion.common.files.fields import Row
from stanchion.common.files.stored import are_one_model

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
SAMPLES = 10
TEMPERATURE = 1.0
TOP_P = 1.0
MAX_TOKENS = 64
# No batch spans two runs of so many rows, so that a cluster can share them out and round alike.
ROWS_TOGETHER = 80

OF_THE_MODEL = ("model", "weights", "tokenizer", "dtype", "layer")
OF_THE_SERVER = ("server_model", "extra_body")
OF_DRAWING = ("samples", "temperature", "top_p", "max_tokens", "log_max_tokens")
# A model is known by its weights, so that it may move or be renamed.
_NOT_SETTINGS = ("format_version", "input", "carried", "samples_from", "model")
# These choose among equally good samples, or act on finished signals.
_LEAVE_SIGNALS_ALIKE = ("seed", "dtype", "calibration", "error_rate", "always_draws")
_DIGESTS = {
    "weights": "another model",
    "tokenizer": "another tokenizer or chat template",
    "extra_body": "another extra_body",
    "checker": "another tier (fast or default), or the heads of another release",
}


def run_settings(provenance: Row) -> dict[str, Any]:
    """What must match for one run to continue another."""
    return {name: value for name, value in provenance.items() if name not in _NOT_SETTINGS}


def signal_settings(provenance: Row) -> dict[str, Any]:
    """What must match for signals to be on one scale."""
    return {k: v for k, v in run_settings(provenance).items() if k not in _LEAVE_SIGNALS_ALIKE}


def differences(earlier: Row, now: Row) -> str:
    """Empty if there are none. A row that did not need the default model says nothing of it."""
    return ", ".join(
        _DIGESTS.get(name, f"{name}={value!r}, not {now.get(name)!r}")
        for name, value in earlier.items()
        if (name in now or name not in OF_THE_MODEL)
        and not (
            are_one_model(value, now.get(name, "?"))
            if name == "weights"
            else value == now.get(name)
        )
    )
