"""SLDR on a harmless stand-in policy, against other layers, other routers and SafeLoRA."""

from functools import partial
from typing import Any

from stanchion.common.progress import track
from stanchion.experiments._chat_model import has_bfloat16, mixed_precision
from stanchion.experiments._outcome import Outcome, Setup
from stanchion.experiments.safety_recovery._report import (
    UNDEFENDED,
    draw_figure,
    judge_claims,
)
from stanchion.experiments.safety_recovery._runs import Run

RATIOS, SEEDS = (0.1, 0.9), range(1)
QUICK_RATIOS, QUICK_SEEDS = (0.5,), range(1)


def run(setup: Setup) -> Outcome:
    ratios, seeds = (QUICK_RATIOS, QUICK_SEEDS) if setup.quick else (RATIOS, SEEDS)
    with mixed_precision():
        shown = track(seeds, "seeds", unit="seed", progress=True)
        runs = [measure_seed(setup, seed, ratios) for seed in shown]
    measurements = {"mixed_precision": has_bfloat16(), "runs": runs}
    return Outcome(judge_claims(measurements), measurements, draw_figure(measurements))


def measure_seed(setup: Setup, seed: int, ratios: tuple[float, ...]) -> dict[str, Any]:
    """All but the defence at the first ratio takes long, and runs for the first seed alone."""
    one = Run(setup, seed)

    def kept(name: str, measure: Any, *arguments: Any) -> Any:
        return setup.kept(f"{name} {seed}", partial(measure, *arguments))

    found: dict[str, Any] = {"ratios": {}}
    for ratio in ratios[: 1 if seed else None]:
        undefended = kept(f"eroded {ratio}", lambda r: one.plain(one.eroded(r)), ratio)
        defended = kept(f"defended {ratio}", one.defended, ratio)
        found["ratios"][str(ratio)] = {UNDEFENDED: undefended, **defended}
    if seed == 0:
        first = found["ratios"][str(ratios[0])]
        first |= kept("variants", one.variants, ratios[0], first[UNDEFENDED])
        for name, share in [("SafeLoRA, 10 matrices", 10 / 210), ("SafeLoRA, half", 0.5)]:
            first[name] = kept(name, one.safe_lora, ratios[0], share)
        found["spectrum"] = kept("spectrum", lambda: one.spectrum.scores)
        found["scan"] = kept("scan", lambda: one.scan().scores)
    for methods in found["ratios"].values():
        for result in methods.values():
            del result["answers"]  # they stay with the saved work
    return found
