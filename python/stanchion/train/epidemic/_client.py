"""Pulls one peer's model, and believes nothing about the reply."""

import asyncio
import logging
import time
from dataclasses import dataclass
from typing import Any

import grpc
import numpy as np
from numpy.typing import NDArray

from stanchion.train.epidemic import _wire
from stanchion.train.epidemic._peers import Peer

_RETRY_SECONDS, _SILENT_SECONDS = 0.1, 10.0
# A peer that itself waits for a faulty one must not be given up on first.
_PATIENCES_FOR_A_WAITING_PEER = 3

log = logging.getLogger("stanchion.train.epidemic")


class PullError(Exception):
    """Its text is the cause."""


class _Unreachable(PullError):
    """Which a peer that is yet to start may be."""


@dataclass(frozen=True)
class Terms:
    """What a reply must be, and how long it may take."""

    layout: bytes
    dtype: np.dtype[Any]
    size: int
    rounds: int
    timeout: float
    patience: float
    started: float  # on the monotonic clock


class Client:
    """All its methods run on the network's event loop."""

    def __init__(self, peer: Peer, tls: tuple[Any, str] | None, terms: Terms) -> None:
        self._terms, self._patience, self._has_answered = terms, terms.patience, False
        self._name, address = peer.name, peer.address
        self._model_bytes = terms.size * terms.dtype.itemsize
        options: list[tuple[str, object]] = [
            ("grpc.max_receive_message_length", _wire.HEADER.size + self._model_bytes),
            ("grpc.initial_reconnect_backoff_ms", 100),
            ("grpc.max_reconnect_backoff_ms", 1000),
            ("grpc.client_idle_timeout_ms", 60_000),  # a large network would run out of sockets
            ("grpc.use_local_subchannel_pool", 1),
            ("grpc.enable_http_proxy", 0),
            ("grpc.enable_retries", 0),
            _wire.NO_COMPRESSION,
        ]
        if tls is None:
            self._channel = grpc.aio.insecure_channel(f"dns:///{address}", options)
        else:
            options.append(("grpc.ssl_target_name_override", tls[1]))
            self._channel = grpc.aio.secure_channel(f"dns:///{address}", tls[0], options)
        self._call = self._channel.unary_unary(f"/{_wire.SERVICE}/{_wire.METHOD}")

    async def close(self) -> None:
        await self._channel.close()

    async def pull(self, number: int) -> tuple[int, NDArray[Any]]:
        """The round of the peer's model, which is `number` or later, and the model."""
        served, body = await self._await_round(number, self._patience)
        if not number <= served <= self._terms.rounds:
            raise PullError(f"it sent round {served} for round {number}")
        if len(body) != self._model_bytes:
            raise PullError(f"it sent {len(body):,} bytes for a model of {self._model_bytes:,}")
        model = np.frombuffer(body, self._terms.dtype)
        if not np.isfinite(model).all():
            raise PullError("its model holds NaN or infinity")
        self._patience = min(2 * self._patience, self._terms.patience)
        return served, model

    async def await_end(self) -> None:
        self._has_answered = True  # so that one who has left is not taken for one yet to start
        await self._await_round(self._terms.rounds + 1, self._patience)

    async def _await_round(self, number: int, patience: float) -> tuple[int, memoryview]:
        terms, began, has_warned = self._terms, time.monotonic(), False
        request, allowed = _wire.REQUEST.pack(number, int(500 * terms.timeout)), patience
        while True:
            asked = time.monotonic()
            try:
                served, body = await self._ask(request)
            except _Unreachable as error:
                if self._has_answered or time.monotonic() > terms.started + terms.patience:
                    raise
                if not has_warned and asked - terms.started > _SILENT_SECONDS:
                    has_warned = True
                    log.warning("waiting for peer %s to start: %s", self._name, error)
                began = time.monotonic()
            else:
                if served not in (_wire.STEPPING, _wire.WAITING):
                    return served, body
                if served == _wire.WAITING:
                    allowed = _PATIENCES_FOR_A_WAITING_PEER * patience
                if (waited := time.monotonic() - began) >= allowed:
                    # Or a peer that always says so would cost that long in every round.
                    self._patience /= 2
                    raise PullError(f"it was still busy after {waited:.1f} s")
            await asyncio.sleep(asked + _RETRY_SECONDS - time.monotonic())

    async def _ask(self, request: bytes) -> tuple[int, memoryview]:
        terms = self._terms
        try:
            reply: bytes = await self._call(request, timeout=terms.timeout)
        except grpc.aio.AioRpcError as error:
            code, details = error.code(), ascii((error.details() or "")[-160:])
            if code == grpc.StatusCode.DEADLINE_EXCEEDED:
                raise _Unreachable(f"it did not answer within {terms.timeout:g} s") from None
            if code == grpc.StatusCode.UNAVAILABLE:
                raise _Unreachable(f"it cannot be reached: {details}") from None
            if code == grpc.StatusCode.RESOURCE_EXHAUSTED:
                raise PullError(f"its reply is larger than the model: {details}") from None
            raise PullError(f"it answered {code.name}: {details}") from None
        self._has_answered = True
        if len(reply) < _wire.HEADER.size:
            raise PullError(f"it sent {len(reply)} bytes, which is no reply")
        served, layout = _wire.HEADER.unpack_from(reply)
        if layout != terms.layout:
            raise PullError("its model has other parameters or precision, or it plans other rounds")
        return served, memoryview(reply)[_wire.HEADER.size :]
