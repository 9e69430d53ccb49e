"""Starting the gateway, with a history that outlives it."""

import asyncio
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Literal

from stanchion._options import check_integer
from stanchion.common.extras import require_extra
from stanchion.common.files.locks import write_lock
from stanchion.serve.scheduling._predictor import LengthPredictor
from stanchion.serve.scheduling._scheduler import GUARD_SECONDS, Scheduler


def run_gateway(
    upstream: str,
    *,
    host: str = "127.0.0.1",
    port: int = 8400,
    slots: int = 8,
    max_queue: int = 1024,
    max_body_bytes: int = 4 * 2**20,
    priority: Literal["vllm", "sglang"] | None = None,
    embedder: str | None = "hashed",
    history: str | Path | None = None,
    guard_seconds: float = GUARD_SECONDS,
    timeout: float = 600,
    drain_seconds: float = 60,
    on_ready: Callable[[str], None] | None = None,
) -> None:
    """`stanchion schedule gateway`. It runs in the main thread, until SIGTERM or Ctrl-C.

    Args:
        on_ready: Called with the gateway's base URL, once it listens.
    """
    require_extra("serve")
    from stanchion.common.proxy import Limits
    from stanchion.serve.scheduling._gateway import Gateway

    limits = Limits(
        upstream=upstream,
        slots=check_integer("slots", slots, 1),
        max_queue=max_queue,
        max_body_bytes=max_body_bytes,
        timeout=timeout,
        drain_seconds=drain_seconds,
    )
    history = None if history is None else Path(history)
    is_saved = history is not None and history.exists()
    predictor = (
        LengthPredictor.load(str(history), embedder=embedder)
        if is_saved
        else LengthPredictor(embedder)
    )
    scheduler = Scheduler(predictor, guard_seconds=guard_seconds)

    def save() -> None:
        if history is not None:
            predictor.save(history)

    with nullcontext() if history is None else write_lock(history):
        save()  # now, to learn early that it cannot be written
        try:
            asyncio.run(Gateway(limits, scheduler, priority, save).serve(host, port, on_ready))
        finally:
            save()
