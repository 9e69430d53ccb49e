"""What every proxy before an OpenAI-compatible server needs. It takes the `serve` extra."""

import asyncio
import json
import logging
import signal
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import (
    AbstractAsyncContextManager,
    asynccontextmanager,
    nullcontext,
    suppress,
)
from dataclasses import dataclass
from typing import Any

import aiohttp
import prometheus_client as prometheus
from aiohttp import web
from yarl import URL

from stanchion._options import check_integer, check_number
from stanchion.common.events import Splitter, event_of
from stanchion.common.relaying import (
    MAX_REPLY_BYTES,
    Headers,
    RefusalError,
    is_stream,
    passed_on,
    too_long,
    upstream_faults,
)

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]

HELD_BYTES = 2**28  # of all bodies and unread replies together
_MOST_UNREAD = 2**24  # bytes of one reply
_SECONDS_BETWEEN_TICKS, _SECONDS_TO_CATCH_UP = 300, 2


@dataclass(frozen=True, kw_only=True)
class Limits:
    """Beside the requests that are being served, `max_queue` may wait."""

    upstream: str
    max_queue: int
    max_body_bytes: int
    max_queue_bytes: int = HELD_BYTES
    timeout: float
    drain_seconds: float

    def __post_init__(self) -> None:
        base_of(self.upstream)
        check_integer("max_queue", self.max_queue, 0)
        check_integer("max_queue_bytes", self.max_queue_bytes, 1)
        check_integer("max_body_bytes", self.max_body_bytes, 1)
        check_number("timeout", self.timeout, "(0, inf)")
        check_number("drain_seconds", self.drain_seconds, "[0, inf)")


def base_of(upstream: str) -> str:
    """The server's root."""
    url = URL(upstream)
    if url.scheme not in ("http", "https") or not url.host or "@" in url.authority or url.query:
        # It is not repeated, because it may hold a password.
        raise ValueError("upstream must be such as http://127.0.0.1:8000, with no credentials")
    return str(url).rstrip("/").removesuffix("/v1")


class Proxy:
    """Bounded in requests and in bytes, with /health and /metrics. It logs no text and no key."""

    def __init__(self, limits: Limits) -> None:
        self.limits, self.open = limits, 0
        self.upstream = base_of(limits.upstream)
        self._is_draining, self._held = False, dict[int, int]()
        self._registry = prometheus.CollectorRegistry()
        self.in_metrics: dict[str, Any] = {"namespace": "stanchion", "registry": self._registry}
        self._outcomes = prometheus.Counter(
            "requests", "By how they ended.", ["outcome"], **self.in_metrics
        )

    @property
    def slots(self) -> int:
        """For requests that are open beside the queue."""
        return 0

    def alongside(self) -> AbstractAsyncContextManager[None]:
        """Entered once there is a `session`, and before the first request."""
        return nullcontext()

    def routes(self) -> list[web.RouteDef]:
        raise NotImplementedError

    def counts(self) -> dict[str, int]:
        """For /health."""
        return {"open": self.open}

    def tick(self) -> None:
        """Called every few minutes, and when it is told to stop."""

    async def serve(self, host: str, port: int, on_ready: Callable[[str], None] | None) -> None:
        """Until a signal to stop; then it finishes the requests that it has accepted."""
        stop = asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                asyncio.get_running_loop().add_signal_handler(number, stop.set)
        async with self.listening(host, port) as url:
            if on_ready:
                on_ready(url)
            while not stop.is_set():
                with suppress(TimeoutError):
                    await asyncio.wait_for(stop.wait(), _SECONDS_BETWEEN_TICKS)
                self.tick()
            stop.clear()  # a second signal ends the wait
            self._is_draining, end = True, time.monotonic() + self.limits.drain_seconds
            while self.open and time.monotonic() < end and not stop.is_set():
                await asyncio.sleep(0.02)

    @asynccontextmanager
    async def listening(self, host: str, port: int) -> AsyncIterator[str]:
        """Gives the base URL."""
        application = web.Application()
        application.add_routes([web.get("/health", self._health), web.get("/metrics", self._show)])
        application.add_routes(self.routes())
        runner = web.AppRunner(
            application,
            handler_cancellation=True,
            shutdown_timeout=1,
            access_log=None,
            logger=_without_details(),
        )
        async with (
            aiohttp.ClientSession(
                # A kept connection may close just as it is reused, as llama.cpp's do after a
                # stream, and no POST can be sent twice.
                connector=aiohttp.TCPConnector(limit=0, force_close=True),
                timeout=aiohttp.ClientTimeout(connect=min(10, self.limits.timeout)),
                cookie_jar=aiohttp.DummyCookieJar(),  # one client's cookies are not another's
            ) as self.session,
            self.alongside(),
        ):
            await runner.setup()
            try:
                await web.TCPSite(runner, host, port, backlog=1024).start()
                yield str(
                    URL.build(scheme="http", host=host, port=runner.addresses[0][1], path="/v1")
                )
            finally:
                await runner.cleanup()

    async def _health(self, _: web.Request) -> web.Response:
        status, word = (503, "draining") if self._is_draining else (200, "ok")
        return web.json_response({"status": word, **self.counts()}, status=status)

    async def _show(self, _: web.Request) -> web.Response:
        headers = {"Content-Type": prometheus.CONTENT_TYPE_LATEST}
        return web.Response(body=prometheus.generate_latest(self._registry), headers=headers)

    def admitted(self, handler: Handler, *, is_queued: bool = True) -> Handler:
        """The handler, behind the limits, with its refusals answered and its outcome counted."""

        async def handle(request: web.Request) -> web.StreamResponse:
            self.open += 1  # bodies that are still arriving count too
            try:
                if self._is_draining:
                    raise RefusalError(503, "draining", "the proxy is shutting down")
                if is_queued and self.open > self.slots + self.limits.max_queue:
                    raise _full()
                response = await handler(request)
                if response.prepared:
                    await self._flush(request)
            except RefusalError as refusal:
                self._outcomes.labels(refusal.kind).inc()
                headers = {"Retry-After": "1"} if refusal.status in (429, 503) else None
                return web.json_response(refusal.body, status=refusal.status, headers=headers)
            except (asyncio.CancelledError, ConnectionError):
                self._outcomes.labels("disconnected").inc()
                raise
            finally:
                self.open -= 1
                self._held.pop(id(request), None)
            if not response.prepared:  # `relay` counts its own
                self._outcomes.labels(_outcome_of(response.status)).inc()
            return response

        return handle

    def _holds_too_much(self) -> bool:
        return sum(self._held.values()) > max(
            self.limits.max_body_bytes, self.limits.max_queue_bytes
        )

    async def _flush(self, request: web.Request) -> None:
        """Waits for a slow reader, who by now holds nothing at the upstream."""
        try:
            await asyncio.wait_for(request.writer.drain(), self.limits.timeout)
        except (TimeoutError, ConnectionError):
            if request.transport is not None:
                request.transport.abort()

    async def read(self, request: web.Request) -> bytes:
        most, pieces, size = self.limits.max_body_bytes, [], 0
        try:
            async with asyncio.timeout(self.limits.timeout):
                async for piece in request.content.iter_any():
                    pieces.append(piece)
                    self._held[id(request)] = size = size + len(piece)
                    if size > most:
                        raise RefusalError(413, "too_large", f"a body may have {most} bytes")
                    if self._holds_too_much():
                        raise _full()
        except TimeoutError:
            raise RefusalError(408, "invalid", "the body did not arrive in time") from None
        except web.RequestPayloadError:
            raise RefusalError(400, "invalid", "the body cannot be decoded") from None
        return b"".join(pieces)

    async def read_object(self, request: web.Request) -> tuple[bytes, dict[str, Any]]:
        data = await self.read(request)
        with suppress(ValueError, RecursionError):
            if isinstance(body := json.loads(data), dict):
                return data, body
        raise RefusalError(400, "invalid", "the body must be a JSON object")

    @asynccontextmanager
    async def forwarded(
        self,
        request: web.Request,
        data: bytes,
        headers: Headers | None = None,
        upstream: str | None = None,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """The upstream's reply, once its headers have come."""
        with upstream_faults():
            async with asyncio.timeout(self.limits.timeout):
                reply = await self.session.request(
                    request.method,
                    URL((upstream or self.upstream) + request.rel_url.raw_path_qs, encoded=True),
                    data=data or None,
                    headers=passed_on(request.headers) if headers is None else headers,
                    allow_redirects=False,
                )
        async with reply:
            yield reply

    async def pieces(self, reply: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
        """As they come. The last is empty."""
        while True:
            with upstream_faults():
                async with asyncio.timeout(self.limits.timeout):
                    piece = await reply.content.readany()
            yield piece
            if not piece:
                return

    async def events(self, reply: aiohttp.ClientResponse) -> AsyncIterator[list[bytes]]:
        splitter = Splitter()
        async for piece in self.pieces(reply):
            yield splitter.feed(piece)

    async def whole(self, pieces: AsyncIterator[bytes]) -> bytes:
        content = bytearray()
        async for piece in pieces:
            content += piece
            if len(content) > MAX_REPLY_BYTES:
                raise too_long()
        return bytes(content)

    async def relay(
        self, request: web.Request, reply: aiohttp.ClientResponse, pieces: AsyncIterator[bytes]
    ) -> web.StreamResponse:
        """Sends the headers, and then each piece as it comes, however slow the reader."""
        response = web.StreamResponse(status=reply.status, headers=passed_on(reply.headers))
        await response.prepare(request)

        writer: Any = request.writer
        body = self._held.get(id(request), 0)

        async def write(data: bytes) -> None:
            await writer.write(data, drain=False)
            unread = request.transport.get_write_buffer_size() if request.transport else 0
            self._held[id(request)] = body + unread
            if unread > _MOST_UNREAD or (unread > 2**16 and self._holds_too_much()):
                await asyncio.wait_for(writer.drain(), _SECONDS_TO_CATCH_UP)

        outcome = _outcome_of(reply.status)
        try:
            try:
                async for piece in pieces:
                    await write(piece)
            except RefusalError as refusal:
                outcome = refusal.kind
                if not is_stream(reply):  # which has no way to tell of an error
                    raise
                # These two APIs' clients read only events that have a name.
                is_named = request.path.rstrip("/").endswith(("/messages", "/responses"))
                named = b"event: error\n" + event_of({"type": "error"} | refusal.body)
                await write(named if is_named else event_of(refusal.body))
        except (ConnectionError, TimeoutError, RefusalError) as error:
            outcome = outcome if isinstance(error, RefusalError) else "disconnected"
            if request.transport is not None:
                request.transport.abort()
        self._outcomes.labels(outcome).inc()
        return response

    async def pass_on(self, request: web.Request) -> web.StreamResponse:
        async with self.forwarded(request, await self.read(request)) as reply:
            return await self.relay(request, reply, self.pieces(reply))


def _full() -> RefusalError:
    return RefusalError(429, "queue_full", "the queue is full; try again later")


def _outcome_of(status: int) -> str:
    return "answered" if status < 400 else "upstream_refused"


def _without_details() -> logging.Logger:
    """aiohttp's errors quote the request at fault, with its key."""

    def shorten(record: logging.LogRecord) -> bool:
        if record.exc_info and record.exc_info[0]:
            record.msg, record.exc_info = f"{record.msg}: {record.exc_info[0].__name__}", None
        return True

    (logger := logging.getLogger("stanchion.proxy")).addFilter(shorten)
    return logger
