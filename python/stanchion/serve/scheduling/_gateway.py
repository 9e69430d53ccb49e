"""A proxy that holds the requests that generate, and releases them in the scheduler's order."""

import asyncio
import itertools
import json
import math
import time
from collections.abc import AsyncIterator, Callable, Sized
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Literal

import aiohttp
import prometheus_client as prometheus
from aiohttp import web

from stanchion.common.proxy import Limits, Proxy
from stanchion.common.relaying import UnreachedError, answered, broken_off, is_stream, passed_on
from stanchion.serve.scheduling._admission import Admission
from stanchion.serve.scheduling._embedders import hashed_words
from stanchion.serve.scheduling._histories import Histories
from stanchion.serve.scheduling._replies import Tally
from stanchion.serve.scheduling._requests import demand_of
from stanchion.serve.scheduling._scheduler import Scheduler
from stanchion.serve.scheduling._upstreams import Upstream, Upstreams

# Under any prefix. The first four are known to mark the end of a stream.
_STANDARD = ("completions", "responses", "v1/messages", "completion")
_GENERATING = "|".join([*_STANDARD, "generate", "api/chat", "infill"])
_SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000)
_LEVELS = 40  # of SGLang's priorities, for each of which it keeps a series of metrics
_MOST_HOMES = 100_000


@dataclass
class _Job:
    """Its body is held as bytes alone, since a parsed one takes several times their room."""

    number: int
    data: bytes
    model: str
    tally: Tally
    home: Upstream | None
    arrival: float


class Gateway(Proxy):
    def __init__(
        self,
        limits: Limits,
        upstreams: Upstreams,
        histories: Histories,
        scheduler: Scheduler,
        priority: Literal["vllm", "sglang"] | None = None,
        save: Callable[[], None] = lambda: None,
    ) -> None:
        super().__init__(limits)
        self._upstreams, self._histories, self._scheduler = upstreams, histories, scheduler
        self._priority, self._save, self.reads_limits = priority, save, True
        self._admission, self._numbers = Admission(scheduler, upstreams), itertools.count()
        self._homes: dict[str, Upstream] = {}  # of the responses that upstreams have stored
        self._levels: dict[int, int] = {}  # of the requests that SGLang may not have begun
        timed = {"buckets": _SECONDS, **self.in_metrics}
        self._waits = prometheus.Histogram("wait_seconds", "Queued.", **timed)
        self._totals = prometheus.Histogram("ttlt_seconds", "To the end.", **timed)
        gauges: list[tuple[str, str, Sized]] = [
            ("waiting", "Requests in the queue.", self._admission.waiting),
            ("running", "Requests at the upstreams.", self._admission.running),
            ("history", "Finished requests that are remembered.", histories),
        ]
        for name, meaning, held in gauges:
            prometheus.Gauge(name, meaning, **self.in_metrics).set_function(held.__len__)

    @property
    def slots(self) -> int:
        return self._upstreams.slots

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post(
                f"/{{prefix:(?:.*/)?}}{{route:{_GENERATING}}}{{end:/*}}",
                self.admitted(self._schedule),
            ),
            web.route("*", "/{path:.*}", self.admitted(self._pass_on, is_queued=False)),
        ]

    def counts(self) -> dict[str, int]:
        return {
            "waiting": len(self._admission.waiting),
            "running": len(self._admission.running),
            "slots": self.slots,
            "upstreams_up": sum(each.is_up for each in self._upstreams.all),
        }

    def tick(self) -> None:
        with suppress(OSError):  # a full disk must not stop the traffic
            self._save()

    @asynccontextmanager
    async def alongside(self) -> AsyncIterator[None]:
        await self._upstreams.probe(self.session)
        task = asyncio.create_task(self._upstreams.watch(self.session, self._admission.release))
        try:
            yield
        finally:
            task.cancel()

    async def _pass_on(self, request: web.Request) -> web.StreamResponse:
        data = await self.read(request)
        home = next(filter(None, map(self._homes.get, request.path.split("/"))), None)
        for tries_left in reversed(range(len(self._upstreams.all))):
            upstream = home or self._upstreams.least_loaded()
            try:
                async with self.forwarded(request, data, upstream=upstream.url) as reply:
                    return await self.relay(request, reply, self.pieces(reply))
            except UnreachedError:
                upstream.is_up = False
                if not tries_left:
                    raise
        raise AssertionError

    async def _schedule(self, request: web.Request) -> web.StreamResponse:
        job = await self._enter(request)
        try:
            for tries_left in reversed(range(len(self._upstreams.all))):
                async with self._admission.slot(job.number, job.home) as upstream:
                    try:
                        return await self._serve(request, job, upstream)
                    except UnreachedError:  # so nothing was sent, and another may have it
                        upstream.is_up = False
                        if not tries_left:
                            raise
            raise AssertionError
        finally:
            self._scheduler.cancel(job.number)

    async def _enter(self, request: web.Request) -> _Job:
        arrival, (data, body) = time.monotonic(), await self.read_object(request)
        demand, model = demand_of(body), str(body.get("model") or "")[:1024]
        predictor, limit = (
            self._histories.predicting(model),
            demand.max_tokens if self.reads_limits else None,
        )
        read = partial(
            predictor.features,
            demand.prompt,
            system=demand.system,
            input_tokens=demand.input_tokens,
            max_tokens=limit,
        )
        is_quick = predictor._embedder in (None, hashed_words)
        features = read() if is_quick else await asyncio.to_thread(read)
        self._scheduler._enter(
            number := next(self._numbers), demand.input_tokens, limit, features, predictor
        )
        home = self._homes.get(str(body.get("previous_response_id")))
        return _Job(number, data, model, Tally(demand.answers), home, arrival)

    async def _serve(
        self, request: web.Request, job: _Job, upstream: Upstream
    ) -> web.StreamResponse:
        self._waits.observe((started := time.monotonic()) - job.arrival)
        data, headers, tally = job.data, passed_on(request.headers), job.tally
        if self._priority is not None:
            data = json.dumps(json.loads(data) | {"priority": self._priority_of(job)}).encode()
            # This header would overrule the field.
            headers = [pair for pair in headers if pair[0].lower() != "x-vllm-priority"]
        try:
            async with self.forwarded(request, data, headers, upstream.url) as reply:
                if is_stream(reply):
                    must_end = request.match_info["route"] in _STANDARD
                    return await self.relay(request, reply, self._events(reply, job, must_end))
                if reply.content_type == "application/x-ndjson":
                    return await self.relay(request, reply, self._lines(reply, tally))
                tally.read(content := await self.whole(self.pieces(reply)))
                return answered(reply, content)
        finally:  # clients may hang up as soon as they have read the last event
            self._levels.pop(job.number, None)
            if tally.response_id and len(self._upstreams.all) > 1:
                self._homes[tally.response_id] = upstream
                if len(self._homes) > _MOST_HOMES:
                    del self._homes[next(iter(self._homes))]
            if outcome := tally.outcome():
                self._scheduler._find(job.number).predictor = self._histories.learning(job.model)
                now = time.monotonic()
                self._scheduler.finish(
                    job.number, outcome[0], truncated=outcome[1], seconds=now - started
                )
                self._totals.observe(now - job.arrival)

    def _priority_of(self, job: _Job) -> int:
        """SGLang's has no clock in it, so against starving it passes no request that is overdue."""
        if self._priority == "vllm":
            return self._scheduler.priority(job.number)
        own = self._scheduler._find(job.number)
        size = min(round((own.key - own.lateness) / math.log(2)), _LEVELS)
        ahead = (v for k, v in self._levels.items() if self._scheduler.rank(k)[0] < own.key)
        self._levels[job.number] = level = max([size, *ahead])
        return _LEVELS - level  # it serves the highest first

    async def _events(
        self, reply: aiohttp.ClientResponse, job: _Job, must_end: bool
    ) -> AsyncIterator[bytes]:
        async for events in self.events(reply):
            self._levels.pop(job.number, None)
            for event in events:
                job.tally.read_event(event)
            yield b"".join(events)
        if must_end and not job.tally.has_ended:
            raise broken_off()

    async def _lines(self, reply: aiohttp.ClientResponse, tally: Tally) -> AsyncIterator[bytes]:
        """The last one has the length."""
        tail = b""
        async for piece in self.pieces(reply):
            tail = (tail + piece)[-(2**20) :].rstrip(b"\n").rpartition(b"\n")[
                2
            ] + b"\n" * piece.endswith(b"\n")
            yield piece
        tally.read(tail)
