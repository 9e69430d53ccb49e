"""Starting the gateway, with a history that outlives it."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Literal

from stanchion._options import check_integer
from stanchion.common.extras import require_extra
from stanchion.common.files.locks import write_lock
from stanchion.serve.scheduling._histories import Histories
from stanchion.serve.scheduling._predictor import LengthPredictor
from stanchion.serve.scheduling._scheduler import Scheduler


def run_gateway(
    upstream: str | Sequence[str],
    *,
    host: str = "127.0.0.1",
    port: int = 8400,
    slots: int | None = None,
    max_queue: int = 1024,
    max_body_bytes: int = 4 * 2**20,
    max_queue_bytes: int = 2**28,
    priority: Literal["vllm", "sglang"] | None = None,
    embedder: str | None = "hashed",
    history: str | Path | None = None,
    guard_seconds: float | None = None,
    timeout: float = 600,
    drain_seconds: float = 60,
    on_ready: Callable[[str], None] | None = None,
) -> None:
    """`stanchion schedule gateway`. It runs in the main thread, until SIGTERM or Ctrl-C.

    Args:
        upstream: A server, or several that have the same models.
        slots: For each of them. By default as many as it says that it runs at once, or else 8.
        on_ready: Called with the gateway's base URL, once it listens.
    """
    require_extra("serve")
    from stanchion.common.proxy import Limits, base_of
    from stanchion.serve.scheduling._gateway import Gateway
    from stanchion.serve.scheduling._upstreams import Upstreams

    urls = [*map(base_of, [upstream] if isinstance(upstream, str) else upstream)]
    if not urls or len({*urls}) < len(urls):
        raise ValueError("upstream must name one server or more, each once")
    upstreams = Upstreams(urls, None if slots is None else check_integer("slots", slots, 1))
    limits = Limits(
        upstream=urls[0],
        max_queue=max_queue,
        max_body_bytes=max_body_bytes,
        max_queue_bytes=max_queue_bytes,
        timeout=timeout,
        drain_seconds=drain_seconds,
    )
    path, scheduler = (
        None if history is None else Path(history),
        Scheduler(guard_seconds=guard_seconds),
    )
    with nullcontext() if path is None else write_lock(path):
        if path is not None and path.exists():
            histories = Histories.load(path, embedder)
        else:
            histories = Histories(LengthPredictor(embedder))

        def save() -> None:
            if path is not None:
                histories.save(path)

        save()  # now, to learn early that it cannot be written
        gateway = Gateway(limits, upstreams, histories, scheduler, priority, save)
        try:
            asyncio.run(gateway.serve(host, port, on_ready))
        finally:
            save()
