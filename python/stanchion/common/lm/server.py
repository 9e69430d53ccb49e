"""The client for OpenAI-compatible servers."""

import os
import threading
import zlib
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from stanchion._options import check_integer, check_number

Conversation = Sequence[Mapping[str, Any]]

_RETRIED_STATUSES = (408, 409, 429, 500, 502, 503, 504, 529)
_FAULTS_BEFORE_GIVING_UP = 4
_OPEN_QUESTION = [{"role": "user", "content": "Make up ten unrelated words, and say nothing else."}]
# `transformers serve` ignores the temperature unless told this.
_FORCE_SAMPLING = {"generation_config": '{"do_sample": true}'}


class _Fault(ValueError):
    """The server failed on a request. Whether the request is to blame, other requests show."""


_ROW_ERRORS = {400: ValueError, 413: ValueError, 422: ValueError, 500: _Fault}


class Reply(NamedTuple):
    text: str
    truncated: bool


@dataclass(frozen=True)
class Draw:
    """A request for `count` replies to one conversation."""

    messages: Conversation
    count: int
    temperature: float
    top_p: float
    max_tokens: int
    seed: int


class ChatServer:
    """A model behind an OpenAI-compatible `/chat/completions` route.

    Args:
        url: The API's base, such as "http://127.0.0.1:8000/v1".
        model: The model's name on that server.
        api_key_variable: The environment variable that holds the key, if one is needed.
        concurrency: The most requests in flight.
        retries: Further tries after a lost connection, a rate limit or a server error. The first
            is at once, and then the waits double from one second, or follow Retry-After.
        timeout: Seconds to wait for each reply.
        extra_body: Fields to add to every request. A value of None removes a field.
    """

    def __init__(
        self,
        url: str,
        model: str,
        *,
        api_key_variable: str = "OPENAI_API_KEY",
        concurrency: int = 4,
        retries: int = 5,
        timeout: float = 300,
        extra_body: Mapping[str, Any] | None = None,
    ) -> None:
        parts = urlsplit(url)
        if parts.username or parts.password:
            raise ValueError(f"url must hold no credentials; put the key in ${api_key_variable}")
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ValueError(f"url must start with http:// or https://, got {url!r}")
        route = parts.path.rstrip("/").removesuffix("/chat/completions") + "/chat/completions"
        self.model = model
        self._url = parts._replace(path=route).geturl()
        self._shown_url = parts._replace(path=route, query="").geturl()
        self._api_key_variable = api_key_variable
        self._concurrency = check_integer("concurrency", concurrency, 1, 1024)
        self._retries = check_integer("retries", retries, 0)
        self._timeout = check_number("timeout", timeout, "(0, inf)")
        self._extra_body = dict(extra_body or {})
        # Learnt from the server's replies.
        self._honours_n = True
        self._length_field = "max_tokens"
        self._is_known_to_sample = False
        self._sampling_switch: dict[str, str] = {}

    def _identity(self) -> list[Any]:
        """What decides the replies, for a cache."""
        return [self._shown_url, self.model, self._extra_body]

    def _draw(self, draws: Sequence[Draw]) -> list[list[Reply] | ValueError]:
        """The replies to each draw, or the ValueError with which the server rejected it.

        Raises ConnectionError for a fault that is not one request's, such as a wrong key.
        """
        results = self._gather(draws)
        sampled = [
            replies
            for draw, replies in zip(draws, results, strict=True)
            if draw.temperature > 0
            and draw.count > 1
            and isinstance(replies, list)
            and any(reply.text for reply in replies)
        ]
        self._is_known_to_sample |= any(len(set(replies)) > 1 for replies in sampled)
        if self._is_known_to_sample or not sampled:
            return results
        # Equal replies mean a confident model only if the server samples at all.
        if self._samples(draws[0].max_tokens):
            return results
        self._sampling_switch = _FORCE_SAMPLING
        if self._samples(draws[0].max_tokens):
            return self._gather(draws)
        self._sampling_switch = {}
        raise ConnectionError(
            f"{self._shown_url} gives one reply whatever the temperature and seed, so every answer "
            "would look certain; turn sampling on, and any cache of replies off"
        )

    def _samples(self, max_tokens: int) -> bool:
        (replies,) = self._gather([Draw(_OPEN_QUESTION, 4, 1.0, 1.0, max(max_tokens, 24), 0)])
        self._is_known_to_sample = isinstance(replies, list) and len(set(replies)) > 1
        return self._is_known_to_sample

    def _gather(self, draws: Sequence[Draw]) -> list[list[Reply] | ValueError]:
        """Asks for all of a draw's replies at once, then singly for those still missing."""
        replies: list[list[Reply]] = [[] for _ in draws]
        errors: dict[int, ValueError] = {}
        stop, has_answered = threading.Event(), threading.Event()

        def request(index: int, first: int, count: int) -> list[Reply]:
            if stop.is_set() or index in errors:
                return []
            try:
                result = self._request(session, draws[index], first, count)
            except ValueError as error:
                if count == 1:  # otherwise the server may object only to `n`
                    errors[index] = error
                faults = sum(isinstance(each, _Fault) for each in list(errors.values()))
                if has_answered.is_set() or faults < min(len(draws), _FAULTS_BEFORE_GIVING_UP):
                    return []
                try:  # a plain question shows whether the server fails on everything
                    self._request(session, replace(draws[index], messages=_OPEN_QUESTION), 0, 1)
                except (ValueError, ConnectionError):
                    stop.set()
                    raise ConnectionError(str(error)) from None
                result = []
            except ConnectionError:
                stop.set()
                raise
            has_answered.set()
            return result

        def run(requests: list[tuple[int, int, int]]) -> None:
            futures = [(job[0], pool.submit(request, *job)) for job in requests]
            for index, future in futures:
                replies[index] += future.result()

        session, pool = self._session(), ThreadPoolExecutor(self._concurrency)
        try:
            if self._honours_n:
                run([(index, 0, draw.count) for index, draw in enumerate(draws)])
            missing = [
                (index, first, 1)
                for index, draw in enumerate(draws)
                for first in range(len(replies[index]), draw.count)
                if index not in errors
            ]
            run(missing)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
            session.close()
        self._honours_n &= all(index in errors for index, _, _ in missing)
        return [errors.get(index, replies[index]) for index in range(len(draws))]

    def _session(self) -> Any:
        # Loaded here, to keep `import stanchion` quick.
        from requests import Session, adapters
        from urllib3 import Retry

        retry = Retry(
            self._retries,
            allowed_methods=["POST"],
            status_forcelist=_RETRIED_STATUSES,
            backoff_factor=0.5,
            backoff_jitter=0.25,
            raise_on_status=False,
        )
        session = Session()
        adapter = adapters.HTTPAdapter(max_retries=retry, pool_maxsize=self._concurrency)
        session.mount(f"{urlsplit(self._url).scheme}://", adapter)
        return session

    def _request(self, session: Any, draw: Draw, first: int, count: int) -> list[Reply]:
        length_field = self._length_field
        body = (
            {
                "model": self.model,
                "messages": draw.messages,
                "n": count if count > 1 else None,
                "temperature": draw.temperature,
                "top_p": draw.top_p,
                length_field: draw.max_tokens,
                # Servers that honour the seed would repeat themselves if two requests shared it.
                "seed": zlib.crc32(f"{draw.seed} {first} {draw.messages}".encode()) >> 1,
            }
            | self._sampling_switch
            | self._extra_body
        )
        try:
            reply = self._post(session, {k: v for k, v in body.items() if v is not None})
        except ValueError as error:
            # OpenAI's newer models demand a name that older servers would silently ignore.
            if length_field != "max_tokens" or "Use 'max_completion_tokens'" not in str(error):
                raise
            self._length_field = "max_completion_tokens"
            return self._request(session, draw, first, count)
        try:
            replies = [
                Reply(
                    (c["message"].get("content") or "").strip(), c.get("finish_reason") == "length"
                )
                for c in reply.json()["choices"][:count]
            ]
        except (ValueError, KeyError, TypeError, AttributeError):
            replies = []
        if not replies:
            raise _Fault(f"{self._shown_url} did not answer with a chat completion")
        return replies

    def _post(self, session: Any, body: dict[str, Any]) -> Any:
        key = os.environ.get(self._api_key_variable, "").strip()
        if not (key.isascii() and key.isprintable()):
            raise ConnectionError(f"${self._api_key_variable} must be printable ASCII")
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        try:
            reply = session.post(self._url, json=body, headers=headers, timeout=self._timeout)
        except OSError as error:
            raise ConnectionError(
                f"no reply from {self._shown_url} after {self._retries + 1} tries "
                f"({type(error).__name__})"
            ) from None
        if reply.ok:
            return reply
        detail = reply.text.replace(key, "[key]") if key else reply.text
        kind = _ROW_ERRORS.get(reply.status_code, ConnectionError)
        raise kind(f"{self._shown_url} answered {reply.status_code}: {detail[:300]}")
