"""The policy that the gateway and the engines share. cpp/scheduler/policy.cpp mirrors it."""

import itertools
import math
import time
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np

from stanchion import ops
from stanchion._options import check_integer, check_number
from stanchion.serve.scheduling._predictor import MAX_TOKENS, Features, LengthPredictor, Prompt

REFRESH_TOKENS = 200
# The guard's seconds at first, and then as a multiple of the mean of the last service times.
FIRST_GUARD, GUARD_SHARE, GUARD_MEMORY = 15.0, 2.0, 200
# To displace another, a request needs a quarter of its index: near ties would swap back and forth.
MARGIN = math.log(4)
_PRIORITIES_PER_KEY = 10 / MARGIN  # engines take whole priorities


@dataclass
class _Request:
    number: int
    arrival: float
    input_tokens: int
    max_tokens: int
    features: Features
    predictor: LengthPredictor
    lateness: float  # the guard's share of its key
    started: float | None  # None on the caller's own clock
    is_served: bool = False
    key: float = 0.0
    refresh_at: int = 0


class _Guard:
    """A clock that gains 1 in the guard's seconds. When those change, it does not jump."""

    def __init__(self, seconds: float | None) -> None:
        self._follows = seconds is None
        self._seconds = (
            FIRST_GUARD if seconds is None else check_number("guard_seconds", seconds, "(0, inf]")
        )
        self._origin = self._reading = self._latest = self._mean = 0.0
        self._count = 0

    def at(self, arrival: float) -> float:
        self._latest = arrival
        return self._reading + (arrival - self._origin) / self._seconds

    def observe(self, service_seconds: float) -> None:
        if self._follows:
            self._reading, self._origin = self.at(self._latest), self._latest
            self._count = min(self._count + 1, GUARD_MEMORY)
            self._mean += (service_seconds - self._mean) / self._count
            self._seconds = max(GUARD_SHARE * self._mean, 1e-3)


class Scheduler:
    """Ranks the requests in a server by log(1 + Gittins index) + arrival / guard_seconds.

    Tell it when a request arrives, advances and leaves; it says which to serve first. It is not
    safe to call from two threads at once.

    Args:
        predictor: By default a new one, with the model-free embedder.
        guard_seconds: Against starvation: waiting this long is worth an index that is e times
            lower. By default it follows the service times. `math.inf` switches the guard off.
        refresh_tokens: A running request is ranked anew after each this many tokens.
    """

    def __init__(
        self,
        predictor: LengthPredictor | None = None,
        *,
        guard_seconds: float | None = None,
        refresh_tokens: int = REFRESH_TOKENS,
    ) -> None:
        self.predictor = LengthPredictor() if predictor is None else predictor
        self._guard = _Guard(guard_seconds)
        self._refresh_tokens = check_integer("refresh_tokens", refresh_tokens, 1, MAX_TOKENS)
        self._requests: dict[Hashable, _Request] = {}
        self._numbers, self._started = itertools.count(), time.monotonic()

    def __len__(self) -> int:
        return len(self._requests)

    def __contains__(self, request_id: Hashable) -> bool:
        return request_id in self._requests

    def add(
        self,
        request_id: Hashable,
        input_tokens: int,
        *,
        prompt: Prompt = None,
        system: str | None = None,
        max_tokens: int | None = None,
        arrival: float | None = None,
    ) -> None:
        """`arrival` is in seconds, on a clock of your own; give it for all requests or for none."""
        tokens = check_integer("input_tokens", input_tokens, 0, MAX_TOKENS)
        limit = (
            None
            if max_tokens is None
            else min(check_integer("max_tokens", max_tokens, 1), MAX_TOKENS)
        )
        features = self.predictor.features(
            prompt, system=system, input_tokens=tokens, max_tokens=limit
        )
        self._enter(request_id, tokens, limit, features, self.predictor, arrival)

    def advance(self, request_id: Hashable, generated: int) -> None:
        """Reports all the tokens generated so far. It is cheap enough to call at every step."""
        request = self._find(request_id)
        if generated and not request.is_served and request.started is not None:
            request.started, request.is_served = time.monotonic(), True
        if generated >= request.refresh_at:
            self._refresh(request, check_integer("generated", generated, 0, MAX_TOKENS))

    def finish(
        self,
        request_id: Hashable,
        output_tokens: int,
        *,
        truncated: bool = False,
        seconds: float | None = None,
    ) -> None:
        """Learns the request's length.

        Args:
            truncated: A limit cut its answer short.
            seconds: For which it was served, for the guard. Unless you gave its `arrival`, they
                are by default those since its first token was reported, or else since it was added.
        """
        request = self._find(request_id)
        if seconds is not None:
            check_number("seconds", seconds, "[0, inf)")
        elif request.started is not None:
            seconds = time.monotonic() - request.started
        request.predictor.learn(request.features, output_tokens, truncated=truncated)
        if seconds is not None:
            self._guard.observe(seconds)
        del self._requests[request_id]

    def cancel(self, request_id: Hashable) -> None:
        """Forgets a request, if it is still here, and learns nothing from it."""
        self._requests.pop(request_id, None)

    def rank(self, request_id: Hashable) -> tuple[float, float, int]:
        """Serve the lowest first. No two are equal, and one does not change while it waits."""
        request = self._find(request_id)
        return request.key, request.arrival, request.number

    def order(self) -> list[Hashable]:
        return sorted(self._requests, key=self.rank)

    def priority(self, request_id: Hashable) -> int:
        """The rank as a 32-bit integer, for an engine that serves the lowest first."""
        scaled = round(self._find(request_id).key * _PRIORITIES_PER_KEY)
        return max(-MAX_TOKENS, min(scaled, MAX_TOKENS))

    def should_preempt(self, waiting: Hashable, running: Hashable) -> bool:
        """For an engine that swaps KV memory out. One that would recompute it should not ask."""
        return self._find(waiting).key + MARGIN < self._find(running).key

    def _enter(
        self,
        request_id: Hashable,
        input_tokens: int,
        max_tokens: int | None,
        features: Features,
        predictor: LengthPredictor,
        arrival: float | None = None,
    ) -> None:
        if request_id in self._requests:
            raise ValueError(f"request_id must be new, got {request_id!r}")
        now = time.monotonic()
        moment = check_number(
            "arrival", now - self._started if arrival is None else arrival, "(-inf, inf)"
        )
        request = _Request(
            next(self._numbers),
            moment,
            input_tokens,
            max_tokens or MAX_TOKENS,
            features,
            predictor,
            self._guard.at(moment),
            now if arrival is None else None,
        )
        self._refresh(request, 0)
        self._requests[request_id] = request

    def _find(self, request_id: Hashable) -> _Request:
        if request_id not in self._requests:
            raise ValueError(f"request_id must be that of an open request, got {request_id!r}")
        return self._requests[request_id]

    def _refresh(self, request: _Request, generated: int) -> None:
        lengths = request.predictor._for_ranking(request.features, generated)
        # The first entry is the age. As a sample it has no say, because it does not exceed itself.
        tokens = np.minimum(np.concatenate([[generated], lengths]), request.max_tokens)
        costs = ops.service_cost(request.input_tokens, tokens)
        (index,) = ops.gittins_index(costs, costs[:1])
        request.key = math.log1p(index) + request.lateness
        request.refresh_at = (generated // self._refresh_tokens + 1) * self._refresh_tokens
