"""The way in."""

import os
import secrets
from collections.abc import AsyncIterator, Mapping, Sequence
from pathlib import Path
from typing import Literal, Self, TypeVar

from google.protobuf.message import Message

from .. import api, errors
from .._endpoint import Endpoint
from .._keepalive import Keepalive
from .._wire import duration, raw, variables
from .connection import AsyncConnection
from .history import AsyncRepo
from .sandbox import AsyncSandbox, find

R = TypeVar("R", bound=Message)


class AsyncClient:
    """One server. The first three arguments default to SBX_SERVER, SBX_TOKEN and SBX_TLS_CA.

    With no address, it finds or starts the local store's server. A call waits for a server that
    is away for `patience` seconds, and takes effect once however often it is sent.
    """

    def __init__(
        self,
        address: str | None = None,
        token: str | None = None,
        *,
        tls_ca: str | os.PathLike[str] | None = None,
        patience: float = 60,
    ) -> None:
        endpoint = Endpoint(address, token, tls_ca)
        self._connection = AsyncConnection(endpoint, patience)
        self._keepalive = Keepalive(endpoint)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Its sandboxes run on until they expire."""
        self._keepalive.close()
        await self._connection.close()

    async def run(
        self,
        image: str | os.PathLike[str] = "main",
        *,
        kind: Literal["vm", "gvisor", "container"] | None = None,
        template: str = "",
        repo: str = "",
        branch: str = "",
        env: Mapping[str, str] = {},
        user: str = "",
        workdir: str = "",
        cpus: int = 0,
        memory: str = "",
        network: Literal["none", "public"] | None = None,
        allow: Sequence[str] = (),
        publish: Sequence[str] = (),
        idle: float | None = None,
        expire: float | None = 600,
    ) -> AsyncSandbox:
        """Starts a sandbox on a new branch.

        `image` is a reference to a registry, a revision of `template` or of `repo`, or the `Path`
        of an archive on the server's host. The sandbox is suspended after `idle` seconds unused.
        It is committed and removed `expire` seconds after this program has let go of it or died.
        """
        branch = branch or f"box-{secrets.token_hex(5)}"
        request = api.RunRequest(
            scope=api.Scope(repo=repo, branch=branch),
            image=os.fspath(image),
            archive=b"" if isinstance(image, str) else raw(Path(image).absolute()),
            template=template,
            kind=kind,
            env=variables(env),
            user=user,
            workdir=workdir,
            cpus=cpus,
            memory=memory,
            network=network,
            allow=allow,
            publish=publish,
            idle=duration(idle),
            expire=duration(expire),
        )
        try:
            workspace = (await self.call(request, api.RunReply)).sandbox.workspace
        except errors.AlreadyDone as done:
            workspace = await find(self._connection, done.details["repo"], branch)
        return AsyncSandbox(self._connection, self._keepalive, workspace, expire or 0)

    async def sandboxes(self, repo: str = "") -> AsyncIterator[AsyncSandbox]:
        """All that the caller may see, whoever started them."""
        async for page in self._connection.pages(api.ListVmsRequest(repo=repo), api.ListVmsReply):
            for it in page.vms:
                expire = it.expire_millis / 1000
                yield AsyncSandbox(self._connection, self._keepalive, it.workspace, expire)

    async def sandbox(self, repo: str, branch: str) -> AsyncSandbox:
        async for sandbox in self.sandboxes(repo):
            if sandbox.branch == branch:
                return sandbox
        hint = "if it has expired, `run` starts another from that branch"
        raise errors.NotFound(f"no sandbox follows {branch!r} in {repo!r}", "NOT_FOUND", hint)

    def repo(self, name: str, branch: str = "") -> AsyncRepo:
        return AsyncRepo(self._connection, api.Scope(repo=name, branch=branch))

    async def call(self, request: Message, reply: type[R]) -> R:
        """Any call of the API that has one request and one reply."""
        return await self._connection.call(request, reply)
