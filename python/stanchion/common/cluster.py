"""Work that is spread over a Ray cluster, and that outlives a worker."""

import logging
import os
import traceback
import warnings
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import KW_ONLY, dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from stanchion import _cpu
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
        # Given anything else, Ray may start a cluster of its own on this machine.
        if not isinstance(self.address, str) or not (self.address == "auto" or ":" in self.address):
            raise ValueError(f'address must be HOST:PORT or "auto", got {self.address!r}')
        check_integer("cpus", self.cpus, 1)
        check_number("gpus", self.gpus, "[0, inf)")
        if self.workers is not None:
            check_integer("workers", self.workers, 1)


class _Holder:
    """The actor. Warnings and errors go back as values, to reach the user as they were."""

    def __init__(self, folder: str, cpus: int) -> None:
        _cpu.set_num_threads(cpus)  # Ray limits OpenMP, but sets no affinity
        with suppress(OSError):
            os.chdir(folder)  # for relative paths

    def build(self, build: Callable[[], Any]) -> Any:
        return self.call(lambda *_: setattr(self, "state", build()), None)

    def call(self, work: Callable[[Any, Any], Any], item: Any) -> Any:
        with warnings.catch_warnings(record=True) as caught:
            try:
                value, error = work(getattr(self, "state", None), item), None
            except Exception as raised:
                raised.add_note(f"On a worker:\n{traceback.format_exc()}")
                value, error = None, raised
        return value, error, [each.message for each in caught]


class _DiedError(Exception):
    pass


class Workers:
    """Actors that each hold what `build` returns. Make them with `started`."""

    def __init__(self, ray: Any, cluster: Cluster, build: Callable[[], Any], count: int) -> None:
        self._ray, self._build, self._count, self._cpus = ray, build, count, cluster.cpus
        self._class = ray.remote(
            num_cpus=cluster.cpus, num_gpus=cluster.gpus, scheduling_strategy="SPREAD"
        )(_Holder)
        self._placed: dict[Any, Any] = {}  # each actor, and a call that ends once it has a place
        self._idle: list[Any] = []
        self._calls: dict[Any, tuple[Any, Any]] = {}  # the actor, and its job or None for starting

    def map(self, work: Callable[[Any, Any], Any], items: Iterable[Any]) -> Iterator[Any]:
        """`work(state, item)` for each item, in order. A dead worker's item goes to another."""
        source, waiting = enumerate(items), deque[tuple[int, Any]]()
        results: dict[int, Any] = {}
        deaths: Counter[int | None] = Counter()
        taken = given = 0
        while True:
            waiting += (new := list(islice(source, _ITEMS_AHEAD * self._count - taken + given)))
            if (taken := taken + len(new)) == given:
                return
            while len(self._idle) + len(self._calls) < min(self._count, taken - given):
                self._start_actor()
            while waiting and self._idle:
                actor, job = self._idle.pop(), waiting.popleft()
                self._calls[actor.call.remote(work, job[1])] = actor, job
            actor, job = self._calls.pop(call := self._next_end())
            try:
                value = self._value(call)
            except _DiedError as cause:
                deaths[number := job and job[0]] += 1
                if deaths[number] >= _TRIES * (1 if job else self._count):
                    raise OSError(f"workers keep dying: {cause}") from None
                waiting.extendleft([job] if job else [])
                self._forget(actor)
                continue
            self._idle.append(actor)
            if job:
                results[job[0]], deaths[None] = value, 0
            while given in results:
                yield results.pop(given)
                given += 1

    def each(
        self,
        work: Callable[[Any, int], Any],
        *,
        losses: int,
        meanwhile: Callable[[], object] = lambda: None,
    ) -> list[Any]:
        """`work(state, index)` on all workers at once. `losses` may die or raise, and give None.

        `meanwhile` is called about once a second.
        """
        while len(self._placed) < self._count:
            self._start_actor()
        placed = [*self._placed.values()]
        if self._ray.wait(placed, num_returns=len(placed), timeout=_WAITING_SECONDS)[1]:
            raise TimeoutError(
                "some workers have had no place for ten minutes; is the cluster full?"
            )
        indices = {actor.call.remote(work, k): k for k, actor in enumerate(self._placed)}
        values, pending = dict.fromkeys(indices), [*indices]
        while pending:
            ended, pending = self._ray.wait(pending, timeout=1)
            meanwhile()
            if not ended:
                continue
            (call,) = ended
            try:
                values[call] = self._value(call)
            except Exception as error:
                if (losses := losses - 1) >= 0:
                    warnings.warn(f"worker {indices[call]} is lost: {error}", stacklevel=2)
                elif isinstance(error, _DiedError):
                    raise OSError(f"too many workers died: {error}") from None
                else:
                    raise
        return [*values.values()]

    def stop(self) -> None:
        for actor in self._placed:
            self._ray.kill(actor)

    def _start_actor(self) -> None:
        actor = self._class.remote(str(Path.cwd()), self._cpus)
        self._placed[actor] = actor.__ray_ready__.remote()
        self._calls[actor.build.remote(self._build)] = actor, None

    def _forget(self, actor: Any) -> None:
        self._ray.kill(actor)  # one that is only out of reach would keep its share
        # Idle ones may have died with its machine, which must not count against the next item.
        self._calls |= {
            idle.call.remote(lambda *_: None, None): (idle, None) for idle in self._idle
        }
        self._idle = []

    def _value(self, call: Any) -> Any:
        failures = self._ray.exceptions
        try:
            value, error, messages = self._ray.get(call)
        except (failures.RayActorError, failures.OutOfMemoryError, failures.ObjectLostError) as e:
            lines = str(e).strip().splitlines()
            raise _DiedError(" ".join(dict.fromkeys([lines[0], lines[-1]]))) from None
        except failures.RayError as e:  # such as work that the worker cannot unpickle
            raise OSError(f"a worker failed: {str(e).strip().splitlines()[-1]}") from e
        for message in messages:
            warnings.warn(message, stacklevel=2)
        if error is not None:
            raise error
        return value

    def _next_end(self) -> Any:
        """Only the wait for a place is limited. Loading a model may take any time."""
        while not (ready := self._ray.wait([*self._calls], timeout=_WAITING_SECONDS)[0]):
            placed = [self._placed[actor] for actor, _ in self._calls.values()]
            if not self._ray.wait(placed, timeout=1)[0]:
                raise TimeoutError(
                    "no worker has had a place for ten minutes; is the cluster full?"
                )
        return ready[0]


@contextmanager
def started(
    cluster: Cluster, build: Callable[[], Any], *, exactly: int | None = None
) -> Iterator[Workers]:
    """`exactly` is the number of workers, for a job that leaves no choice."""
    if not isinstance(cluster, Cluster):
        raise TypeError(f"cluster must be a stanchion.Cluster, got {type(cluster).__name__}")
    if exactly and cluster.workers not in (None, exactly):
        raise ValueError(f"workers must be {exactly} or None here, got {cluster.workers}")
    wanted = exactly or cluster.workers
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
        if room < (wanted or 1):
            raise ValueError(
                f"the cluster has room for {room} workers of {cluster.cpus} CPUs and "
                f"{cluster.gpus:g} GPUs, and {wanted or 1} are needed"
            )
        yield (workers := Workers(ray, cluster, build, wanted or room))
    finally:
        if workers:
            workers.stop()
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
