"""All that the sync client does otherwise than the async one, whose twin this is."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

import grpc

from ._endpoint import Target

T = TypeVar("T")
Headers = tuple[tuple[str, str], ...]

sleep = time.sleep


def blocking(work: Callable[[], T]) -> T:
    return work()


@contextmanager
def alongside(work: Callable[[], None]) -> Iterator[None]:
    pool = ThreadPoolExecutor(1)
    try:
        future = pool.submit(work)
        yield
        future.result()
    finally:
        pool.shutdown(wait=False)


class Channel:
    def __init__(self, to: Target) -> None:
        self._channel: Any = (
            grpc.secure_channel(to.address, to.tls, to.options)
            if to.tls
            else grpc.insecure_channel(to.address, to.options)
        )

    def call(self, path: str, request: bytes | Iterator[bytes], headers: Headers) -> bytes:
        if isinstance(request, bytes):
            return bytes(self._channel.unary_unary(path)(request, metadata=headers))
        return bytes(self._channel.stream_unary(path)(request, metadata=headers))

    def stream(self, path: str, request: bytes, headers: Headers) -> Iterator[bytes]:
        call = self._channel.unary_stream(path)(request, metadata=headers)
        try:
            yield from call
        finally:
            call.cancel()

    def close(self) -> None:
        self._channel.close()
