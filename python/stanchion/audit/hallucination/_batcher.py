"""Work from many threads and tasks, done in batches on threads of its own."""

import os
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, Generic, TypeVar

Item = TypeVar("Item")
Job = tuple[Any, Future[Any]]


class Batcher(Generic[Item]):
    """A batch is whatever has gathered while the last one ran, so a lone item never waits."""

    def __init__(
        self, work: Callable[[list[Item]], Sequence[Any]], size: int, *, threads: int
    ) -> None:
        self._work, self._size, self._threads = work, size, threads
        # By process, since a fork leaves the threads behind.
        self._pools: dict[int, tuple[ThreadPoolExecutor, deque[Job]]] = {}

    def submit(self, item: Item, *, is_here: bool = False) -> Future[Any]:
        """With `is_here`, the caller's own thread does it now."""
        if is_here:
            self._run([(item, future := Future[Any]())])
            return future
        if (process := os.getpid()) not in self._pools:
            self._pools.setdefault(process, (ThreadPoolExecutor(self._threads), deque()))
        (pool, waiting), future = self._pools[process], Future[Any]()
        waiting.append((item, future))
        pool.submit(self._take, waiting)
        return future

    def _take(self, waiting: deque[Job]) -> None:
        batch: list[Job] = []
        with suppress(IndexError):
            while len(batch) < self._size:
                if (job := waiting.popleft())[1].set_running_or_notify_cancel():
                    batch.append(job)
        if batch:
            self._run(batch)

    def _run(self, batch: list[Job]) -> None:
        try:
            results = self._work([item for item, _ in batch])
        except Exception as error:
            if len(batch) == 1:
                batch[0][1].set_exception(error)
                return
            for job in batch:  # to find which one is at fault
                self._run([job])
        else:
            for (_, future), result in zip(batch, results, strict=True):
                future.set_result(result)
