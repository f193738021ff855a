"""A sandbox, and its steps."""

import secrets
import shlex
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Self

from .. import api, errors
from .._keepalive import Keepalive
from .._results import ExecResult, Output, Tail
from .._wire import duration, raw, texts, variables
from .connection import AsyncConnection
from .files import AsyncFiles
from .history import AsyncHistory
from .process import AsyncProcess

# How much of a command, and of its output, a commit keeps.
_MAX_RECORDED = 65_536


class AsyncSandbox(AsyncHistory):
    """Leaving a `with` block removes it and its forks. Their branches stay."""

    def __init__(
        self,
        connection: AsyncConnection,
        keepalive: Keepalive,
        workspace: api.Workspace,
        expire: float,
    ) -> None:
        super().__init__(connection, api.Scope(dir=workspace.dir))
        self.repo, self.branch, self.kind = workspace.repo, workspace.branch, workspace.kind
        self.files = AsyncFiles(connection, self._scope)
        self._keepalive, self._expire = keepalive, expire
        self._claim = keepalive.claim(self._scope, expire) if expire else None
        self._forks: list[AsyncSandbox] = []
        self._is_removed = False

    def __repr__(self) -> str:
        return f"<{self.kind} sandbox {self.branch} of {self.repo}>"

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        try:
            while self._forks:
                await self._forks.pop().__aexit__()
        finally:
            await self.remove()

    async def exec(
        self,
        command: str | Sequence[str],
        *,
        input: str | bytes | Iterable[bytes] | None = None,
        env: Mapping[str, str] = {},
        cwd: str = "",
        user: str = "",
        timeout: float | None = None,
        commit: bool = True,
        metadata: Mapping[str, object] = {},
        on_output: Callable[[Output], object] | None = None,
        max_output: int = 16 << 20,
    ) -> ExecResult:
        """Runs a line in `/bin/sh`, or words with no shell, and commits whatever it did.

        `on_output` gets all output as it comes. The result has the last `max_output` bytes of
        each stream.
        """
        program = _program(command, env, cwd, user, timeout, stdin=input is not None)
        input = input.encode() if isinstance(input, str) else input
        process, started = AsyncProcess(self._connection, self._scope), time.monotonic()
        stdout, stderr, recorded = Tail(max_output), Tail(max_output), Tail(_MAX_RECORDED)
        async with process._running(program, [input] if isinstance(input, bytes) else input or ()):
            async for piece in process.output():
                (stderr if piece.is_stderr else stdout).add(piece.data)
                recorded.add(piece.data)
                if on_output:
                    on_output(piece)
        exit = await process.wait()
        line = command if isinstance(command, str) else shlex.join(command)
        line = raw(line[:_MAX_RECORDED]).decode(errors="replace")
        elapsed = round((time.monotonic() - started) * 1000)
        facts = {**metadata, "command": line, "exit_code": exit.code, "duration_ms": elapsed}
        return ExecResult(
            exit_code=exit.code,
            stdout=stdout.text(),
            stderr=stderr.text(),
            commit=await self._commit(line, facts, bytes(recorded.data)) if commit else None,
            timed_out=exit.timed_out,
            truncated=stdout.truncated or stderr.truncated,
        )

    async def start(
        self,
        command: str | Sequence[str],
        *,
        env: Mapping[str, str] = {},
        cwd: str = "",
        user: str = "",
        timeout: float | None = None,
        stdin: bool = False,
        detach: bool = True,
    ) -> AsyncProcess:
        """Leaves a program running. Unless it is detached, it waits for its output to be read."""
        process = AsyncProcess(self._connection, self._scope)
        await process._start(_program(command, env, cwd, user, timeout, stdin), detach=detach)
        return process

    async def commit(self, message: str = "", metadata: Mapping[str, object] = {}) -> str:
        """If nothing has changed, it gives the commit that is already there."""
        return await self._commit(message, metadata, None)

    async def _commit(
        self, message: str, metadata: Mapping[str, object], output: bytes | None
    ) -> str:
        request = api.CommitRequest(
            scope=self._scope, message=message, metadata=texts(metadata), output=output
        )
        try:
            return (await self._connection.call(request, api.CommitReply)).id
        except errors.AlreadyDone:
            return await self.resolve()

    async def fork(self, count: int = 1, *, rev: str = "", prefix: str = "") -> list[Self]:
        """Independent copies of it as it is now, or at `rev`, on `prefix/1` and so on."""
        prefix = prefix or f"{self.branch}-{secrets.token_hex(3)}"
        request = api.ForkRequest(
            scope=self._scope, rev=rev, count=count, prefix=prefix, place=True
        )
        try:
            made = list((await self._connection.call(request, api.ForkReply)).forks)
        except errors.AlreadyDone:
            names = [f"{prefix}/{number + 1}" for number in range(count)]
            made = [await find(self._connection, self.repo, name) for name in names]
        forks = [type(self)(self._connection, self._keepalive, it, self._expire) for it in made]
        self._forks = [fork for fork in self._forks if not fork._is_removed or fork._forks]
        self._forks += forks
        return forks

    async def status(self) -> api.StatusReply:
        return await self._connection.call(api.StatusRequest(scope=self._scope), api.StatusReply)

    async def suspend(self) -> str:
        """Commits it and frees its memory. The next command wakes it."""
        request = api.SuspendVmRequest(scope=self._scope)
        try:
            return (await self._connection.call(request, api.SuspendVmReply)).id
        except errors.AlreadyDone:
            return (await self._connection.call(request, api.SuspendVmReply)).id

    async def resume(self) -> None:
        await self._connection.call(api.ResumeVmRequest(scope=self._scope), api.ResumeVmReply)

    async def remove(self, *, delete_branch: bool = False) -> None:
        """Ends it. Unsaved work becomes a safety commit."""
        if self._is_removed:
            return
        request = api.RemoveWorkspaceRequest(
            dir=self._scope.dir, delete=True, with_branch=delete_branch
        )
        with suppress(errors.AlreadyDone, errors.NotFound):
            await self._connection.call(request, api.RemoveWorkspaceReply)
        self._is_removed, self._claim = True, None

    async def _latest(self) -> str:
        return await self.commit("Before a merge")


async def find(connection: AsyncConnection, repo: str, branch: str) -> api.Workspace:
    request = api.StatusRequest(scope=api.Scope(repo=repo, branch=branch), max_changes=1)
    return (await connection.call(request, api.StatusReply)).workspace


def _program(
    command: str | Sequence[str],
    env: Mapping[str, str],
    cwd: str,
    user: str,
    timeout: float | None,
    stdin: bool,
) -> api.Program:
    return api.Program(
        command=map(raw, ["/bin/sh", "-c", command] if isinstance(command, str) else command),
        env=map(raw, variables(env)),
        workdir=raw(cwd),
        user=user,
        timeout=duration(timeout),
        stdin=stdin,
    )
