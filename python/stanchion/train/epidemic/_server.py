"""Serves a node's models of the last few rounds."""

import asyncio
from contextlib import suppress
from typing import Any

import grpc

from stanchion.train.epidemic import _wire

KEPT_ROUNDS = 8
_LONGEST_HOLD = 60.0


class Server:
    """All its methods run on the network's event loop."""

    def __init__(self, layout: bytes) -> None:
        self._layout = layout
        self._replies: dict[int, bytes] = {}
        self._is_done = self.is_pulling = False
        self._changed = asyncio.Condition()

    async def start(self, address: str, credentials: grpc.ServerCredentials | None) -> None:
        call = {_wire.METHOD: grpc.unary_unary_rpc_method_handler(self._answer)}
        self._server = grpc.aio.server(
            handlers=[grpc.method_handlers_generic_handler(_wire.SERVICE, call)],
            options=[
                ("grpc.so_reuseport", 0),  # or two nodes would share a port unawares
                ("grpc.max_receive_message_length", _wire.REQUEST.size),
                _wire.NO_COMPRESSION,
            ],
        )
        try:
            if credentials is None:
                self._server.add_insecure_port(address)
            else:
                self._server.add_secure_port(address, credentials)
        except RuntimeError:
            raise OSError(
                f"cannot listen on {address}: it is in use, or is no address of this machine"
            ) from None
        await self._server.start()

    async def stop(self) -> None:
        await self._server.stop(grace=0.5)

    async def publish(self, number: int, model: bytes) -> None:
        async with self._changed:
            self._replies[number] = _wire.HEADER.pack(number, self._layout) + model
            if len(self._replies) > KEPT_ROUNDS:
                del self._replies[min(self._replies)]
            self._changed.notify_all()

    async def declare_done(self) -> None:
        async with self._changed:
            self._is_done = True
            self._changed.notify_all()

    async def _answer(self, request: bytes, context: Any) -> bytes:
        if len(request) != _wire.REQUEST.size:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "malformed request")
        number, milliseconds = _wire.REQUEST.unpack(request)
        with suppress(TimeoutError):
            async with asyncio.timeout(min(milliseconds / 1e3, _LONGEST_HOLD)), self._changed:
                await self._changed.wait_for(lambda: self._is_done or self._newest() >= number)
        if self._newest() >= max(number, 1):
            # A caller that has fallen far behind gets the newest model, and catches up.
            return self._replies.get(number, self._replies[self._newest()])
        busy = _wire.WAITING if self.is_pulling else _wire.STEPPING
        return _wire.HEADER.pack(number if self._is_done else busy, self._layout)

    def _newest(self) -> int:
        return max(self._replies, default=0)
