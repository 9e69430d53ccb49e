"""The policy that the gateway and the engines share. cpp/scheduler/policy.cpp mirrors it."""

import itertools
import math
import time
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from stanchion import ops
from stanchion._options import check_integer, check_number
from stanchion.serve.scheduling._predictor import MAX_TOKENS, LengthPredictor, Prompt

GUARD_SECONDS, REFRESH_TOKENS = 15.0, 200
# To displace another, a request needs a quarter of its index: near ties would swap back and forth.
MARGIN = math.log(4)
# Engines take whole priorities. SGLang preempts at a difference of 10, which is then the margin.
_PRIORITIES_PER_KEY = 10 / MARGIN


@dataclass
class _Request:
    number: int
    arrival: float
    input_tokens: int
    max_tokens: int
    embedding: NDArray[np.float32] | None
    key: float = 0.0
    refresh_at: int = 0


class Scheduler:
    """Ranks the requests in a server by log(1 + Gittins index) + arrival / guard_seconds.

    Tell it when a request arrives, advances and leaves; it says which to serve first. It is not
    safe to call from two threads at once.

    Args:
        predictor: By default a new one, with the model-free embedder.
        guard_seconds: Against starvation: waiting this long is worth an index that is e times
            lower. `math.inf` switches the guard off.
        refresh_tokens: A running request is ranked anew after each this many tokens.
    """

    def __init__(
        self,
        predictor: LengthPredictor | None = None,
        *,
        guard_seconds: float = GUARD_SECONDS,
        refresh_tokens: int = REFRESH_TOKENS,
    ) -> None:
        self.predictor = LengthPredictor() if predictor is None else predictor
        self._guard_seconds = check_number("guard_seconds", guard_seconds, "(0, inf]")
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
        max_tokens: int | None = None,
        arrival: float | None = None,
    ) -> None:
        """`arrival` is in seconds, on a clock of your own; give it for all requests or for none."""
        if request_id in self._requests:
            raise ValueError(f"request_id must be new, got {request_id!r}")
        arrival = time.monotonic() - self._started if arrival is None else arrival
        request = _Request(
            next(self._numbers),
            check_number("arrival", arrival, "(-inf, inf)"),
            check_integer("input_tokens", input_tokens, 0, MAX_TOKENS),
            MAX_TOKENS
            if max_tokens is None
            else min(check_integer("max_tokens", max_tokens, 1), MAX_TOKENS),
            self.predictor.embed(prompt),
        )
        self._refresh(request, 0)
        self._requests[request_id] = request

    def advance(self, request_id: Hashable, generated: int) -> None:
        """Reports all the tokens generated so far. It is cheap enough to call at every step."""
        request = self._find(request_id)
        if generated >= request.refresh_at:
            self._refresh(request, check_integer("generated", generated, 0, MAX_TOKENS))

    def finish(self, request_id: Hashable, output_tokens: int, *, truncated: bool = False) -> None:
        """Learns the request's length. `truncated` says that a limit cut its answer short."""
        self.predictor.learn(self._find(request_id).embedding, output_tokens, truncated=truncated)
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

    def _find(self, request_id: Hashable) -> _Request:
        if request_id not in self._requests:
            raise ValueError(f"request_id must be that of an open request, got {request_id!r}")
        return self._requests[request_id]

    def _refresh(self, request: _Request, generated: int) -> None:
        lengths = self.predictor.predict(request.embedding, longer_than=generated)
        # The first entry is the age. As a sample it has no say, because it does not exceed itself.
        tokens = np.minimum(np.concatenate([[generated], lengths]), request.max_tokens)
        costs = ops.service_cost(request.input_tokens, tokens)
        (index,) = ops.gittins_index(costs, costs[:1])
        request.key = math.log1p(index) + request.arrival / self._guard_seconds
        request.refresh_at = (generated // self._refresh_tokens + 1) * self._refresh_tokens
