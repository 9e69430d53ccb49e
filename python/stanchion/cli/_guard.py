"""`stanchion guard`."""

from functools import partial
from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from stanchion.audit.hallucination import Guard, run_proxy
from stanchion.cli._proxies import (
    DrainSeconds,
    Host,
    MaxBodyBytes,
    Port,
    Timeout,
    Upstream,
    announce,
)


def guard(
    upstream: Upstream,
    port: Port = 8500,
    host: Host = "127.0.0.1",
    fast: Annotated[
        bool, Option("--fast", help="Judge by words alone, in milliseconds and without torch.")
    ] = False,
    on_flag: Annotated[
        Literal["annotate", "block"],
        Option(
            help="Blocking withholds a flagged answer, and holds streams until they are judged."
        ),
    ] = "annotate",
    threshold: Annotated[float, Option(help="Flag answers from this risk.")] = 0.5,
    calibration: Annotated[
        Path | None, Option(help="From `hallucination calibrate`. It brings its settings.")
    ] = None,
    samples: Annotated[
        int | None,
        Option(
            help="For an answer without a context, draw and pay for this many more from the "
            "upstream. With 0, such an answer is flagged. [default: 5]"
        ),
    ] = None,
    deadline: Annotated[float, Option(help="Seconds to judge in, or else to flag.")] = 60,
    max_queue: Annotated[int, Option(help="Requests that may be open; more get 429.")] = 1024,
    max_body_bytes: MaxBodyBytes = 16 * 2**20,
    timeout: Timeout = 600,
    drain_seconds: DrainSeconds = 60,
) -> None:
    """Stand before a server, and add a verdict to each of its chat replies."""
    run_proxy(
        upstream,
        partial(Guard, fast, threshold, calibration, deadline),
        host=host,
        port=port,
        on_flag=on_flag,
        samples=samples,
        max_queue=max_queue,
        max_body_bytes=max_body_bytes,
        timeout=timeout,
        drain_seconds=drain_seconds,
        on_ready=announce,
    )
