"""What a proxy passes on, and the errors that it gives in their place."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import aiohttp
from aiohttp import web

Headers = list[tuple[str, str]]

MAX_REPLY_BYTES = 2**26  # of a reply that is held whole
# These describe one connection or one encoding of the body, and so are not passed on.
_OWN_HEADERS = {
    *("connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade", "expect"),
    *("host", "content-length", "content-encoding", "accept-encoding", "proxy-authorization"),
}


class RefusalError(Exception):
    """Ends a request with this status or, if its stream has begun, with an error event."""

    def __init__(self, status: int, kind: str, message: str) -> None:
        self.status, self.kind = status, kind
        self.body = {"error": {"message": message, "type": kind, "param": None, "code": None}}


class UnreachedError(RefusalError):
    """No connection was made, so nothing of the request was sent."""


def is_stream(reply: aiohttp.ClientResponse) -> bool:
    return reply.content_type == "text/event-stream"


def answered(reply: aiohttp.ClientResponse, content: bytes) -> web.Response:
    return web.Response(body=content, status=reply.status, headers=passed_on(reply.headers))


def passed_on(headers: Mapping[str, str]) -> Headers:
    return [(name, value) for name, value in headers.items() if name.lower() not in _OWN_HEADERS]


def broken_off() -> RefusalError:
    return RefusalError(502, "upstream_failed", "the upstream failed before its reply's end")


def too_long() -> RefusalError:
    return RefusalError(502, "upstream_failed", f"a reply may have {MAX_REPLY_BYTES} bytes")


@contextmanager
def upstream_faults() -> Iterator[None]:
    try:
        yield
    except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
        message = f"the upstream failed: {type(error).__name__}"
        raise UnreachedError(502, "upstream_failed", message) from None
    except TimeoutError:
        message = "the upstream sent nothing for too long"
        raise RefusalError(504, "upstream_stalled", message) from None
    except aiohttp.ClientError as error:
        message = f"the upstream failed: {type(error).__name__}"
        raise RefusalError(502, "upstream_failed", message) from None
