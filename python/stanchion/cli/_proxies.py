"""The options of commands that stand before a server."""

import sys
from typing import Annotated

from typer import Option

Upstream = Annotated[str, Option(metavar="URL", help="An OpenAI-compatible server.")]
Host = Annotated[str, Option(help="The address to listen on.")]
Port = Annotated[int, Option(min=0, max=65535, help="0 takes a free one.")]
MaxBodyBytes = Annotated[int, Option(help="Larger requests get 413.")]
Timeout = Annotated[float, Option(help="Seconds for which either side may be silent.")]
DrainSeconds = Annotated[float, Option(help="To finish requests in, after SIGTERM.")]


def announce(url: str) -> None:
    print(f"Listening on {url}", file=sys.stderr, flush=True)
