"""An OpenAI-compatible proxy that holds requests, and releases them in the scheduler's order."""

import asyncio
import itertools
import json
import time
from collections.abc import AsyncIterator, Callable, Sized
from contextlib import suppress
from typing import Any, Literal

import aiohttp
import prometheus_client as prometheus
from aiohttp import web

from stanchion.common.proxy import Limits, Proxy, answered, broken_off, is_stream, passed_on
from stanchion.serve.scheduling._admission import Admission
from stanchion.serve.scheduling._embedders import hashed_words
from stanchion.serve.scheduling._openai import Tally, demand_of
from stanchion.serve.scheduling._scheduler import Scheduler

_SIGNS = {"vllm": 1, "sglang": -1}  # SGLang serves the highest first
_SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000)


class Gateway(Proxy):
    def __init__(
        self,
        limits: Limits,
        scheduler: Scheduler,
        priority: Literal["vllm", "sglang"] | None,
        save: Callable[[], None],
    ) -> None:
        super().__init__(limits)
        self._scheduler, self._priority, self._save = scheduler, priority, save
        self._admission, self._numbers = Admission(scheduler, limits.slots), itertools.count()
        timed = {"buckets": _SECONDS, **self.in_metrics}
        self._waits = prometheus.Histogram("wait_seconds", "Queued.", **timed)
        self._totals = prometheus.Histogram("ttlt_seconds", "To the end.", **timed)
        gauges: list[tuple[str, str, Sized]] = [
            ("waiting", "Requests in the queue.", self._admission.waiting),
            ("running", "Requests at the upstream.", self._admission.running),
            ("history", "Finished requests that are remembered.", scheduler.predictor),
        ]
        for name, meaning, held in gauges:
            prometheus.Gauge(name, meaning, **self.in_metrics).set_function(held.__len__)

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post("/v1/chat/completions", self.admitted(self._schedule)),
            web.post("/v1/completions", self.admitted(self._schedule)),
            web.get("/v1/models", self.admitted(self.pass_on, is_queued=False)),
        ]

    def counts(self) -> dict[str, int]:
        return {"waiting": len(self._admission.waiting), "running": len(self._admission.running)}

    def tick(self) -> None:
        with suppress(OSError):  # a full disk must not stop the traffic
            self._save()

    async def _schedule(self, request: web.Request) -> web.StreamResponse:
        scheduler, started = self._scheduler, time.monotonic()
        data, body = await self.read_object(request)
        demand, headers = demand_of(body), passed_on(request.headers)
        prompt: Any = demand.prompt
        if scheduler.predictor._embedder not in (None, hashed_words):  # a model takes a while
            prompt = await asyncio.to_thread(scheduler.predictor.embed, prompt)
        number, tally = next(self._numbers), Tally()
        scheduler.add(number, demand.input_tokens, prompt=prompt, max_tokens=demand.max_tokens)
        async with self._admission.slot(number):
            self._waits.observe(time.monotonic() - started)
            if self._priority is not None:
                priority = _SIGNS[self._priority] * scheduler.priority(number)
                data = json.dumps(body | {"priority": priority}).encode()
                # This header would overrule the field.
                headers = [pair for pair in headers if pair[0].lower() != "x-vllm-priority"]
            try:
                async with self.forwarded(request, data, headers) as reply:
                    if is_stream(reply):
                        return await self.relay(request, reply, self._tallied(reply, tally))
                    tally.read(content := await self.whole(self.pieces(reply)))
                    return answered(reply, content)
            finally:  # clients may hang up as soon as they have read the last event
                if outcome := tally.outcome():
                    scheduler.finish(number, outcome[0], truncated=outcome[1])
                    self._totals.observe(time.monotonic() - started)

    async def _tallied(self, reply: aiohttp.ClientResponse, tally: Tally) -> AsyncIterator[bytes]:
        async for events in self.events(reply):
            for event in events:
                tally.read_event(event)
            yield b"".join(events)
        if not tally.has_ended:
            raise broken_off()
