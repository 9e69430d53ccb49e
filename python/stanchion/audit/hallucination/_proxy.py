"""A guard before an OpenAI-compatible server."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Mapping
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import aiohttp
import prometheus_client as prometheus
from aiohttp import web

from stanchion.audit.hallucination import _litellm, _replies
from stanchion.audit.hallucination._guard import Check, Drawing, Guard
from stanchion.audit.hallucination._replies import UNREADABLE, Body, Stream
from stanchion.audit.hallucination._telemetry import in_the_trace_of
from stanchion.common import relaying
from stanchion.common.events import Splitter
from stanchion.common.lm.server import ChatServer
from stanchion.common.proxy import Limits, Proxy
from stanchion.common.relaying import RefusalError

_SECONDS = (0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100)
_LIMITS_OF_LENGTH = ("max_completion_tokens", "max_tokens")
_SHAPE_A_SAMPLE = ("reasoning_effort", "chat_template_kwargs")


class GuardProxy(Proxy):
    def __init__(self, limits: Limits, guard: Guard, samples: int | None, blocks: bool) -> None:
        super().__init__(limits)
        self._guard, self._blocks, self._calls = guard, blocks, _litellm.Calls()
        self._samples = guard._drawing[1].samples if samples is None else samples
        self._server_of = lru_cache(maxsize=32)(self._new_server)
        own, tenths = self.in_metrics, [k / 10 for k in range(1, 10)]
        self._verdicts = prometheus.Counter("verdicts", "On answers.", ["verdict"], **own)
        self._seconds = prometheus.Histogram("check_seconds", "To judge.", buckets=_SECONDS, **own)
        self._risks = prometheus.Histogram("risk", "Of judged answers.", buckets=tenths, **own)
        prometheus.Gauge("open", "Requests.", **own).set_function(lambda: self.open)

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post("/v1/check", self.admitted(self._check)),
            web.post("/beta/litellm_basic_guardrail_api", self.admitted(self._guardrail)),
            # Servers answer chats under several prefixes.
            web.post("/{prefix:(?:.*/)?}chat/completions{end:/*}", self.admitted(self._chat)),
            web.route("*", "/{path:.*}", self.admitted(self.pass_on)),
        ]

    async def _chat(self, request: web.Request) -> web.StreamResponse:
        data, body = await self.read_object(request)
        context = None
        if "stanchion" in body:  # which the upstream might reject
            if not isinstance(own := body.pop("stanchion"), dict) or own.keys() - {"context"}:
                raise RefusalError(400, "invalid", 'stanchion must be {"context": ...}')
            context, data = own.get("context"), json.dumps(body).encode()
        judge = partial(self._judge, request, body, context)
        async with self.forwarded(request, data) as reply:
            if reply.status != 200:
                return await self.relay(request, reply, self.pieces(reply))
            if relaying.is_stream(reply):
                if not self._blocks:
                    return await self.relay(request, reply, self._annotated(reply, judge))
                return relaying.answered(reply, await self._once_judged(reply, judge))
            content = await self.whole(self.pieces(reply))
        if not (completion := _replies.parsed(content)) or not completion.get("choices"):
            self._verdicts.labels("unjudged").inc()
            raise RefusalError(502, "upstream_failed", str(UNREADABLE.error))
        choices = completion["choices"]
        checks = await judge({k: choice.get("message") for k, choice in enumerate(choices)})
        for k in (withheld := self._withheld(checks)):
            choices[k] = _replies.withheld_choice(choices[k].get("index", k), "message")
        if withheld:  # other fields may repeat the text, as llama.cpp's `__verbose` does
            completion = {k: v for k, v in completion.items() if k in _replies.STANDARD}
        completion["stanchion"] = _replies.verdict_of(checks, withheld)
        return relaying.answered(reply, json.dumps(completion).encode())

    async def _read(self, reply: aiohttp.ClientResponse, stream: Stream) -> AsyncIterator[bytes]:
        size = 0
        async for events in self.events(reply):
            if (size := size + sum(map(len, events))) > relaying.MAX_REPLY_BYTES:
                raise relaying.too_long()
            yield b"".join(map(stream.read, events))
            if stream.is_done:
                break
        if not (stream.has_ended or stream.has_failed):
            raise relaying.broken_off()

    async def _annotated(self, reply: aiohttp.ClientResponse, judge: Any) -> AsyncIterator[bytes]:
        async for piece in self._read(reply, stream := Stream()):
            yield piece
        if not stream.has_failed:
            checks = await judge({} if stream.is_unreadable else stream.messages())
            yield stream.ending(_replies.verdict_of(checks))

    async def _once_judged(self, reply: aiohttp.ClientResponse, judge: Any) -> bytes:
        content = await self.whole(self._read(reply, stream := Stream()))
        if stream.has_failed or stream.is_unreadable:
            raise relaying.broken_off()
        checks = await judge(stream.messages())
        if withheld := self._withheld(checks):
            content = b"".join(_replies.without(Splitter().feed(content), withheld))
        return content + stream.ending(_replies.verdict_of(checks, withheld), withheld)

    def _withheld(self, checks: Mapping[int, Check]) -> list[int]:
        return [k for k, check in checks.items() if self._blocks and check.flagged]

    async def _check(self, request: web.Request) -> web.Response:
        _, body = await self.read_object(request)
        body["messages"] = body.get("messages") or body.get("question")
        if not isinstance(body["messages"], str | list) or body.get("response") is None:
            raise RefusalError(
                400, "invalid", "the body needs a response, and messages or a question"
            )
        checks = await self._judge(request, body, body.get("context"), {0: body["response"]})
        return web.json_response(_replies.verdict_of(checks))

    async def _guardrail(self, request: web.Request) -> web.Response:
        _, body = await self.read_object(request)
        if (exchange := self._calls.exchange_of(body)) is None:
            return web.json_response({"action": "NONE"})
        if exchange.messages is None:
            self._verdicts.labels("unjudged").inc()
            return web.json_response(_litellm.action_on([_litellm.UNSEEN]))
        asked = {"messages": exchange.messages, "model": body.get("model")}
        checks = await self._judge(
            request, asked, exchange.context, dict(enumerate(exchange.replies))
        )
        return web.json_response(_litellm.action_on(checks.values()))

    async def _judge(
        self, request: web.Request, body: Body, context: Any, replies: Mapping[int, Any]
    ) -> dict[int, Check]:
        drawing, started = self._drawing(request, body), time.monotonic()
        judge = partial(self._guard._acheck, body.get("messages"), context=context, drawing=drawing)
        with in_the_trace_of(request.headers):
            found = await asyncio.gather(*map(judge, replies.values()))
        self._seconds.observe(time.monotonic() - started)
        checks = dict(zip(replies, found, strict=True)) or {0: UNREADABLE}
        for check in checks.values():
            verdict = "unjudged" if check.error else "flagged" if check.flagged else "passed"
            self._verdicts.labels(verdict).inc()
            if check.risk is not None:
                self._risks.observe(check.risk)
        return checks

    def _drawing(self, request: web.Request, body: Body) -> Drawing:
        """From the client's model, with the client's key and limit."""
        sampling, headers = self._guard._drawing[1], request.headers
        if not self._samples:
            return None, sampling
        limits = (body.get(name) for name in _LIMITS_OF_LENGTH)
        most = next((n for n in limits if type(n) is int and n > 0), sampling.max_tokens)
        key = headers.get("Authorization", " ").partition(" ")[2] or headers.get("api-key", "")
        fields = {name: body[name] for name in _SHAPE_A_SAMPLE if name in body}
        server = self._server_of(str(body.get("model") or ""), key, json.dumps(fields))
        return server, replace(sampling, samples=self._samples, max_tokens=most)

    def _new_server(self, model: str, key: str, fields: str) -> ChatServer:
        url, extra = f"{self.upstream}/v1", json.loads(fields) | ({} if model else {"model": None})
        server = ChatServer(url, model, concurrency=64, retries=1, extra_body=extra)
        server._key = key
        return server
