"""SageSched for `vllm serve --scheduler-cls stanchion.serve.scheduling.vllm.SageSched`.

vLLM recomputes what it evicts, so nobody is displaced. The rank decides who is admitted next, and
who goes when memory runs out.
"""

import os
from pathlib import Path
from typing import Any

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.request import RequestStatus

from stanchion.serve.scheduling._predictor import LengthPredictor
from stanchion.serve.scheduling._scheduler import Scheduler

__all__ = ["SageSched"]


class SageSched(AsyncScheduler):  # type: ignore[misc]
    """It sets each request's `priority`. $STANCHION_HISTORY names a file to keep the history in."""

    def __init__(self, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
        vllm_config.scheduler_config.policy = "priority"
        super().__init__(vllm_config, *args, **kwargs)
        self._history = os.environ.get("STANCHION_HISTORY")
        is_saved = self._history and Path(self._history).exists()
        self._sagesched = Scheduler(LengthPredictor.load(str(self._history)) if is_saved else None)
        self._save()  # now, to learn early that it cannot be written

    def add_request(self, request: Any) -> None:
        if request.request_id not in self._sagesched:
            # The scheduler's process has no tokenizer, and hashing needs no words.
            tokens = request.prompt_token_ids or []
            prompt = " ".join(map(str, tokens[:32] + tokens[32:][-32:]))
            self._sagesched.add(
                request.request_id,
                request.num_prompt_tokens,
                prompt=prompt,
                max_tokens=request.max_tokens or None,
            )
            request.priority = self._sagesched.priority(request.request_id)
        super().add_request(request)

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        for request in self.running:  # these are in no heap, so their priority may change
            self._sagesched.advance(request.request_id, request.num_output_tokens)
            request.priority = self._sagesched.priority(request.request_id)
        return super().schedule(*args, **kwargs)

    def _free_request(self, request: Any, *args: Any, **kwargs: Any) -> Any:
        is_cut = request.status == RequestStatus.FINISHED_LENGTH_CAPPED
        if is_cut or request.status == RequestStatus.FINISHED_STOPPED:
            self._sagesched.finish(request.request_id, request.num_output_tokens, truncated=is_cut)
        self._sagesched.cancel(request.request_id)
        return super()._free_request(request, *args, **kwargs)

    def shutdown(self) -> None:
        super().shutdown()
        self._save()

    def _save(self) -> None:
        if self._history:
            self._sagesched.predictor.save(self._history)
