"""Slots that are handed out in the scheduler's order."""

import asyncio
from collections.abc import AsyncIterator, Hashable
from contextlib import asynccontextmanager

from stanchion.serve.scheduling._scheduler import Scheduler


class Admission:
    def __init__(self, scheduler: Scheduler, slots: int) -> None:
        self._scheduler, self.slots = scheduler, slots
        self.waiting: dict[Hashable, asyncio.Event] = {}
        self.running: set[Hashable] = set()

    @asynccontextmanager
    async def slot(self, request_id: Hashable) -> AsyncIterator[None]:
        """However the block ends, even while it waits, the request leaves the scheduler."""
        turn = self.waiting[request_id] = asyncio.Event()
        try:
            self._release()
            await turn.wait()
            yield
        finally:
            self.waiting.pop(request_id, None)
            self.running.discard(request_id)
            self._scheduler.cancel(request_id)
            self._release()

    def _release(self) -> None:
        while self.waiting and len(self.running) < self.slots:
            first = min(self.waiting, key=self._scheduler.rank)
            self.running.add(first)
            self.waiting.pop(first).set()
