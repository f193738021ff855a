"""A program in a sandbox."""

import secrets
import signal
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress

from .. import _io_async as io
from .. import api, errors
from .._results import Output
from .._wire import PIECE_BYTES
from .connection import AsyncConnection


class AsyncProcess:
    """It outlives the server, and its streams lose and repeat no byte."""

    def __init__(self, connection: AsyncConnection, scope: api.Scope) -> None:
        self._connection, self._scope = connection, scope
        self._read = self._written = 0
        self.id = secrets.token_hex(8)
        self.exit: api.ProcessExit | None = None
        """Set once all its output has been read."""

    async def _start(self, program: api.Program, *, detach: bool = False) -> None:
        request = api.StartProcessRequest(
            scope=self._scope, process=self.id, program=program, detach=detach
        )
        await self._connection.call(request, api.StartProcessReply)

    @asynccontextmanager
    async def _running(self, program: api.Program, input: Iterable[bytes]) -> AsyncIterator[None]:
        """Feeds it `input`, and kills it if the block is left before it has ended."""

        async def feed() -> None:
            try:
                for data in input:
                    if not await self.write(data):
                        return
            except Exception:
                # The end of its input would tell it that nothing is missing.
                await self.kill()
                raise
            if program.stdin:
                await self.write(b"", close=True)

        await self._start(program)
        try:
            async with io.alongside(feed):
                yield
        finally:
            if self.exit is None:
                with suppress(errors.SbxError):
                    await self.kill()

    async def output(self) -> AsyncIterator[Output]:
        """What has not been read yet, until it ends."""
        while self.exit is None:
            request = api.ReadProcessRequest(scope=self._scope, process=self.id, offset=self._read)
            reply = await self._connection.call(request, api.ReadProcessReply)
            self._read = reply.next_offset - sum(len(piece.data) for piece in reply.output)
            for piece in reply.output:
                self._read += len(piece.data)
                yield Output(piece.data, piece.is_stderr)
            self.exit = reply.exit if reply.HasField("exit") else None

    async def wait(self) -> api.ProcessExit:
        """Drops the rest of its output."""
        async for _ in self.output():
            pass
        return self.exit or api.ProcessExit()

    async def write(self, data: bytes, *, close: bool = False) -> bool:
        """Waits until it has taken `data`, and returns whether it takes more."""
        for start in range(0, len(data) or 1, PIECE_BYTES):
            request = api.WriteProcessRequest(
                scope=self._scope,
                process=self.id,
                offset=self._written,
                data=data[start : start + PIECE_BYTES],
                close=close and start + PIECE_BYTES >= len(data),
            )
            if (await self._connection.call(request, api.WriteProcessReply)).closed:
                return False
            self._written += len(request.data)
        return not close

    async def kill(self, number: int = signal.SIGKILL) -> None:
        """Signals its whole group."""
        request = api.SignalProcessRequest(scope=self._scope, process=self.id, signal=number)
        await self._connection.call(request, api.SignalProcessReply)
