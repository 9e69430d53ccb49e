"""Requests to a real server, at set times, straight or through a gateway of this process."""

import asyncio
import copy
import json
import secrets
import time
from collections.abc import Sequence
from typing import Any

import aiohttp
import numpy as np

from stanchion._arrays import Floats
from stanchion.common.events import DONE, Splitter, data_of
from stanchion.common.files.stored import digest
from stanchion.common.proxy import Limits
from stanchion.serve.scheduling._gateway import Gateway
from stanchion.serve.scheduling._histories import Histories
from stanchion.serve.scheduling._passes import Answer
from stanchion.serve.scheduling._predictor import LengthPredictor
from stanchion.serve.scheduling._replies import Tally
from stanchion.serve.scheduling._requests import as_list, count_in, field_of
from stanchion.serve.scheduling._scheduler import Scheduler
from stanchion.serve.scheduling._upstreams import Upstreams

Body = dict[str, Any]
_SILENT_SECONDS = 3600


class Client:
    def __init__(self, session: aiohttp.ClientSession, url: str) -> None:
        self._session, self._url, self._skips_cache = session, url, False

    async def first_model(self) -> str:
        async with self._session.get(f"{self._url}/v1/models", allow_redirects=False) as reply:
            listed = field_of(await reply.json(content_type=None), "data") if reply.ok else None
        if not isinstance(name := field_of(next(iter(as_list(listed)), None), "id"), str):
            raise ValueError(f"{self._url} lists no model (status {reply.status}); name one")
        return name

    async def skip_cache(self, model: str) -> None:
        """A server that kept the prompts of one pass would serve the next faster than it was
        measured to. Some servers refuse the fields that prevent this."""
        body = {"model": model, "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
        url, body = f"{self._url}/v1/chat/completions", body | _cache_fields()
        async with self._session.post(url, json=body, allow_redirects=False) as reply:
            self._skips_cache = reply.status not in (400, 422)

    def _for_one_pass(self, bodies: Sequence[Body]) -> list[Body]:
        fields = _cache_fields() if self._skips_cache else {}
        return [body | fields for body in bodies]

    async def in_turn(self, bodies: Sequence[Body], at_once: int) -> list[Answer]:
        """Each is timed from when it is sent."""
        room = asyncio.Semaphore(at_once)

        async def ask(body: Body) -> Answer:
            async with room:
                return await self._ask(body, time.monotonic())

        return await asyncio.gather(*map(ask, self._for_one_pass(bodies)))

    async def at_times(self, bodies: Sequence[Body], arrivals: Floats) -> list[Answer]:
        async def ask(body: Body, due: float) -> Answer:
            await asyncio.sleep(due - time.monotonic())
            return await self._ask(body, due)

        bodies = self._for_one_pass(bodies)
        return await asyncio.gather(*map(ask, bodies, (time.monotonic() + arrivals).tolist()))

    async def through_gateway(
        self,
        bodies: Sequence[Body],
        arrivals: Floats,
        slots: int,
        history: LengthPredictor,
        scheduler: Scheduler,
    ) -> list[Answer]:
        """The history is left as it was."""
        limits = Limits(
            upstream=self._url,
            max_queue=len(bodies),
            max_body_bytes=2**26,
            timeout=_SILENT_SECONDS,
            drain_seconds=0,
        )
        gateway = Gateway(
            limits, Upstreams([self._url], slots), Histories(copy.deepcopy(history)), scheduler
        )
        gateway.reads_limits = "ignore_eos" not in bodies[0]  # or it would know every length
        async with gateway.listening("127.0.0.1", 0) as url:
            client = Client(self._session, url.removesuffix("/v1"))
            return await client.at_times(self._for_one_pass(bodies), arrivals)

    async def _ask(self, body: Body, arrival: float) -> Answer:
        tally, splitter, texts, first, read = Tally(), Splitter(), list[str](), np.inf, None
        url = f"{self._url}/v1/chat/completions"
        async with self._session.post(url, json=body, allow_redirects=False) as reply:
            if reply.status != 200:
                raise ValueError(f"{url} answered {reply.status}: {(await reply.text())[:300]}")
            async for piece in reply.content.iter_any():
                for event in splitter.feed(piece):
                    tally.read_event(event)
                    chunk = (
                        json.loads(data) if (data := data_of(event)) not in (b"", DONE) else None
                    )
                    choice = next(iter(as_list(field_of(chunk, "choices"))), None)
                    texts.append(str(field_of(choice, "delta", "content") or ""))
                    first = min(first, time.monotonic()) if choice else first
                    read = count_in(chunk, "usage", "prompt_tokens") or read
        if not tally.has_ended or np.isinf(first):
            raise ValueError(f"{url} did not stream a whole answer")
        read = read or 1 + len(body["messages"][0]["content"]) // 4
        written, text_hash = (tally.outcome() or [1])[0], int(digest("".join(texts), 12), 16)
        return Answer(first - arrival, time.monotonic() - arrival, read, written, text_hash)


def _cache_fields() -> Body:
    """The first is llama.cpp's, and the second vLLM's and SGLang's."""
    return {"cache_prompt": False, "cache_salt": secrets.token_hex(16)}


def new_session(key: str) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        headers={"Authorization": f"Bearer {key}"} if key else None,
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        timeout=aiohttp.ClientTimeout(connect=10, sock_read=_SILENT_SECONDS),
    )
