"""A trace, replayed on a simulated server."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import NDArray

from stanchion import _cpu
from stanchion._options import check_choice, check_integer, check_number
from stanchion.serve.scheduling._hardware import Hardware
from stanchion.serve.scheduling._predictor import (
    CAPACITY,
    MAX_TOKENS,
    SAMPLES,
    LengthPredictor,
)
from stanchion.serve.scheduling._regression import FIRST_GUESS
from stanchion.serve.scheduling._scheduler import (
    FIRST_GUARD,
    GUARD_MEMORY,
    GUARD_SHARE,
    MARGIN,
    REFRESH_TOKENS,
)
from stanchion.serve.scheduling._trace import Trace

Policy = Literal["fcfs", "mlfq", "sjf", "trail", "sagesched", "oracle"]
Eviction = Literal["swap", "recompute"]

POLICIES: tuple[Policy, ...] = get_args(Policy)
_LEARNING = ("sjf", "trail", "sagesched")
# A point estimate from the pooled history is the same for every request.
_NEAREST_FOR_POINT_ESTIMATES = 32
_REQUESTS_FOR_CAPACITY = 20_000


@dataclass(frozen=True)
class Simulation:
    """Times are in seconds from a request's arrival to its last token (ttlt) or its first (ttft).

    Attributes:
        throughput: Output tokens per second, from the first arrival to the last token.
        preemptions: How often a running request was evicted.
        computed_tokens: All that went through the model, recomputed ones included.
        ttlt: Of each request, in the trace's order; and so is `ttft`.
    """

    policy: str
    requests: int
    completed: int
    mean_ttlt: float
    p50_ttlt: float
    p99_ttlt: float
    mean_ttft: float
    p99_ttft: float
    throughput: float
    requests_per_second: float
    preemptions: int
    steps: int
    computed_tokens: int
    peak_kv_tokens: int
    ttlt: NDArray[np.float64] = field(repr=False, compare=False)
    ttft: NDArray[np.float64] = field(repr=False, compare=False)

    def totals(self) -> dict[str, Any]:
        """Its fields, without the times of single requests."""
        return {name: value for name, value in vars(self).items() if name not in ("ttlt", "ttft")}


def simulate(
    trace: str | Path | Trace,
    hardware: str | Path | Hardware,
    *,
    policy: Policy = "sagesched",
    eviction: Eviction | None = None,
    predictor: LengthPredictor | None = None,
    guard_seconds: float | None = None,
    refresh_tokens: int = REFRESH_TOKENS,
) -> Simulation:
    """Runs until every request has finished.

    Args:
        trace: A file or a `Trace`.
        hardware: A preset's name, a file or a `Hardware`.
        eviction: What happens to an evicted request's KV memory. With "recompute", requests are
            evicted only when memory runs out, and a policy decides just who goes and who enters.
            That is the default for "fcfs" and "sjf", as in vLLM; for the others it is "swap".
        predictor: It learns from each request as that finishes. By default a new one: model-free
            if the trace has prompts, and else pooled.
        guard_seconds: As for `Scheduler`. Only "sagesched" has the guard.
        refresh_tokens: As for `Scheduler`. It is also the first quantum of "mlfq".
    """
    eviction = eviction or usual_eviction(policy)
    check_choice("policy", policy, Policy)
    check_choice("eviction", eviction, Eviction)
    hardware = Hardware.load(hardware)
    settings = asdict(hardware) | {
        "policy": policy,
        "swaps": eviction == "swap",
        "guard_seconds": FIRST_GUARD
        if guard_seconds is None
        else check_number("guard_seconds", guard_seconds, "(0, inf]"),
        "guard_share": GUARD_SHARE if guard_seconds is None else 0.0,
        "guard_memory": GUARD_MEMORY,
        "refresh_tokens": check_integer("refresh_tokens", refresh_tokens, 1, MAX_TOKENS),
        "margin": MARGIN if policy in ("sagesched", "oracle") else 0.0,
        "capacity": CAPACITY,
        "samples": SAMPLES,
        "first_guess": FIRST_GUESS,
    }
    trace = trace if isinstance(trace, Trace) else Trace.read(trace)
    _require_room(trace, hardware)
    order = np.argsort(trace.arrivals, kind="stable")
    arrivals = trace.arrivals - trace.arrivals.min()
    if predictor is None and trace.prompts is not None:
        nearest = None if policy == "sagesched" else _NEAREST_FOR_POINT_ESTIMATES
        predictor = LengthPredictor(nearest=nearest)
    callbacks = _callbacks(predictor if policy in _LEARNING else None, trace, order)
    first, last, preemptions, *totals = _cpu.simulate(
        arrivals[order], trace.input_tokens[order], trace.output_tokens[order], settings, *callbacks
    )
    back = np.argsort(order)
    ttft, ttlt = first[back] - arrivals, last[back] - arrivals
    return Simulation(
        policy,
        len(trace),
        int(np.count_nonzero(last)),
        float(ttlt.mean()),
        float(np.median(ttlt)),
        float(np.quantile(ttlt, 0.99)),
        float(ttft.mean()),
        float(np.quantile(ttft, 0.99)),
        float(trace.output_tokens.sum() / last.max()),
        float(len(trace) / last.max()),
        int(preemptions.sum()),
        totals[0],
        totals[1],
        totals[2],
        ttlt,
        ttft,
    )


def capacity(
    trace: str | Path | Trace, hardware: str | Path | Hardware, *, eviction: Eviction = "swap"
) -> float:
    """Requests per second under FCFS, when all of them wait from the start: a load of 100%."""
    trace = trace if isinstance(trace, Trace) else Trace.read(trace)
    _require_room(trace, hardware := Hardware.load(hardware))
    # A short trace is repeated, or the half-empty server at its end would count for much.
    repeats = min(10, -(-_REQUESTS_FOR_CAPACITY // len(trace)))
    order = np.tile(np.argsort(trace.arrivals, kind="stable"), repeats)
    at_once = Trace(np.zeros(len(order)), trace.input_tokens[order], trace.output_tokens[order])
    return simulate(at_once, hardware, policy="fcfs", eviction=eviction).requests_per_second


def usual_eviction(policy: str) -> Eviction:
    return "recompute" if policy in ("fcfs", "sjf") else "swap"


def _require_room(trace: Trace, hardware: Hardware) -> None:
    sizes = trace.input_tokens + trace.output_tokens
    if len(too_large := np.flatnonzero(sizes > hardware.kv_tokens)):
        first = too_large[0]
        raise ValueError(
            f"{trace._place(first)}: a request of {sizes[first]:,} tokens can never fit in "
            f"{hardware.kv_tokens:,} kv_tokens "
            f"({len(too_large):,} such in all, of up to {sizes.max():,})"
        )


def _callbacks(predictor: LengthPredictor | None, trace: Trace, order: Any) -> tuple[Any, Any]:
    if predictor is None:
        return None, None  # the kernel has the pooled history
    features: dict[int, Any] = {}  # of the requests in the server

    def predict(request: int, generated: int) -> NDArray[np.float64]:
        if request not in features:
            prompt = None if trace.prompts is None else trace.prompts[order[request]]
            features[request] = predictor.features(
                prompt, input_tokens=int(trace.input_tokens[order[request]])
            )
        return predictor._for_ranking(features[request], generated)

    def learn(request: int) -> None:
        predictor.learn(features.pop(request), trace.output_tokens[order[request]])

    return predict, learn
