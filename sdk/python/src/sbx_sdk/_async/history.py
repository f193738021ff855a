"""Commits, branches and remotes."""

from __future__ import annotations

import os
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from .. import api, errors
from .._wire import PIECE_BYTES, raw, texts
from .connection import AsyncConnection

_CONFLICTED = (api.MERGE_OUTCOME_CONFLICTED, api.MERGE_OUTCOME_IN_PROGRESS)


class AsyncHistory:
    """What a branch and a sandbox have in common. An empty revision is the newest commit."""

    def __init__(self, connection: AsyncConnection, scope: api.Scope) -> None:
        self._connection, self._scope = connection, scope

    async def resolve(self, rev: str = "") -> str:
        request = api.ResolveRequest(scope=self._scope, rev=rev)
        return (await self._connection.call(request, api.ResolveReply)).id

    async def show(self, rev: str = "") -> api.ShowReply:
        request = api.ShowRequest(scope=self._scope, rev=rev)
        return await self._connection.call(request, api.ShowReply)

    async def log(
        self,
        rev: str = "",
        *,
        where: Sequence[str] = (),
        paths: Sequence[str] = (),
        since: str = "",
        all_branches: bool = False,
    ) -> AsyncIterator[api.Commit]:
        """Newest first. `where` has conditions on metadata, such as `score>=0.5`."""
        request = api.LogRequest(
            scope=self._scope,
            rev=rev,
            conditions=where,
            paths=map(raw, paths),
            since=since,
            all=all_branches,
        )
        async for page in self._connection.pages(request, api.LogReply):
            for commit in page.commits:
                yield commit

    async def diff(
        self, old: str = "HEAD~1", new: str = "HEAD", *, paths: Sequence[str] = ()
    ) -> AsyncIterator[api.Change]:
        """Each changed path, with its patch."""
        request = api.DiffRequest(
            scope=self._scope, old=old, new=new, paths=map(raw, paths), detail=api.DIFF_DETAIL_PATCH
        )
        start = b""
        async for reply in self._connection.stream(request, api.DiffReply):
            start += reply.patch_start
            for change in reply.changes:
                change.patch, start = start + change.patch, b""
                yield change

    async def ls(
        self, path: str = "", rev: str = "", *, recursive: bool = False
    ) -> AsyncIterator[api.Entry]:
        """A directory of a commit."""
        request = api.ListFilesRequest(
            scope=self._scope, rev=await self.resolve(rev), path=raw(path), recursive=recursive
        )
        async for page in self._connection.pages(request, api.ListFilesReply):
            for entry in page.entries:
                yield entry

    async def cat(self, path: str, rev: str = "") -> AsyncIterator[bytes]:
        """A file of a commit, piece by piece."""
        request = api.ReadFileRequest(scope=self._scope, rev=rev, path=raw(path))
        async for reply in self._connection.stream(request, api.ReadFileReply):
            yield reply.data

    async def annotate(self, annotations: Mapping[str, object], rev: str = "") -> None:
        """Adds metadata that `log` can search, and leaves the commit's id as it is."""
        request = api.AnnotateRequest(scope=self._scope, rev=rev, annotations=texts(annotations))
        with suppress(errors.AlreadyDone):
            await self._connection.call(request, api.AnnotateReply)

    async def tag(self, name: str, rev: str = "") -> str:
        request = api.CreateRefRequest(scope=self._scope, kind=api.REF_KIND_TAG, name=name, rev=rev)
        try:
            return (await self._connection.call(request, api.CreateRefReply)).id
        except errors.AlreadyDone:
            return await self.resolve(name)

    async def rollback(self, rev: str = "") -> api.RollbackReply:
        """Goes back to `rev`. Unsaved work becomes a safety commit, and `undo` reverses it all."""
        request = api.RollbackRequest(scope=self._scope, rev=rev and await self.resolve(rev))
        try:
            return await self._connection.call(request, api.RollbackReply)
        except errors.AlreadyDone:
            return api.RollbackReply(id=await self.resolve())

    async def undo(self) -> api.UndoReply:
        try:
            return await self._connection.call(api.UndoRequest(scope=self._scope), api.UndoReply)
        except errors.AlreadyDone:
            return api.UndoReply()

    async def merge(
        self,
        other: AsyncHistory | str,
        *,
        message: str = "",
        ours: Sequence[str] = (),
        theirs: Sequence[str] = (),
        resolutions: Mapping[str, bytes] = {},
    ) -> api.MergeReply:
        """Takes in a revision, or another sandbox as it is now.

        Conflicts raise `MergeConflict` and change nothing, unless a glob in `ours` or `theirs`
        settles them, or `resolutions` has the path's contents.
        """
        rev = await (self.resolve(other) if isinstance(other, str) else other._latest())
        await self._latest()
        settled = [
            api.Resolution(path=raw(path), kind=api.RESOLUTION_KIND_CONTENT, content=content)
            for path, content in resolutions.items()
        ]
        options = api.MergeOptions(message=message, ours=ours, theirs=theirs, resolutions=settled)
        for dry_run in (True, False):
            request = api.MergeRequest(scope=self._scope, rev=rev, options=options, dry_run=dry_run)
            try:
                reply = await self._connection.call(request, api.MergeReply)
            except errors.AlreadyDone:
                reply = await self._connection.call(request, api.MergeReply)
            if reply.outcome == api.MERGE_OUTCOME_IN_PROGRESS and not dry_run:
                abort = api.AbortMergeRequest(scope=self._scope)
                await self._connection.call(abort, api.MergeReply)
            if reply.outcome in _CONFLICTED:
                raise errors.MergeConflict(reply)
        return reply

    async def push(self, remote: str = "", *, all_branches: bool = False) -> api.TransferReply:
        request = api.PushRequest(scope=self._scope, remote=remote, all=all_branches)
        return await self._connection.call(request, api.TransferReply)

    async def export(
        self, to: str | os.PathLike[str], rev: str = "", *, bundle: bool = False
    ) -> None:
        """Writes a commit's files as a local tar archive, or its whole history as a bundle."""
        kind = api.ARCHIVE_FORMAT_BUNDLE if bundle else api.ARCHIVE_FORMAT_TAR
        request = api.ExportRequest(scope=self._scope, rev=rev, format=kind)
        partial = Path(f"{os.fspath(to)}.partial")
        try:
            with partial.open("wb") as file:
                async for reply in self._connection.stream(request, api.ExportReply):
                    file.write(reply.data)
            partial.replace(to)
        finally:
            partial.unlink(missing_ok=True)

    async def _latest(self) -> str:
        """A commit that has all its work."""
        return await self.resolve()


class AsyncRepo(AsyncHistory):
    """One branch of a repo, with no sandbox."""

    async def branches(self, prefix: str = "") -> dict[str, str]:
        """Their commits, by name."""
        return await self._refs(api.REF_KIND_BRANCH, prefix)

    async def tags(self, prefix: str = "") -> dict[str, str]:
        return await self._refs(api.REF_KIND_TAG, prefix)

    async def _refs(self, kind: api.RefKind, prefix: str) -> dict[str, str]:
        request = api.ListRefsRequest(scope=self._scope, kind=kind, prefix=prefix)
        pages = self._connection.pages(request, api.ListRefsReply)
        return {ref.name: ref.id async for page in pages for ref in page.refs}

    async def delete_branch(self, name: str) -> None:
        request = api.DeleteRefRequest(scope=self._scope, name=name)
        with suppress(errors.AlreadyDone):
            await self._connection.call(request, api.DeleteRefReply)

    async def add_remote(self, remote: api.Remote) -> None:
        request = api.AddRemoteRequest(scope=self._scope, remote=remote)
        with suppress(errors.AlreadyDone):
            await self._connection.call(request, api.RemoteReply)

    async def remotes(self) -> list[api.Remote]:
        request = api.ListRemotesRequest(scope=self._scope)
        return list((await self._connection.call(request, api.ListRemotesReply)).remotes)

    async def pull(self, remote: str = "", *, all_branches: bool = False) -> api.TransferReply:
        request = api.PullRequest(scope=self._scope, remote=remote, all=all_branches)
        return await self._connection.call(request, api.TransferReply)

    async def import_archive(self, path: str | os.PathLike[str]) -> str:
        """Commits a local image, tar archive or bundle to the branch."""
        part = api.ImportStreamRequest
        with Path(path).open("rb") as file:

            def parts() -> Iterator[api.ImportStreamRequest]:
                yield part(header=api.ImportRequest(scope=self._scope))
                offset = 0
                while data := os.pread(file.fileno(), PIECE_BYTES, offset):
                    offset += len(data)
                    yield part(data=data)
                yield part(finish=True)

            try:
                return (await self._connection.send(part, parts, api.ImportReply)).id
            except errors.AlreadyDone:
                return await self.resolve()
