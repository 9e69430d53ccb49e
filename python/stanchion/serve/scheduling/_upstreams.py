"""The servers behind the gateway: how many requests each takes, and which of them are up."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import aiohttp

from stanchion.serve.scheduling._requests import count_in

USUAL_SLOTS = 8
_SECONDS_BETWEEN_PROBES = 1
_PROBE = aiohttp.ClientTimeout(total=5)
# Where llama.cpp and SGLang tell their slots.
_TELLING = (
    ("/props", "total_slots"),
    ("/server_info", "max_running_requests"),
    ("/get_server_info", "max_running_requests"),
)


@dataclass(eq=False)
class Upstream:
    url: str
    slots: int
    is_sized: bool  # or else it is yet to be asked
    running: int = 0
    is_up: bool = True


class Upstreams:
    def __init__(self, urls: Sequence[str], slots: int | None) -> None:
        self.all = [Upstream(url, slots or USUAL_SLOTS, slots is not None) for url in urls]

    @property
    def slots(self) -> int:
        return sum(each.slots for each in self.all)

    def least_loaded(self) -> Upstream:
        """If none is up, any is tried, so that clients get its error at once."""
        return min([e for e in self.all if e.is_up] or self.all, key=lambda e: e.running / e.slots)

    async def probe(self, session: aiohttp.ClientSession) -> None:
        await asyncio.gather(*(self._probe(session, each) for each in self.all))

    async def watch(self, session: aiohttp.ClientSession, on_change: Callable[[], None]) -> None:
        while len(self.all) > 1 or not self.all[0].is_sized:
            await asyncio.sleep(_SECONDS_BETWEEN_PROBES)
            await self.probe(session)
            on_change()

    async def _probe(self, session: aiohttp.ClientSession, upstream: Upstream) -> None:
        if len(self.all) == 1 and upstream.is_sized:
            return
        try:
            async with session.get(
                f"{upstream.url}/health", timeout=_PROBE, allow_redirects=False
            ) as reply:
                upstream.is_up = reply.status not in (500, 502, 503, 504)  # many lack the route
            if upstream.is_up and not upstream.is_sized:
                upstream.slots = await told_slots(session, upstream.url) or USUAL_SLOTS
                upstream.is_sized = True
        except (aiohttp.ClientError, TimeoutError):
            upstream.is_up = False


async def told_slots(
    session: aiohttp.ClientSession, url: str, headers: Mapping[str, str] | None = None
) -> int | None:
    for route, name in _TELLING:
        options: dict[str, Any] = {"headers": headers, "timeout": _PROBE, "allow_redirects": False}
        async with session.get(url + route, **options) as reply:
            with suppress(ValueError, aiohttp.ContentTypeError):
                if slots := count_in(await reply.json(), name):
                    return slots
    return None
