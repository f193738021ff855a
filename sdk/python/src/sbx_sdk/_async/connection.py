"""Calls that go on across a restart of the server."""

import hashlib
import itertools
import logging
import random
import secrets
import time
from collections.abc import AsyncIterator, Callable, Iterator
from typing import TypeVar

import grpc
from google.protobuf.message import Message

from .. import _io_async as io
from .. import errors
from .._endpoint import Endpoint
from .._wire import error_of, path_of

R = TypeVar("R", bound=Message)
Q = TypeVar("Q", bound=Message)

_log = logging.getLogger("sbx_sdk")


class AsyncConnection:
    def __init__(self, endpoint: Endpoint, patience: float) -> None:
        self.endpoint, self._patience = endpoint, patience
        self._channel: io.Channel | None = None

    async def call(self, request: Message, reply: type[R]) -> R:
        data = request.SerializeToString()
        return await self._call(path_of(type(request)), lambda: data, reply)

    async def send(self, kind: type[Q], requests: Callable[[], Iterator[Q]], reply: type[R]) -> R:
        """For a stream of requests, which is made afresh for each attempt."""
        return await self._call(
            path_of(kind), lambda: (part.SerializeToString() for part in requests()), reply
        )

    async def _call(
        self, path: str, request: Callable[[], bytes | Iterator[bytes]], reply: type[R]
    ) -> R:
        # With this id, the server answers a repeat without doing the work again.
        headers = (*self.endpoint.headers, ("sbx-request-id", secrets.token_hex(16)))
        failures: list[float] = []
        while True:
            channel = await self._open()
            try:
                return _decode(reply, await channel.call(path, request(), headers))
            except grpc.RpcError as failure:
                await self._recover(failure, failures)

    async def stream(self, request: Message, reply: type[R]) -> AsyncIterator[R]:
        """After a break it starts over, and goes on only if all that it has given comes again."""
        path, data = path_of(type(request)), request.SerializeToString()
        given, digest = 0, hashlib.sha256().digest()
        failures: list[float] = []
        while True:
            channel, seen, numbers = await self._open(), hashlib.sha256(), itertools.count(1)
            try:
                async for message in channel.stream(path, data, self.endpoint.headers):
                    seen.update(message)
                    number = next(numbers)
                    if number == given and seen.digest() != digest:
                        break
                    if number > given:
                        given, digest, failures = number, seen.digest(), []
                        yield _decode(reply, message)
            except grpc.RpcError as failure:
                await self._recover(failure, failures)
                continue
            if seen.digest() != digest:
                raise errors.Conflict("the stream broke, and what it was reading has changed")
            return

    async def pages(self, request: Message, reply: type[R]) -> AsyncIterator[R]:
        while True:
            page = await self.call(request, reply)
            yield page
            if not (token := getattr(page, "next_page_token", "")):
                return
            request.page_token = token  # type: ignore[attr-defined]

    async def close(self) -> None:
        channel, self._channel = self._channel, None
        if channel:
            await channel.close()

    async def _open(self) -> io.Channel:
        if self._channel is None:
            target = await io.blocking(self.endpoint.find)
            self._channel = self._channel or io.Channel(target)
        return self._channel

    async def _recover(self, failure: grpc.RpcError, failures: list[float]) -> None:
        """Raises, unless another attempt is worth making. `failures` has the times of the last."""
        error = error_of(failure)
        failures.append(time.monotonic())
        if not isinstance(error, errors.Unavailable) or _is_distrust(error):
            raise error from None
        if failures[-1] - failures[0] > self._patience:
            raise error from None
        if self.endpoint.is_local:
            await io.blocking(self.endpoint.find)
        await io.sleep(min(0.5, 0.02 * len(failures)) * random.uniform(0.5, 1))


def _is_distrust(error: errors.SbxError) -> bool:
    """gRPC reports a certificate that it refuses as it does a server that is away."""
    return any(words in error.message for words in ("CERTIFICATE_VERIFY", "ostname Verification"))


def _decode(kind: type[R], data: bytes) -> R:
    reply = kind.FromString(data)
    for warning in getattr(reply, "warnings", ()):
        _log.warning("%s", warning)
    return reply
