"""Work that is spread over a Ray cluster, and that outlives a worker."""

import logging
import os
import time
import warnings
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import KW_ONLY, dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from stanchion._options import check_integer, check_number
from stanchion.common.extras import require_extra

_TRIES = 3  # workers that one item, or starting, may be the death of
_WAITING_SECONDS = 600
_ITEMS_AHEAD = 4  # for each worker, so that one slow item cannot fill the memory with results


@dataclass(frozen=True)
class Cluster:
    """A running Ray cluster. Its machines need Stanchion, and see files at the same paths.

    Args:
        address: Its head's HOST:PORT, or "auto". If Ray is already connected, that is used.
        workers: By default as many as fit.
        cpus, gpus: For each worker.
    """

    address: str
    _: KW_ONLY
    workers: int | None = None
    cpus: int = 1
    gpus: float = 0

    def __post_init__(self) -> None:
        require_extra("cluster")
        check_integer("cpus", self.cpus, 1)
        check_number("gpus", self.gpus, "[0, inf)")
        if self.workers is not None:
            check_integer("workers", self.workers, 1)


class _Holder:
    """The actor. Warnings and errors go back as values, to reach the user as they were."""

    def __init__(self, folder: str) -> None:
        with suppress(OSError):
            os.chdir(folder)  # for relative paths

    def build(self, build: Callable[[], Any]) -> Any:
        return self.call(lambda *_: setattr(self, "state", build()), None)

    def call(self, work: Callable[[Any, Any], Any], item: Any) -> Any:
        with warnings.catch_warnings(record=True) as caught:
            try:
                value, error = work(getattr(self, "state", None), item), None
            except Exception as raised:
                value, error = None, raised
        return value, error, [each.message for each in caught]


class Workers:
    """Actors that each hold what `build` returns. Make them with `started`."""

    def __init__(self, ray: Any, cluster: Cluster, build: Callable[[], Any], count: int) -> None:
        self._ray, self._build, self.count = ray, build, count
        self._class = ray.remote(
            num_cpus=cluster.cpus, num_gpus=cluster.gpus, scheduling_strategy="SPREAD"
        )(_Holder)
        self.actors: list[Any] = []
        self._idle: list[Any] = []
        self._calls: dict[Any, tuple[Any, Any]] = {}  # the actor, and its job or None for starting

    def map(self, work: Callable[[Any, Any], Any], items: Iterable[Any]) -> Iterator[Any]:
        """`work(state, item)` for each item, in order. A dead worker's item goes to another."""
        source, waiting = enumerate(items), deque[tuple[int, Any]]()
        results: dict[int, Any] = {}
        deaths: Counter[int | None] = Counter()
        taken = given = 0
        # Calls of an earlier map that was left midway must not count as this one's.
        self._calls = {call: (actor, None) for call, (actor, _) in self._calls.items()}
        while True:
            waiting += (new := list(islice(source, _ITEMS_AHEAD * self.count - taken + given)))
            if (taken := taken + len(new)) == given:
                return
            while len(self._idle) + len(self._calls) < min(self.count, taken - given):
                actor = self.new_actor()
                self._calls[actor.build.remote(self._build)] = actor, None
            while waiting and self._idle:
                actor, job = self._idle.pop(), waiting.popleft()
                self._calls[actor.call.remote(work, job[1])] = actor, job
            actor, job, is_alive, value = self._next_end()
            number = job and job[0]
            if is_alive:
                self._idle.append(actor)
                results |= {job[0]: value} if job else {}
            else:
                deaths[number] += 1
                if deaths[number] >= _TRIES * (1 if job else self.count):
                    raise OSError(f"workers keep dying, perhaps for want of memory: {value}")
                waiting.extendleft([job] if job else [])
            while given in results:
                yield results.pop(given)
                given += 1

    def new_actor(self) -> Any:
        self.actors.append(self._class.remote(str(Path.cwd())))
        return self.actors[-1]

    def gathered(self, calls: list[Any], *, deaths: int) -> list[Any]:
        """Of calls that run side by side. Up to `deaths` workers may die, and give None."""
        values, pending = dict.fromkeys(calls), calls
        while pending:
            (call,), pending = self._ray.wait(pending)
            is_alive, value = self._outcome(call)
            if is_alive:
                values[call] = value
            elif (deaths := deaths - 1) < 0:
                raise OSError(f"too many workers died: {value}")
        return [*values.values()]

    def _outcome(self, call: Any) -> tuple[bool, Any]:
        """Whether its worker lives, and its value or the cause of death."""
        failures = self._ray.exceptions
        try:
            value, error, messages = self._ray.get(call)
        except (failures.RayActorError, failures.OutOfMemoryError, failures.ObjectLostError) as e:
            return False, str(e).strip().partition("\n")[0]
        for message in messages:
            warnings.warn(message, stacklevel=2)
        if error is not None:
            raise error
        return True, value

    def _next_end(self) -> tuple[Any, Any, bool, Any]:
        deadline = time.monotonic() + _WAITING_SECONDS
        while not (ready := self._ray.wait([*self._calls], timeout=1)[0]):
            if time.monotonic() > deadline and not any(job for _, job in self._calls.values()):
                raise TimeoutError("no worker has started in ten minutes; is the cluster full?")
        actor, job = self._calls.pop(ready[0])
        is_alive, value = self._outcome(ready[0])
        if not is_alive:
            self._ray.kill(actor)  # one that is only out of reach would keep its share
        return actor, job, is_alive, value


@contextmanager
def started(cluster: Cluster, build: Callable[[], Any]) -> Iterator[Workers]:
    if not isinstance(cluster, Cluster):
        raise TypeError(f"cluster must be a stanchion.Cluster, got {type(cluster).__name__}")
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    import ray

    if is_ours := not ray.is_initialized():
        try:
            ray.init(cluster.address, log_to_driver=False, logging_level=logging.ERROR)
        except (ConnectionError, RuntimeError, ValueError) as error:
            raise ConnectionError(f"cannot join Ray at {cluster.address}: {error}") from None
    workers = None
    try:
        needs = {"CPU": cluster.cpus, "GPU": cluster.gpus}
        room = sum(
            int(min(node["Resources"].get(name, 0) / n for name, n in needs.items() if n))
            for node in ray.nodes()
            if node["Alive"]
        )
        if room < (cluster.workers or 1):
            raise ValueError(
                f"the cluster has room for {room} workers of {cluster.cpus} CPUs and "
                f"{cluster.gpus:g} GPUs, and {cluster.workers or 1} are needed"
            )
        yield (workers := Workers(ray, cluster, build, cluster.workers or room))
    finally:
        for actor in workers.actors if workers else []:
            ray.kill(actor)
        if is_ours:
            ray.shutdown()


def mapped(
    cluster: Cluster | None, work: Callable[[Any, Any], Any], state: Any, items: Iterable[Any]
) -> Iterator[Any]:
    """`work(state, item)` for each item, in order: on the cluster, or without one here."""
    if cluster is None:
        yield from (work(state, item) for item in items)
    else:
        with started(cluster, lambda: state) as workers:
            yield from workers.map(work, items)
