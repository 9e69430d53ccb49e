"""HTTP to one route: kept-alive connections, a limit on requests in flight, and retries."""

import asyncio
import json
import os
import random
import threading
import time
import weakref
from collections.abc import Coroutine, Mapping
from concurrent.futures import Future
from contextlib import suppress
from email.utils import parsedate_to_datetime
from functools import cache
from typing import Any, TypeVar

import httpx

from stanchion.common.lm.messages import NoReplyError

Result = TypeVar("Result")

_RETRIED = (408, 409, 429, 500, 502, 503, 504, 529)
_MAY_BE_THE_REQUESTS_FAULT = (400, 403, 413, 422, 500)


class Connection:
    """All its work is done on one event loop, so its limit holds across threads and other loops."""

    def __init__(
        self,
        url: str,
        shown: str,
        key_variable: str,
        concurrency: int,
        retries: int,
        timeout: float,
        key: str | None,
    ) -> None:
        self._url, self._shown, self._key_variable = url, shown, key_variable
        self._retries, self._timeout, self._key = retries, timeout, key
        self.process, self._loop = os.getpid(), _loop_of(os.getpid())
        self.slots, self.probing = asyncio.Semaphore(concurrency), asyncio.Lock()
        self._client = httpx.AsyncClient(
            timeout=None,
            follow_redirects=True,
            limits=httpx.Limits(max_connections=None, keepalive_expiry=60),
            event_hooks={"request": [_repeat_key_for_azure]},
        )
        weakref.finalize(self, _close, self._client, self.process).atexit = False

    def submit(self, work: Coroutine[Any, Any, Result]) -> Future[Result]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    async def post(self, body: Mapping[str, Any]) -> bytes:
        """Raises NoReplyError if the request may be to blame, and else ConnectionError."""
        key = os.environ.get(self._key_variable, "").strip() if self._key is None else self._key
        if not (key.isascii() and key.isprintable()):
            raise ConnectionError(f"${self._key_variable} must be printable ASCII")
        headers = {"Content-Type": "application/json"}
        headers |= {"Authorization": f"Bearer {key}"} if key else {}
        try:
            async with asyncio.timeout(self._timeout):
                reply = await self._with_retries(json.dumps(body), headers)
        except TimeoutError:
            raise ConnectionError(f"no reply from {self._shown} in {self._timeout:g} s") from None
        if reply.is_success:
            return reply.content
        status, detail = reply.status_code, reply.text.replace(key, "[key]") if key else reply.text
        message = f"{self._shown} answered {status}: {detail[:300]}"
        if status in _MAY_BE_THE_REQUESTS_FAULT:
            raise NoReplyError(f"the server answered {status}", message, status)
        raise ConnectionError(message)

    async def _with_retries(self, content: str, headers: dict[str, str]) -> httpx.Response:
        tries, end = 0, time.monotonic() + self._timeout
        while True:
            wait = min(2 ** (tries - 1), 120) + random.uniform(0, 0.25) if tries else 0
            tries += 1
            try:
                reply = await self._client.post(self._url, content=content, headers=headers)
            except httpx.RequestError as error:
                if tries > self._retries:
                    raise ConnectionError(
                        f"no reply from {self._shown} after {tries} tries ({type(error).__name__})"
                    ) from None
            else:
                wait = _wait_asked_for(reply.headers) or wait
                is_hopeless = tries > self._retries or time.monotonic() + wait >= end
                if reply.status_code not in _RETRIED or is_hopeless:
                    return reply
            await asyncio.sleep(wait)


def _wait_asked_for(headers: Mapping[str, str]) -> float:
    for name, unit in (("retry-after-ms", 1e-3), ("retry-after", 1)):
        with suppress(KeyError, ValueError):
            return max(0.0, float(headers[name]) * unit)
    with suppress(KeyError, ValueError):
        return max(0.0, parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time())
    return 0


async def _repeat_key_for_azure(request: httpx.Request) -> None:
    """In a hook, so that a redirect to another host loses both headers together."""
    request.headers.pop("api-key", None)
    if "Authorization" in request.headers:
        request.headers["api-key"] = request.headers["Authorization"].removeprefix("Bearer ")


@cache
def _loop_of(process: int) -> asyncio.AbstractEventLoop:
    """One for each process, since a fork leaves the thread behind."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="stanchion-http", daemon=True).start()
    return loop


def _close(client: httpx.AsyncClient, process: int) -> None:
    if process == os.getpid():
        asyncio.run_coroutine_threadsafe(client.aclose(), _loop_of(process))
