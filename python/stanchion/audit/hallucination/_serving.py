"""Starting the guard's proxy."""

import asyncio
from collections.abc import Callable
from typing import Literal

from stanchion._options import check_integer
from stanchion.audit.hallucination._guard import Guard
from stanchion.audit.hallucination._scores import MAX_SAMPLES
from stanchion.common.extras import require_extra


def run_proxy(
    upstream: str,
    build: Callable[[], Guard] = Guard,
    *,
    host: str = "127.0.0.1",
    port: int = 8500,
    on_flag: Literal["annotate", "block"] = "annotate",
    samples: int | None = None,
    max_queue: int = 1024,
    max_body_bytes: int = 16 * 2**20,
    timeout: float = 600,
    drain_seconds: float = 60,
    on_ready: Callable[[str], None] | None = None,
) -> None:
    """`stanchion guard`. It runs in the main thread, until SIGTERM or Ctrl-C.

    Args:
        build: Makes the guard, once the other arguments have been checked.
        samples: To draw from the upstream for an answer without a context; by default five, or as
            many as the guard's calibration had. With 0, such an answer is flagged.
        on_ready: Called with the proxy's base URL, once it listens.
    """
    require_extra("serve")
    from stanchion.audit.hallucination._proxy import GuardProxy
    from stanchion.common.proxy import Limits

    if on_flag not in ("annotate", "block"):
        raise ValueError(f"on_flag must be 'annotate' or 'block', got {on_flag!r}")
    if samples:
        check_integer("samples", samples, 2, MAX_SAMPLES)
    limits = Limits(
        upstream=upstream,
        max_queue=check_integer("max_queue", max_queue, 1),
        max_body_bytes=max_body_bytes,
        timeout=timeout,
        drain_seconds=drain_seconds,
    )
    proxy = GuardProxy(limits, build(), samples, on_flag == "block")
    asyncio.run(proxy.serve(host, port, on_ready))
