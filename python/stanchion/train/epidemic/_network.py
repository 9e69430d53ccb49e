"""A node's server and clients, on a thread of their own so that they answer during a step."""

import asyncio
import threading
from collections.abc import Coroutine, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, TypeVar

from numpy.typing import NDArray

from stanchion.train.epidemic._client import Client, PullError, Terms
from stanchion.train.epidemic._peers import Peer
from stanchion.train.epidemic._server import Server
from stanchion.train.epidemic._tls import Credentials

Result = TypeVar("Result")
Reply = tuple[int, NDArray[Any]] | PullError

_FAREWELLS_AT_ONCE = 64


class Network:
    def __init__(self, peers: Sequence[Peer], credentials: Credentials | None, terms: Terms):
        self._peers, self._credentials, self._terms = peers, credentials, terms
        self._server = Server(terms.layout)
        self._clients: dict[int, Client] = {}

    @contextmanager
    def listening(self, address: str) -> Iterator[None]:
        with ExitStack() as stack:
            self._loop = asyncio.new_event_loop()
            stack.callback(self._loop.close)
            thread = threading.Thread(target=self._loop.run_forever, daemon=True)
            thread.start()
            stack.callback(thread.join)
            stack.callback(self._loop.call_soon_threadsafe, self._loop.stop)
            tls = self._credentials.for_server() if self._credentials else None
            self._run(self._server.start(address, tls))
            stack.callback(lambda: self._run(self._close()))
            yield

    def publish(self, number: int, model: NDArray[Any]) -> None:
        self._run(self._server.publish(number, model.tobytes()))

    def pull(self, number: int, indices: Sequence[int]) -> list[Reply]:
        async def pull_one(index: int) -> Reply:
            try:
                return await self._client(index).pull(number)
            except PullError as error:
                return error

        async def pull_all() -> list[Reply]:
            self._server.is_pulling = True
            replies = await asyncio.gather(*map(pull_one, indices))
            self._server.is_pulling = False
            return replies

        return self._run(pull_all())

    def outlast(self, indices: Sequence[int]) -> None:
        """Goes on serving until these peers are done too, or fail."""
        turns = asyncio.Semaphore(_FAREWELLS_AT_ONCE)

        async def await_one(index: int) -> None:
            async with turns:
                with suppress(PullError):
                    await self._client(index).await_end()
                await self._clients.pop(index).close()

        async def await_all() -> None:
            await self._server.declare_done()
            await asyncio.gather(*map(await_one, indices))

        self._run(await_all())

    def _client(self, index: int) -> Client:
        if index not in self._clients:
            tls = self._credentials.for_peer(index) if self._credentials else None
            self._clients[index] = Client(self._peers[index], tls, self._terms)
        return self._clients[index]

    async def _close(self) -> None:
        await self._server.stop()
        for client in [*self._clients.values()]:
            await client.close()
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def _run(self, work: Coroutine[Any, Any, Result]) -> Result:
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()  # after Ctrl-C
