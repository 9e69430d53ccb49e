"""What the gateway gains on a real server, beside the simulator's forecast."""

import asyncio
import copy
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import optimize

from stanchion._arrays import Floats
from stanchion._options import check_integer, check_number
from stanchion.common.extras import require_extra
from stanchion.common.files.fields import Row, count_of, key_of, required, text_of
from stanchion.common.files.stored import digest
from stanchion.common.files.tables import parse_rows, read_table, require_no_total
from stanchion.common.progress import track
from stanchion.common.statistics import Estimate, mean_of_runs
from stanchion.serve.scheduling._hardware import Hardware
from stanchion.serve.scheduling._passes import Answer, Passes, kept_passes
from stanchion.serve.scheduling._predictor import MAX_TOKENS, LengthPredictor
from stanchion.serve.scheduling._requests import demand_of
from stanchion.serve.scheduling._scheduler import Scheduler
from stanchion.serve.scheduling._simulation import simulate
from stanchion.serve.scheduling._trace import TIME_COLUMNS, Trace

if TYPE_CHECKING:
    from stanchion.serve.scheduling._live import Body, Client

WAYS = ("direct", "gateway", "direct, forecast", "gateway, forecast", "lengths known, forecast")
_ALONE = 4  # requests that are timed on an idle server
_FILLER = "the of and to in is that for it as with was on be by at this have from or".split()


@dataclass(frozen=True)
class Replay:
    """Times are in seconds to the last token.

    Attributes:
        runs: For each seed and each way, its `mean_ttlt` and `p99_ttlt`.
        saved: The share of the direct mean that the gateway saves, over the seeds.
        p99_ratio: The gateway's p99 over the direct one.
        equal_answers: The share that the gateway's run has as the direct one does.
        equal_when_direct: The same for two direct runs, since batches change a server's rounding.
        capacity: In requests per second, with all slots busy.
        oracle_saved: The forecast for a gateway that knew every answer's length.
    """

    runs: list[dict[str, Any]]
    saved: Estimate
    p99_ratio: Estimate
    forecast_saved: Estimate
    equal_answers: float
    equal_when_direct: float
    capacity: float
    slots: int
    requests: int
    oracle_saved: Estimate


def replay(
    trace: str | Path,
    server: str,
    *,
    model: str | None = None,
    load: float = 0.9,
    requests: int = 200,
    seeds: int = 5,
    max_tokens: int = 512,
    slots: int | None = None,
    hardware: str | Path | Hardware | None = None,
    guard_seconds: float | None = None,
    checkpoint: str | Path | None = None,
    api_key_variable: str = "OPENAI_API_KEY",
    progress: bool = False,
) -> Replay:
    """Sends the same requests to a server straight, and through a gateway, by turns.

    Args:
        trace: A table with a `prompt` column, or any `Trace`. Its first rows teach the gateway,
            and as many later ones are timed. Without times, arrivals are drawn for each seed.
        model: By default the first that the server lists.
        requests: The most that are timed in a run.
        max_tokens: For a prompt whose row has none. A trace without prompts is held to its
            recorded lengths.
        slots: That the server runs at once. By default it is asked.
        hardware: For the forecast. By default it is fitted to the first requests' times.
        checkpoint: A file for the finished passes, from which a run that was cut off goes on.
    """
    require_extra("serve")
    import aiohttp

    from stanchion.common.proxy import base_of
    from stanchion.serve.scheduling._live import Client, new_session
    from stanchion.serve.scheduling._upstreams import told_slots

    url, share = base_of(server), check_number("load", load, "(0, inf)")
    known, count = hardware and Hardware.load(hardware), check_integer("seeds", seeds, 2)
    Scheduler(guard_seconds=guard_seconds)  # checks it
    bodies, times = _read(Path(trace), check_integer("requests", requests, 2), max_tokens)

    async def run() -> Replay:
        async with new_session(os.environ.get(api_key_variable, "").strip()) as session:
            client, width = Client(session, url), slots or await told_slots(session, url)
            if width is None:
                raise ValueError(f"slots must be given, since {url} does not tell them")
            name, width = model or await client.first_model(), check_integer("slots", width, 1)
            identity = {
                "server": url,
                "model": name,
                "number of slots": width,
                "set of requests": digest([bodies, times]),
                "load": share,
                "guard": digest(guard_seconds and float(guard_seconds)),
            }
            named = [body | {"model": name} for body in bodies]
            with kept_passes(checkpoint, identity) as passes:
                await client.skip_cache(name)
                race = _Race(client, passes, named, width, guard_seconds)
                return await race.run(times, share, count, known or None, progress)

    try:
        return asyncio.run(run())
    except (aiohttp.ClientError, TimeoutError) as error:
        raise ConnectionError(f"{url} failed: {type(error).__name__}") from None


def _read(path: Path, most: int, max_tokens: int) -> tuple[list["Body"], Floats | None]:
    """As many bodies to teach as to time, and the arrivals of the latter."""
    first, times = next(read_table(path, ["prompt"], *([n] for n in TIME_COLUMNS))).fields, None
    usual_limit = check_integer("max_tokens", max_tokens, 1)

    def limit(row: Row) -> dict[str, Any]:
        own = count_of(row, "max_tokens")
        if own is not None and (own < 1 or own % 1):
            raise ValueError(f"max_tokens must be a whole number above 0, got {own:g}")
        return {"max_tokens": int(own or usual_limit)}

    def request(row: Row) -> tuple[str, dict[str, Any]]:
        return required(text_of, row, "prompt"), limit(row)

    if any(key_of(first, name) for name in TIME_COLUMNS):
        trace, rng = Trace.read(path), np.random.default_rng(0)
        rows = np.argsort(trace.arrivals, kind="stable")[: 2 * min(most, len(trace) // 2)]
        times = trace.arrivals[rows[len(rows) // 2 :]]
        if trace.prompts and all(trace.prompts[k] for k in rows):
            places = (f"{path}, {place}" for place, _ in read_table(path, ["prompt"]))
            limits = dict(zip(places, parse_rows("trace", path, limit, ["prompt"]), strict=True))
            asked: list[Any] = [(trace.prompts[k], limits[trace._place(k)]) for k in rows]
        else:
            sizes = zip(trace.input_tokens[rows], trace.output_tokens[rows].tolist(), strict=True)
            asked = [
                (" ".join(rng.choice(_FILLER, n)), {"max_tokens": m, "ignore_eos": True})
                for n, m in sizes
            ]
    else:
        listed = [*parse_rows("trace", path, request, ["prompt"])]
        require_no_total(path, [[options["max_tokens"] for _, options in listed]])
        rows = np.random.default_rng(0).permutation(len(listed))[: 2 * min(most, len(listed) // 2)]
        asked = [listed[k] for k in rows]
    if len(asked) < 4 or (times is not None and not np.ptp(times)):
        raise ValueError(f"{path} must have four requests or more, and not all at one time")
    usual = {"temperature": 0, "stream": True, "stream_options": {"include_usage": True}}
    return [usual | {"messages": [{"role": "user", "content": t}]} | o for t, o in asked], times


class _Race:
    def __init__(
        self,
        client: "Client",
        passes: Passes,
        bodies: list["Body"],
        slots: int,
        guard: float | None,
    ) -> None:
        self._client, self._passes, self._slots, self._guard = client, passes, slots, guard
        self._taught, self._timed = bodies[: len(bodies) // 2], bodies[len(bodies) // 2 :]
        self._history, self._is_forced = LengthPredictor(), "ignore_eos" in bodies[0]
        self._simulated = LengthPredictor()  # which learns cut lengths, as a trace has no limits

    async def run(
        self,
        times: Floats | None,
        load: float,
        seeds: int,
        hardware: Hardware | None,
        progress: bool,
    ) -> Replay:
        once, timed, count = self._passes.once, self._timed, len(self._timed)
        stages = iter(track(range(2 + seeds), "Stages", unit="stage", progress=progress))
        next(stages)
        taught = await once("taught", self._send_lessons)
        for body, answer in zip(self._taught, taught, strict=True):
            is_cut = not self._is_forced and answer.output_tokens >= body["max_tokens"]
            self._history.learn(self._features(body), answer.output_tokens, truncated=is_cut)
            self._simulated.learn(self._features(body), answer.output_tokens)
        next(stages)
        first = await once("first", partial(self._client.in_turn, timed, self._slots))
        capacity = self._slots * count / sum(answer.last_token for answer in first)
        hardware = hardware or _fitted(taught[:_ALONE], first, self._slots)
        hardware = replace(hardware, slots=self._slots)
        runs, equal = list[dict[str, Any]](), []
        for seed in range(seeds):
            rng = np.random.default_rng(seed)
            order = rng.permutation(count) if times is None else np.arange(count)
            moments = np.sort(rng.random(count)) if times is None else times
            arrivals = (moments - moments[0]) / np.ptp(moments) * (count - 1) / (load * capacity)
            bodies, before = [timed[k] for k in order], [first[k] for k in order]
            next(stages)
            send = partial(self._send_both_ways, bodies, arrivals, taught, seed)
            both = await once(f"seed {seed}", send)
            direct, through = both[:count], both[count:]
            equal += [_share_equal(direct, others) for others in (through, before)]
            ttlts = [[answer.last_token for answer in found] for found in (direct, through)]
            ttlts += self._forecast(bodies, arrivals, before, hardware)
            runs += [
                {
                    "seed": seed,
                    "way": way,
                    "mean_ttlt": np.mean(t),
                    "p99_ttlt": np.quantile(t, 0.99),
                }
                for way, t in zip(WAYS, ttlts, strict=True)
            ]
        next(stages, None)
        means, tails = (
            np.reshape([r[k] for r in runs], (seeds, -1)).T for k in ("mean_ttlt", "p99_ttlt")
        )
        ratios = 1 - means[1] / means[0], tails[1] / tails[0], *(1 - means[3:] / means[2])
        saved, p99_ratio, forecast, oracle = map(mean_of_runs, ratios)
        same, usual = np.reshape(equal, (-1, 2)).mean(0).tolist()
        sizes = capacity, self._slots, count
        return Replay(runs, saved, p99_ratio, forecast, same, usual, *sizes, oracle)

    async def _send_lessons(self) -> list[Answer]:
        alone = await self._client.in_turn(self._taught[:_ALONE], 1)
        return alone + await self._client.in_turn(self._taught[_ALONE:], self._slots)

    async def _send_both_ways(
        self, bodies: Sequence["Body"], arrivals: Floats, taught: Sequence[Answer], seed: int
    ) -> list[Answer]:
        """The direct answers, and then the gateway's. Only passes in a row can be compared."""
        scheduler = Scheduler(guard_seconds=self._guard)
        for answer in taught:
            scheduler._guard.observe(answer.last_token)
        direct = partial(self._client.at_times, bodies, arrivals)
        through = partial(
            self._client.through_gateway, bodies, arrivals, self._slots, self._history, scheduler
        )
        found = {send: await send() for send in [direct, through][:: -1 if seed % 2 else 1]}
        return found[direct] + found[through]

    def _features(self, body: "Body") -> Any:
        demand = demand_of(body)
        limit = None if self._is_forced else demand.max_tokens
        return self._history.features(
            demand.prompt, input_tokens=demand.input_tokens, max_tokens=limit
        )

    def _forecast(
        self,
        bodies: Sequence["Body"],
        arrivals: Floats,
        known: Sequence[Answer],
        hardware: Hardware,
    ) -> list[Any]:
        """From the lengths of the first run alone."""
        trace = _as_trace(known, arrivals, [*map(self._features, bodies)])
        run = partial(simulate, trace, hardware, eviction="recompute", guard_seconds=self._guard)
        ours = run(predictor=copy.deepcopy(self._simulated))
        return [run(policy="fcfs").ttlt, ours.ttlt, run(policy="oracle").ttlt]


def _share_equal(answers: Sequence[Answer], others: Sequence[Answer]) -> float:
    return fmean(a.text_hash == b.text_hash for a, b in zip(answers, others, strict=True))


def _as_trace(answers: Sequence[Answer], arrivals: Floats, prompts: Any = None) -> Trace:
    inputs, outputs = np.transpose([(a.input_tokens, a.output_tokens) for a in answers])
    return Trace(arrivals, inputs, outputs, prompts=prompts)


def _fitted(alone: Sequence[Answer], busy: Sequence[Answer], slots: int) -> Hardware:
    """Steps as on the idle server, and dearer by the batch until the busy one's pace is met."""
    waits, ends, read, written = np.sum([answer[:4] for answer in alone], 0)
    step, prefill = max((ends - waits) / max(written - len(alone), 1), 1e-6), waits / read
    trace, seconds = _as_trace(busy, np.zeros(len(busy))), sum(a.last_token for a in busy) / slots

    def with_slope(share: float) -> Hardware:
        """Past 1, a batch is slower than its requests in turn."""
        terms = max(1 - share, 0) * step, share * step, 0, prefill, 0, 0, 0
        return Hardware(step=terms, kv_tokens=MAX_TOKENS, slots=slots, step_tokens=max(slots, 2048))

    def miss(share: float) -> float:
        return abs(
            len(busy) / simulate(trace, with_slope(share), policy="fcfs").requests_per_second
            - seconds
        )

    return with_slope(optimize.minimize_scalar(miss, bounds=(0, 3)).x)
