"""All that the async client does otherwise than the sync one, whose twin this is."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager
from typing import Any, TypeVar

import grpc

from ._endpoint import Target

T = TypeVar("T")
Headers = tuple[tuple[str, str], ...]

sleep = asyncio.sleep


async def blocking(work: Callable[[], T]) -> T:
    return await asyncio.to_thread(work)


@asynccontextmanager
async def alongside(work: Callable[[], Awaitable[None]]) -> AsyncIterator[None]:
    task = asyncio.ensure_future(work())
    try:
        yield
        await task
    finally:
        task.cancel()


class Channel:
    def __init__(self, to: Target) -> None:
        self._channel: Any = (
            grpc.aio.secure_channel(to.address, to.tls, to.options)
            if to.tls
            else grpc.aio.insecure_channel(to.address, to.options)
        )

    async def call(self, path: str, request: bytes | Iterator[bytes], headers: Headers) -> bytes:
        if isinstance(request, bytes):
            return bytes(await self._channel.unary_unary(path)(request, metadata=headers))
        return bytes(await self._channel.stream_unary(path)(request, metadata=headers))

    async def stream(self, path: str, request: bytes, headers: Headers) -> AsyncIterator[bytes]:
        call = self._channel.unary_stream(path)(request, metadata=headers)
        try:
            async for reply in call:
                yield reply
        finally:
            call.cancel()

    async def close(self) -> None:
        await self._channel.close()
