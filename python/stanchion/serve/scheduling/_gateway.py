"""An OpenAI-compatible proxy that holds requests, and releases them in the scheduler's order."""

import asyncio
import itertools
import json
import signal
import time
from collections.abc import Callable, Mapping, Sized
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

import aiohttp
import prometheus_client as prometheus
from aiohttp import web
from yarl import URL

from stanchion._options import check_integer, check_number
from stanchion.serve.scheduling._admission import Admission
from stanchion.serve.scheduling._embedders import hashed_words
from stanchion.serve.scheduling._openai import Tally, demand_of, error_body
from stanchion.serve.scheduling._scheduler import Scheduler

_SIGNS = {"vllm": 1, "sglang": -1}  # SGLang serves the highest first
# These describe one connection or one encoding of the body, and so are not passed on.
_OWN_HEADERS = {
    *("connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade", "expect"),
    *("host", "content-length", "content-encoding", "accept-encoding", "proxy-authorization"),
}
_SECONDS_BETWEEN_SAVES = 300
_SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000)


@dataclass(frozen=True, kw_only=True)
class Settings:
    upstream: str
    slots: int
    max_queue: int
    max_body_bytes: int
    timeout: float
    drain_seconds: float
    priority: Literal["vllm", "sglang"] | None

    def __post_init__(self) -> None:
        url = URL(self.upstream)
        if url.scheme not in ("http", "https") or not url.host or "@" in url.authority or url.query:
            # It is not repeated, because it may hold a password.
            raise ValueError("upstream must be such as http://127.0.0.1:8000, with no credentials")
        check_integer("slots", self.slots, 1)
        check_integer("max_queue", self.max_queue, 0)
        check_integer("max_body_bytes", self.max_body_bytes, 1)
        check_number("timeout", self.timeout, "(0, inf)")
        check_number("drain_seconds", self.drain_seconds, "[0, inf)")


async def serve(
    scheduler: Scheduler,
    settings: Settings,
    host: str,
    port: int,
    *,
    ready: Callable[[str], None],
    save: Callable[[], None],
) -> None:
    """Until a signal to stop; then it finishes the requests that it has accepted."""
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with aiohttp.ClientSession(
        # A kept connection may be closed just as it is reused, and a POST cannot be sent twice.
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
        timeout=aiohttp.ClientTimeout(connect=min(10, settings.timeout)),
        cookie_jar=aiohttp.DummyCookieJar(),  # one client's cookies are not another's
    ) as session:
        gateway = _Gateway(scheduler, settings, session)
        runner = web.AppRunner(
            gateway.application(), handler_cancellation=True, access_log=None, shutdown_timeout=1
        )
        await runner.setup()
        try:
            await web.TCPSite(runner, host, port).start()
            ready(str(URL.build(scheme="http", host=host, port=runner.addresses[0][1], path="/v1")))
            while not stop.is_set():
                with suppress(TimeoutError):
                    await asyncio.wait_for(stop.wait(), _SECONDS_BETWEEN_SAVES)
                with suppress(OSError):  # a full disk must not stop the traffic
                    save()
            stop.clear()
            await gateway.drain(stop)
        finally:
            await runner.cleanup()


class _Gateway:
    def __init__(
        self, scheduler: Scheduler, settings: Settings, session: aiohttp.ClientSession
    ) -> None:
        self._scheduler, self._settings, self._session = scheduler, settings, session
        self._upstream = settings.upstream.rstrip("/").removesuffix("/v1")
        self._admission, self._numbers = Admission(scheduler, settings.slots), itertools.count()
        self._open, self._is_draining = 0, False
        self._registry = prometheus.CollectorRegistry()
        shared: dict[str, Any] = {"namespace": "stanchion", "registry": self._registry}
        self._outcomes = prometheus.Counter("requests", "By how they ended.", ["outcome"], **shared)
        self._waits = prometheus.Histogram("wait_seconds", "Queued.", buckets=_SECONDS, **shared)
        self._totals = prometheus.Histogram(
            "ttlt_seconds", "To the end.", buckets=_SECONDS, **shared
        )
        gauges: list[tuple[str, str, Sized]] = [
            ("waiting", "Requests in the queue.", self._admission.waiting),
            ("running", "Requests at the upstream.", self._admission.running),
            ("history", "Finished requests that are remembered.", scheduler.predictor),
        ]
        for name, meaning, held in gauges:
            prometheus.Gauge(name, meaning, **shared).set_function(held.__len__)

    def application(self) -> web.Application:
        application = web.Application(client_max_size=self._settings.max_body_bytes)
        application.add_routes(
            [
                web.post("/v1/chat/completions", self._complete),
                web.post("/v1/completions", self._complete),
                web.get("/v1/models", self._list_models),
                web.get("/health", self._health),
                web.get("/metrics", self._metrics),
            ]
        )
        return application

    async def drain(self, hurry: asyncio.Event) -> None:
        self._is_draining, deadline = True, time.monotonic() + self._settings.drain_seconds
        while self._open and time.monotonic() < deadline and not hurry.is_set():
            await asyncio.sleep(0.02)

    async def _health(self, _: web.Request) -> web.Response:
        status = "draining" if self._is_draining else "ok"
        counts = {"waiting": len(self._admission.waiting), "running": len(self._admission.running)}
        return web.json_response(
            {"status": status, **counts}, status=200 if status == "ok" else 503
        )

    async def _metrics(self, _: web.Request) -> web.Response:
        headers = {"Content-Type": prometheus.CONTENT_TYPE_LATEST}
        return web.Response(body=prometheus.generate_latest(self._registry), headers=headers)

    async def _list_models(self, request: web.Request) -> web.StreamResponse:
        return await self._forward(request, None, Tally())

    async def _complete(self, request: web.Request) -> web.StreamResponse:
        if self._is_draining:
            return self._refuse(503, "draining", "the gateway is shutting down")
        # Bodies that are still arriving count too, so that memory is bounded.
        if self._open >= self._settings.slots + self._settings.max_queue:
            return self._refuse(429, "queue_full", "the queue is full; try again later")
        self._open += 1
        try:
            return await self._schedule(request)
        except (asyncio.CancelledError, ConnectionError):
            self._outcomes.labels("disconnected").inc()
            raise
        finally:
            self._open -= 1

    async def _schedule(self, request: web.Request) -> web.StreamResponse:
        settings, scheduler, started = self._settings, self._scheduler, time.monotonic()
        try:
            async with asyncio.timeout(settings.timeout):
                data = await request.read()
            demand = demand_of(body := dict(**json.loads(data)))
        except web.HTTPRequestEntityTooLarge:
            return self._refuse(
                413, "too_large", f"a body may have {settings.max_body_bytes} bytes"
            )
        except TimeoutError:
            return self._refuse(408, "invalid", "the body did not arrive in time")
        except (ValueError, TypeError, RecursionError):
            return self._refuse(400, "invalid", "the body must be a JSON object")
        prompt: Any = demand.prompt
        if scheduler.predictor._embedder not in (None, hashed_words):  # a model takes a while
            prompt = await asyncio.to_thread(scheduler.predictor.embed, prompt)
        number, tally = next(self._numbers), Tally()
        scheduler.add(number, demand.input_tokens, prompt=prompt, max_tokens=demand.max_tokens)
        async with self._admission.slot(number):
            self._waits.observe(time.monotonic() - started)
            if settings.priority is not None:
                priority = _SIGNS[settings.priority] * scheduler.priority(number)
                data = json.dumps(body | {"priority": priority}).encode()
            try:
                return await self._forward(request, data, tally)
            finally:  # clients may hang up as soon as they have read the last event
                if outcome := tally.outcome():
                    scheduler.finish(number, outcome[0], truncated=outcome[1])
                    self._totals.observe(time.monotonic() - started)

    async def _forward(
        self, request: web.Request, data: bytes | None, tally: Tally
    ) -> web.StreamResponse:
        headers = _passed_on(request.headers)
        if self._settings.priority is not None:  # this header would overrule the field
            headers = [pair for pair in headers if pair[0].lower() != "x-vllm-priority"]
        try:
            async with asyncio.timeout(self._settings.timeout):
                reply = await self._session.request(
                    request.method,
                    self._upstream + request.path,
                    params=request.query,
                    data=data,
                    headers=headers,
                    allow_redirects=False,
                )
                is_stream = reply.content_type == "text/event-stream"
                content = b"" if is_stream else await reply.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            return self._refuse(*_failure(error))
        async with reply:
            if is_stream:
                return await self._relay(request, reply, tally)
        tally.read(content)
        self._outcomes.labels("answered" if reply.ok else "upstream_refused").inc()
        return web.Response(body=content, status=reply.status, headers=_passed_on(reply.headers))

    async def _relay(
        self, request: web.Request, reply: aiohttp.ClientResponse, tally: Tally
    ) -> web.StreamResponse:
        response = web.StreamResponse(status=reply.status, headers=_passed_on(reply.headers))
        await response.prepare(request)
        outcome, is_over = "answered", False
        while outcome == "answered" and not is_over:
            try:
                async with asyncio.timeout(self._settings.timeout):
                    data = await reply.content.readany()
                is_over = not data
                if is_over:  # the last event may lack its empty line
                    data = b"\n\n" if tally.partial else b""
                data = tally.read_stream(data)
                if is_over and not tally.has_ended:
                    raise aiohttp.ServerDisconnectedError
            except (aiohttp.ClientError, TimeoutError) as error:
                _, outcome, message = _failure(error)
                data = b"data: %s\n\n" % json.dumps(error_body(message, outcome)).encode()
            try:
                async with asyncio.timeout(self._settings.timeout):
                    await response.write(data)
            except (ConnectionError, TimeoutError):  # the client has left, or stopped reading
                outcome = "disconnected"
                if request.transport is not None:
                    request.transport.abort()
        self._outcomes.labels(outcome).inc()
        return response

    def _refuse(self, status: int, kind: str, message: str) -> web.Response:
        self._outcomes.labels(kind).inc()
        headers = {"Retry-After": "1"} if status in (429, 503) else None
        return web.json_response(error_body(message, kind), status=status, headers=headers)


def _passed_on(headers: Mapping[str, str]) -> list[tuple[str, str]]:
    return [(name, value) for name, value in headers.items() if name.lower() not in _OWN_HEADERS]


def _failure(error: Exception) -> tuple[int, str, str]:
    if isinstance(error, TimeoutError):
        return 504, "upstream_stalled", "the upstream sent nothing for too long"
    return 502, "upstream_failed", f"the upstream failed: {type(error).__name__}"
