"""The client for OpenAI-compatible servers."""

import asyncio
import os
import threading
import warnings
import zlib
from collections.abc import Awaitable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar
from urllib.parse import urlsplit

from stanchion._options import check_integer, check_number
from stanchion.common.lm import completions
from stanchion.common.lm.completions import SPELLINGS, Dialect
from stanchion.common.lm.messages import NoReplyError, Outcome, Reply, Request, Sampling

if TYPE_CHECKING:
    from stanchion.common.lm.connection import Connection

Result = TypeVar("Result")

_PLAIN = Request(
    [{"role": "user", "content": "Say hello."}], Sampling(temperature=0.5, top_p=0.9, max_tokens=32)
)
_OPEN_QUESTION = [{"role": "user", "content": "Make up ten unrelated words, and say nothing else."}]
_INVALID = (400, 422)
_DRAWS_WITHOUT_N = 50  # after it was rejected, until it is tried again
_CONNECTING = threading.Lock()


class ChatServer:
    """A model behind an OpenAI-compatible `/chat/completions` route. Threads may share it.

    Args:
        url: The API's base, such as "http://127.0.0.1:8000/v1".
        model: The model's name on that server.
        api_key_variable: The environment variable that holds the key, if one is needed.
        concurrency: The most requests in flight, from all threads together.
        retries: Further tries after a lost connection, a rate limit or a server error. The first
            is at once, and then the waits double from one second, or follow Retry-After.
        timeout: Seconds for a request, with all its tries and the waits between them.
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
        self._shown_url = parts._replace(path=route, query="").geturl()
        self._http = (
            parts._replace(path=route).geturl(),
            self._shown_url,
            api_key_variable,
            check_integer("concurrency", concurrency, 1, 1024),
            check_integer("retries", retries, 0),
            check_number("timeout", timeout, "(0, inf)"),
        )
        self._extra_body = dict(extra_body or {})
        self._key: str | None = None  # that of a proxy's client, in the place of the variable
        self._at_once = max(32, concurrency)
        self._open: Connection | None = None
        # Learnt from the server's replies.
        self._dialect: Dialect = {name: spellings[0] for name, spellings in SPELLINGS.items()}
        self._probes = self._draws_without_n = 0
        self._is_known_to_sample = False

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_open": None}

    @property
    def identity(self) -> list[Any]:
        """What decides the replies: the URL without its query, the model and the extra fields."""
        return [self._shown_url, self.model, self._extra_body]

    def draw(self, requests: Sequence[Request], *, deadline: float | None = None) -> list[Outcome]:
        """For each request its replies, or the ValueError that says why it alone has none.

        Args:
            deadline: Seconds for the whole call, waits for a free place included.

        Raises:
            ConnectionError: For a fault that is not one request's, such as a wrong key.
            TimeoutError: At the deadline.
        """
        future = self._submit(requests, deadline)
        try:
            return future.result()
        finally:
            future.cancel()

    async def adraw(
        self, requests: Sequence[Request], *, deadline: float | None = None
    ) -> list[Outcome]:
        """`draw`, to be awaited. Cancelling it ends its requests."""
        return await asyncio.wrap_future(self._submit(requests, deadline))

    @property
    def _connection(self) -> "Connection":
        from stanchion.common.lm.connection import Connection  # to keep `import stanchion` quick

        with _CONNECTING:
            if self._open is None or self._open.process != os.getpid():
                self._open = Connection(*self._http, self._key)
            return self._open

    def _submit(self, requests: Sequence[Request], deadline: float | None) -> Future[list[Outcome]]:
        if deadline is not None:
            check_number("deadline", deadline, "(0, inf)")
        if not all(isinstance(request, Request) for request in requests):
            raise TypeError("requests must be a list of stanchion.Request")
        sent = [Request(completions.as_sent(each.messages), each.sampling) for each in requests]
        return self._connection.submit(asyncio.wait_for(self._draw(sent), deadline))

    async def _draw(self, requests: list[Request]) -> list[Outcome]:
        outcomes = await _all(map(self._outcome, requests))
        sampled = [
            (request.sampling, replies)
            for request, replies in zip(requests, outcomes, strict=True)
            if request.sampling.temperature and isinstance(replies, list) and len(replies) > 1
            if any(reply.text for reply in replies)
        ]
        self._is_known_to_sample |= any(len(set(replies)) > 1 for _, replies in sampled)
        if sampled and not self._is_known_to_sample:
            await self._require_sampling(max(sampled[0][0].max_tokens, 24))
        return outcomes

    async def _require_sampling(self, max_tokens: int) -> None:
        """Equal replies mean a confident model only if the server samples at all."""
        sampling = Sampling(samples=4, temperature=1, max_tokens=max_tokens)
        if isinstance(replies := await self._outcome(Request(_OPEN_QUESTION, sampling)), list):
            if len(set(replies)) == 1:
                raise ConnectionError(
                    f"{self._shown_url} gives one reply whatever the temperature and seed, so "
                    "every answer would look certain; turn sampling on, and any cache off"
                )
            self._is_known_to_sample = True

    async def _outcome(self, request: Request) -> Outcome:
        try:
            replies, tokens_read = await self._first_replies(request)
            await self._require_whole_prompt(request, tokens_read)
            missing = range(len(replies), request.sampling.samples)
            replies += [
                more[0] for more, _ in await _all(self._ask(request, k, 1) for k in missing)
            ]
        except NoReplyError as error:
            return error
        if all(reply.truncated and not reply.text for reply in replies):
            return NoReplyError("the reply was cut off; raise max_tokens")
        return replies

    async def _first_replies(self, request: Request) -> tuple[list[Reply], int]:
        """All of them at once, if the server will. Some ignore `n`, and some reject it."""
        self._draws_without_n -= (count := request.sampling.samples) > 1
        if count == 1 or self._draws_without_n >= 0:
            return await self._ask(request, 0, 1)
        try:
            return await self._ask(request, 0, count)
        except NoReplyError as error:
            if error.status is None:
                raise
        found = await self._ask(request, 0, 1)
        self._draws_without_n = _DRAWS_WITHOUT_N
        return found

    async def _require_whole_prompt(self, request: Request, tokens_read: int) -> None:
        """Ollama cuts a prompt without a word. Then a longer one is counted as no longer."""
        if not completions.may_be_cut(request.messages, tokens_read):
            return
        longer = Request(completions.lengthened(request.messages), Sampling(max_tokens=16))
        more = 0
        with suppress(NoReplyError):  # a server that rejects a long prompt does not cut it
            more = (await self._ask(longer, 0, 1))[1]
        if 0 < more <= tokens_read:
            raise NoReplyError(
                "the server cut the prompt; raise its context length",
                f"{self._shown_url} cut the prompt to {tokens_read:,} tokens; raise its context",
            )

    async def _ask(self, request: Request, first: int, count: int) -> tuple[list[Reply], int]:
        # Servers that honour the seed would repeat themselves if two requests shared it.
        seed = zlib.crc32(f"{request.sampling.seed} {first} {request.messages}".encode()) >> 1
        request = Request(request.messages, replace(request.sampling, samples=count, seed=seed))
        async with self._connection.slots:
            dialect, probes = self._dialect, self._probes
            try:
                return await self._post(request, dialect)
            except NoReplyError as error:
                if error.status is None:
                    raise
                async with self._connection.probing:
                    if probes == self._probes:  # or another request has just done it
                        self._dialect = await self._working_dialect()
                        self._probes += 1
                if self._dialect == dialect:
                    raise
            return await self._post(request, self._dialect)

    async def _working_dialect(self) -> Dialect:
        """A plain question shows whether a request, a field or the server was at fault.

        Servers word their errors too differently to be read, so the fields are tried one by one.
        """
        if (first_error := await self._error_with(self._dialect)) is None:
            return self._dialect
        if first_error.status not in _INVALID:
            raise ConnectionError(str(first_error))
        dialect: Dialect = {}
        for name, spellings in SPELLINGS.items():
            for spelling in spellings:
                if await self._error_with(dialect | {name: spelling}) is None:
                    dialect[name] = spelling
                    break
            if not dialect:
                raise ConnectionError(str(first_error))
        return dialect

    async def _error_with(self, dialect: Dialect) -> NoReplyError | None:
        try:
            await self._post(_PLAIN, dialect)
        except NoReplyError as error:
            return error if error.status else None
        return None

    async def _post(self, request: Request, dialect: Dialect) -> tuple[list[Reply], int]:
        messages, sampling = request
        for name in ("temperature", "top_p"):
            if request is not _PLAIN and name not in dialect and getattr(sampling, name) != 1:
                warnings.warn(f"{self.model} takes no {name}, and uses its own", stacklevel=1)
        body = {"model": self.model, "messages": messages}
        body |= completions.sampling_fields(sampling, dialect) | self._extra_body
        content = await self._connection.post({k: v for k, v in body.items() if v is not None})
        replies, tokens_read = completions.read_completion(content, self._shown_url)
        return replies[: sampling.samples], tokens_read


async def _all(work: Iterable[Awaitable[Result]]) -> list[Result]:
    """As `gather`, but the first error ends the others."""
    tasks = [*map(asyncio.ensure_future, work)]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
