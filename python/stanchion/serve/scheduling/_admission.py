"""Slots that are handed out in the scheduler's order, each at the least loaded upstream."""

import asyncio
from collections.abc import AsyncIterator, Hashable
from contextlib import asynccontextmanager

from stanchion.serve.scheduling._scheduler import Scheduler
from stanchion.serve.scheduling._upstreams import Upstream, Upstreams


class Admission:
    def __init__(self, scheduler: Scheduler, upstreams: Upstreams) -> None:
        self._scheduler, self._upstreams = scheduler, upstreams
        self.waiting: dict[Hashable, tuple[asyncio.Event, Upstream | None]] = {}
        self.running: dict[Hashable, Upstream] = {}

    @asynccontextmanager
    async def slot(self, request_id: Hashable, home: Upstream | None) -> AsyncIterator[Upstream]:
        """A request with a `home` must go there, and waits for its turn like any other."""
        turn = asyncio.Event()
        self.waiting[request_id] = turn, home
        try:
            self.release()
            await turn.wait()
            yield self.running[request_id]
        finally:
            self.waiting.pop(request_id, None)
            if upstream := self.running.pop(request_id, None):
                upstream.running -= 1
            self.release()

    def release(self) -> None:
        while self.waiting and (free := self._upstreams.least_loaded()).running < free.slots:
            turn, home = self.waiting.pop(first := min(self.waiting, key=self._scheduler.rank))
            upstream = self.running[first] = home or free
            upstream.running += 1
            turn.set()
