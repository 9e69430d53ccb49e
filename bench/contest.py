"""A job beside its peers and its floor, and what measuring it gives."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from bench import measure
from stanchion import ops

FASTEST = "fastest"

Call = Callable[[Any], Any]
Outputs = dict[str, list[Any]]  # by contender, for each round


@dataclass(frozen=True, kw_only=True)
class Contest:
    """Every contender is called with `make_input(round)`.

    Attributes:
        per: How many of the `unit` a call does.
        floor: The job's core, such as one read of the input, to be timed.
        operations: Or the float32 operations in it, which count at a large product's speed.
        errors: By contender. Ours is called "ours".
        targets: The speed-ups that the project aims at, by peer, or over the FASTEST.
    """

    job: str
    size: str
    make_input: Callable[[int], Any]
    ours: Call
    peers: Mapping[str, Call] = field(default_factory=dict)
    rounds: int = 7
    unit: str = ""
    per: float = 1
    floor: Call | None = None
    operations: Callable[[Any], float] | None = None
    errors: Callable[[Outputs], dict[str, float]] = lambda _: {}
    targets: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Result:
    """`seconds` has each contender's quartiles per unit. Ratios are medians over the rounds."""

    job: str
    size: str
    seconds: dict[str, list[float]]
    unit: str = ""
    speed_ups: dict[str, float] = field(default_factory=dict)
    speed_ups_on_one_thread: dict[str, float] = field(default_factory=dict)
    times_the_floor: float | None = None
    errors: dict[str, float] = field(default_factory=dict)
    peak_megabytes: float | None = None
    targets: dict[str, float] = field(default_factory=dict)


def hold(make: Callable[[], Contest], *, also_on_one_thread: bool = True) -> Result:
    """`make` must pickle: memory is measured in a new process."""
    peak, contest = measure.peak_megabytes(_first_call, make), make()
    alone = {}
    if also_on_one_thread:
        with measure.threads(1):
            alone = speed_ups(timings(contest)[0])
    seconds, outputs = timings(contest)
    floor = seconds.get("floor")
    return Result(
        job=contest.job,
        size=contest.size,
        unit=contest.unit,
        seconds=measure.quartiles(seconds),
        speed_ups=speed_ups(seconds),
        speed_ups_on_one_thread=alone,
        times_the_floor=None if floor is None else float(np.median(seconds["ours"] / floor)),
        errors={name: float(error) for name, error in contest.errors(outputs).items()},
        peak_megabytes=peak,
        targets=dict(contest.targets),
    )


def timings(contest: Contest) -> tuple[dict[str, np.ndarray], Outputs]:
    """Seconds per unit in each round, for "ours", each peer and the "floor"."""
    contenders = {"ours": contest.ours, **contest.peers}
    floor = {"floor": contest.floor} if contest.floor else {}
    seconds, outputs = measure.race(contenders | floor, contest.make_input, contest.rounds)
    if contest.operations:
        counts = [contest.operations(contest.make_input(k)) for k in range(contest.rounds)]
        seconds["floor"] = np.array(counts) / measure.peak_flops(ops.get_num_threads())
    per_unit = {name: taken / contest.per for name, taken in seconds.items()}
    return per_unit, {name: outputs[name] for name in contenders}


def speed_ups(seconds: Mapping[str, np.ndarray]) -> dict[str, float]:
    peers = (name for name in seconds if name not in ("ours", "floor"))
    return {name: float(np.median(seconds[name] / seconds["ours"])) for name in peers}


def _first_call(make: Callable[[], Contest]) -> Callable[[], Any]:
    contest = make()
    return partial(contest.ours, contest.make_input(0))
