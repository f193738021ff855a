"""sbx and its peers. Every commit is durable when it returns, and no checkout is synced."""

import os
import select
import signal
import socket
import struct
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Protocol

from .data import apparent_size, disk_usage
from .limits import Work
from .process import Arg, Failure, Run, command, environment, timed


class Sbx:
    """The sbx binary, with a store of its own."""

    def __init__(self, binary: Path, store: Path) -> None:
        self.binary, self.store = binary, store
        self.env = {"SBX_STORE": str(store)}

    def __call__(self, *args: Arg, cwd: Path | None = None) -> Run:
        return command(self.binary, *args, cwd=cwd or self.store.parent, env=self.env)

    def timed(self, *args: Arg, cwd: Path | None = None) -> Run:
        return timed(self.binary, *args, cwd=cwd or self.store.parent, env=self.env)

    def peak_memory(self, *args: Arg, cwd: Path | None = None) -> int:
        # A child of ours would start out with this process's own peak.
        report = self.store.with_suffix(".peak")
        measure = ("/usr/bin/time", "-f", "%M", "-o", report)
        command(*measure, self.binary, *args, cwd=cwd or self.store.parent, env=self.env)
        return int(report.read_text()) * 1024

    def size(self) -> int:
        return apparent_size(self.store)

    @contextmanager
    def serving(self, *args: Arg) -> Iterator[Path]:
        """Runs `sbx serve`, and gives the path of the store's socket. Nothing of it stays."""
        log = self.store.with_suffix(".log")
        words = [str(word) for word in (self.binary, "serve", *args)]
        with log.open("w") as sink:
            server = subprocess.Popen(words, env=environment(self.env), stdout=sink, stderr=sink)
        try:
            deadline = time.monotonic() + 60
            while (path := self._listening_socket()) is None:
                if server.poll() is not None or time.monotonic() > deadline:
                    raise Failure(f"sbx serve did not start:\n{log.read_text()}")
                time.sleep(0.01)
            yield path
        finally:
            with suppress(Failure):
                for mounted in self("mount", "-q").stdout.splitlines():
                    self("unmount", mounted)
            self._stop_holder()
            server.terminate()
            server.wait()

    def _stop_holder(self) -> None:
        """Its caches would warm the next run. An older binary has no `serve --stop`."""
        with socket.socket(socket.AF_UNIX) as probe, suppress(OSError):
            probe.connect(str(self.store / "holder/requests.sock"))
            pid, _, _ = struct.unpack(
                "3i", probe.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
            )
            probe.close()
            with os.fdopen(os.pidfd_open(pid), "rb") as process:
                signal.pidfd_send_signal(process.fileno(), signal.SIGTERM)
                select.select([process], [], [])

    def _listening_socket(self) -> Path | None:
        for path in filter(Path.is_socket, self.store.glob("*")):
            with socket.socket(socket.AF_UNIX) as probe:
                if probe.connect_ex(str(path)) == 0:
                    return path
        return None


def commit_work(stats: Any, read_bytes: int, scanned_files: int = 0) -> Work:
    """What a commit with these `stats` cannot avoid: two syncs, its data and then its record."""
    return Work(
        read_bytes=read_bytes,
        hashed_bytes=read_bytes,
        compressed_bytes=stats["new_bytes"],
        synced_bytes=stats["stored_bytes"],
        scanned_files=scanned_files,
        syncs=2 if stats["stored_bytes"] else 0,
    )


class Peer(Protocol):
    """Times are in seconds. `names` are relative to `source`, and "." is all of it."""

    def commit(self, source: Path, *names: str) -> float: ...
    def checkout(self, target: Path) -> float: ...
    def size(self) -> int: ...


class Restic:
    def __init__(self, home: Path, repository: str = "", **env: str) -> None:
        self.repository = home / "repository"
        self.env = {
            "RESTIC_REPOSITORY": repository or str(self.repository),
            "RESTIC_CACHE_DIR": str(home / "cache"),
            "RESTIC_PASSWORD": "benchmark",
            **env,
        }
        command("restic", "init", env=self.env)

    def commit(self, source: Path, *names: str) -> float:
        return timed("restic", "backup", "-q", *names, cwd=source, env=self.env).seconds

    def checkout(self, target: Path) -> float:
        restore = ("restic", "restore", "-q", "latest", "--sparse", "--target", target)
        return timed(*restore, env=self.env).seconds

    def size(self) -> int:
        return apparent_size(self.repository)


class Borg:
    """Unencrypted and with zstd, as sbx is. `page_chunks` cuts at every 4 KiB, as sbx does."""

    def __init__(self, home: Path, page_chunks: bool = False) -> None:
        self.repository = home / "repository"
        self.env = {"BORG_REPO": str(self.repository), "BORG_BASE_DIR": str(home)}
        self.options = ["--compression", "zstd,3"]
        if page_chunks:
            self.options += ["--chunker-params", "fixed,4096", "--sparse"]
        self.archives = 0
        command("borg", "init", "--encryption", "none", env=self.env)

    def commit(self, source: Path, *names: str) -> float:
        self.archives += 1
        create = ("borg", "create", *self.options, f"::{self.archives}", *names)
        return timed(*create, cwd=source, env=self.env).seconds

    def checkout(self, target: Path) -> float:
        target.mkdir()
        extract = ("borg", "extract", "--sparse", f"::{self.archives}")
        return timed(*extract, cwd=target, env=self.env).seconds

    def size(self) -> int:
        return apparent_size(self.repository)


class Git:
    """The repository lies outside the tree. Git keeps no owners, devices, times or xattrs."""

    _SETTINGS = """
        [core]
        fsync = committed,reference
        fsyncMethod = batch
        [gc]
        auto = 0
        [maintenance]
        auto = false
        [user]
        name = benchmark
        email = benchmark@example.com
    """

    def __init__(self, home: Path) -> None:
        self.repository = home / "repository"
        (home / "settings").write_text(self._SETTINGS)
        self.env = {
            "GIT_DIR": str(self.repository),
            "GIT_CONFIG_GLOBAL": str(home / "settings"),
            "GIT_CONFIG_NOSYSTEM": "1",
        }
        command("git", "init", "-q", "--bare", "--template=", env=self.env)

    def __call__(self, tree: Path, *args: Arg, **env: str) -> float:
        return timed("git", "--work-tree", tree, *args, cwd=tree, env=self.env | env).seconds

    def commit(self, source: Path, *names: str) -> float:
        added = self(source, "add", "--all", "--force", *names)
        return added + self(source, "commit", "-q", "--allow-empty", "-m", "step")

    def rollback(self, tree: Path, rev: str) -> float:
        return self(tree, "reset", "-q", "--hard", rev)

    def checkout(self, target: Path) -> float:
        target.mkdir()
        return self(target, "read-tree", "-u", "--reset", "HEAD", GIT_INDEX_FILE=f"{target}.index")

    def size(self) -> int:
        return apparent_size(self.repository)


class Cp:
    """A whole copy for each commit, of which only the last is kept."""

    def __init__(self, home: Path) -> None:
        self.home = home
        self.sizes: list[int] = []

    def commit(self, source: Path, *names: str) -> float:
        previous = self._latest()
        copy = self.home / str(len(self.sizes) + 1)
        copy.mkdir()
        seconds = timed("cp", "-a", *names, copy, cwd=source).seconds
        seconds += command("sync", "--file-system", copy).seconds
        self.sizes.append(disk_usage(copy))
        command("rm", "-rf", previous)
        return seconds

    def checkout(self, target: Path) -> float:
        return timed("cp", "-a", self._latest(), target).seconds

    def size(self) -> int:
        return sum(self.sizes)

    def _latest(self) -> Path:
        return self.home / str(len(self.sizes))
