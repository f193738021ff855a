"""A running sandbox's files."""

import errno
import os
import tarfile
import tempfile
from collections.abc import AsyncIterator, Iterable
from functools import partial
from pathlib import Path

from .. import _io_async as io
from .. import api
from .._results import Tail
from .._wire import PIECE_BYTES, raw
from .connection import AsyncConnection
from .process import AsyncProcess

_READ = 'exec cat -- "$1"'
_WRITE = 'case $1 in */*) mkdir -p -- "${1%/*}/";; esac; exec tee -- "$1" >/dev/null'
# The sandbox's own PATH may lead to programs that another of its users can write.
_PLAIN = [b"PATH=/usr/bin:/bin", b"LC_ALL=C"]


class AsyncFiles:
    """Relative paths start from its working directory. A failure raises the usual `OSError`.

    What is written is in the next commit.
    """

    def __init__(self, connection: AsyncConnection, scope: api.Scope) -> None:
        self._connection, self._scope = connection, scope

    async def stream(self, path: str, *, user: str = "") -> AsyncIterator[bytes]:
        async for data in self._run(_script(_READ, path, user), path):
            yield data

    async def read(self, path: str, *, user: str = "") -> bytes:
        return b"".join([data async for data in self.stream(path, user=user)])

    async def read_text(self, path: str, *, user: str = "") -> str:
        return (await self.read(path, user=user)).decode()

    async def write(
        self, path: str, contents: str | bytes | Iterable[bytes], *, user: str = ""
    ) -> None:
        """Makes the directories above it too."""
        contents = contents.encode() if isinstance(contents, str) else contents
        pieces = [contents] if isinstance(contents, bytes) else contents
        await self._feed(_script(_WRITE, path, user), path, pieces)

    async def upload(self, local: str | os.PathLike[str], path: str) -> None:
        """Copies a file, or a directory's contents, in. This needs no program in the image."""
        source = Path(local).resolve()
        with tempfile.TemporaryFile() as spool:

            def pack() -> None:
                with tarfile.open(fileobj=spool, mode="w") as archive:
                    archive.add(source, "." if source.is_dir() else Path(local).name)
                spool.seek(0)

            await io.blocking(pack)
            pieces = iter(partial(spool.read, PIECE_BYTES), b"")
            await self._feed(api.Program(copy_in=raw(path)), path, pieces)

    async def download(self, path: str, local_dir: str | os.PathLike[str]) -> None:
        """Copies a file, or a directory's contents, into `local_dir`, and nowhere else."""
        with tempfile.TemporaryFile() as spool:

            def unpack() -> None:
                spool.seek(0)
                with tarfile.open(fileobj=spool, mode="r:") as archive:
                    archive.extractall(local_dir, filter="data")

            async for data in self._run(api.Program(copy_out=raw(path)), path):
                spool.write(data)
            await io.blocking(unpack)

    async def _feed(self, program: api.Program, path: str, input: Iterable[bytes]) -> None:
        program.stdin = True
        async for _ in self._run(program, path, input):
            pass

    async def _run(
        self, program: api.Program, path: str, input: Iterable[bytes] = ()
    ) -> AsyncIterator[bytes]:
        process, complaint = AsyncProcess(self._connection, self._scope), Tail(8192)
        async with process._running(program, input):
            async for piece in process.output():
                if piece.is_stderr:
                    complaint.add(piece.data)
                else:
                    yield piece.data
        if (await process.wait()).code != 0:
            raise _os_error(complaint.text().strip(), path)


def _script(script: str, path: str, user: str) -> api.Program:
    words = ["/bin/sh", "-ec", script, "sh", "./-" if path == "-" else path]
    return api.Program(command=map(raw, words), env=_PLAIN, user=user)


def _os_error(complaint: str, path: str) -> OSError:
    cause = complaint.rpartition(": ")[2].partition(" (os error")[0]
    code = next((code for code in errno.errorcode if os.strerror(code) == cause), None)
    return OSError(code, cause, path) if code else OSError(errno.EIO, complaint, path)
