"""SageSched in transformers' continuous batching. A preempted request keeps its KV memory."""

from stanchion.common.extras import require_extra

require_extra("models")

from collections.abc import Iterator  # noqa: E402
from contextlib import contextmanager  # noqa: E402
from functools import partial  # noqa: E402
from typing import Any  # noqa: E402

from transformers.generation.continuous_batching import scheduler as batching  # noqa: E402

from stanchion.serve.scheduling._scheduler import Scheduler  # noqa: E402

__all__ = ["registered"]


@contextmanager
def registered(scheduler: Scheduler, *, tokenizer: Any = None) -> Iterator[str]:
    """A name for `ContinuousBatchingConfig(scheduler_type=...)`. Run the engine inside the block.

    Args:
        tokenizer: Turns prompts back into text, for the embedder. Without it, lengths are pooled.
    """
    name, mapping = f"stanchion-{id(scheduler)}", batching.SCHEDULER_MAPPING
    if name in mapping:
        raise ValueError("scheduler must serve one engine at a time, and is registered already")
    known: set[str] = set()
    mapping[name] = partial(_Adapter, scheduler, tokenizer, known)  # type: ignore[assignment]
    try:
        yield name
    finally:
        del mapping[name]
        for request_id in known:  # of an engine that failed, or was stopped
            scheduler.cancel(request_id)


class _Adapter(batching.FIFOScheduler):
    def __init__(
        self, policy: Scheduler, tokenizer: Any, known: set[str], *args: Any, **kwargs: Any
    ) -> None:
        self._policy, self._tokenizer, self._known = policy, tokenizer, known
        super().__init__(*args, **kwargs)
        self._forget_the_departed()  # an earlier engine's

    def reset(self) -> None:
        super().reset()
        self._forget_the_departed()

    def finish_request(self, request_id: str) -> None:
        state = self.active_requests.get(request_id)
        # The engine also calls this for a request that failed, or that it is about to start anew.
        if state is not None and request_id in self._known and state.error is None:
            has_ended = bool(state._eos_token_ids.intersection(state.generated_tokens[-1:]))
            if has_ended or state.generated_len() >= state._new_tokens_limit:
                self._policy.finish(request_id, _generated(state), truncated=not has_ended)
                self._known.remove(request_id)
        super().finish_request(request_id)

    def clear_cancelled_requests(self) -> Any:
        cancelled = super().clear_cancelled_requests()
        self._forget_the_departed()
        return cancelled

    def schedule_batch(self, token_budget: int, cache_budget: int) -> Any:
        waiting = [] if self.block_new_requests else self._get_waiting_candidates()
        states = [*self.active_requests.values(), *waiting]
        for state in states:
            if state.request_id not in self._known:
                self._introduce(state)
            self._policy.advance(state.request_id, _generated(state))
        states.sort(key=lambda state: self._policy.rank(state.request_id))
        # Short of memory, the engine stops at the first new prompt, and idles those behind it.
        if _free_share(self.cache) < self.safety_margin:
            states.sort(key=lambda state: state.status != batching.RequestStatus.DECODING)  # type: ignore[attr-defined]
        admitted: set[str] = set()
        batch, lacked_memory, *sizes = self._process_candidates(
            states, token_budget, cache_budget, admitted
        )
        self._cleanup_waiting_queue(admitted)
        if self.starved_requests:
            self._offer_the_parked({future.state.request_id for future in batch})
        return (None, sizes[0], 0, 0) if lacked_memory and not batch else (batch, *sizes)

    def add_waiting_request(self, state: Any) -> None:
        if state.request_id not in self._known:
            self._introduce(state)
        super().add_waiting_request(state)

    def _offer_the_parked(self, scheduled: set[str]) -> None:
        """The engine evicts from the end of the starved, and would spare a worse one that waits."""
        wanted = dict.fromkeys(self.active_requests.keys() - scheduled, 0)
        wanted |= {state.request_id: tokens for state, tokens in self.starved_requests}
        ranked = sorted(wanted, key=self._policy.rank)
        self.starved_requests = [(self.active_requests[key], wanted[key]) for key in ranked]

    def _introduce(self, state: Any) -> None:
        tokens, limit = state.initial_tokens, state.max_new_tokens
        prompt = self._tokenizer and self._tokenizer.decode(tokens, skip_special_tokens=True)
        self._policy.add(state.request_id, len(tokens), prompt=prompt, max_tokens=limit or None)
        self._known.add(state.request_id)

    def _forget_the_departed(self) -> None:
        for request_id in self._known - self.active_requests.keys() - self.waiting_requests.keys():
            self._policy.cancel(request_id)
            self._known.remove(request_id)


def _free_share(cache: Any) -> float:
    if hasattr(cache, "compute_free_capacity"):
        return float(cache.compute_free_capacity())
    return float(cache.get_num_free_blocks() / cache.num_blocks)  # as in transformers 5.17


def _generated(state: Any) -> int:
    """A request that was started anew has its earlier answer in its prompt."""
    prompt = state._true_initial_tokens or len(state.initial_tokens)
    return int(len(state.initial_tokens) - prompt + state.generated_len())
