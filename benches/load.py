"""Many clients of the Python SDK at work on containers, while the server is restarted."""

import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from statistics import quantiles
from typing import TypeVar

from harness import Bench, Row, Sbx, Skip, Unit, at_most, check
from harness.process import environment
from sbx_sdk import Client, api

T = TypeVar("T")


class Worker:
    """One client. Each round runs, execs, commits, forks and removes."""

    def __init__(self, address: str) -> None:
        self.client = Client(address, patience=300)
        self.seconds: list[float] = []
        self.acknowledged: list[tuple[str, bytes]] = []

    def timed(self, call: Callable[[], T]) -> T:
        start = time.perf_counter()
        result = call()
        self.seconds.append(time.perf_counter() - start)
        return result

    def round(self) -> None:
        box = self.timed(lambda: self.client.run(template="base", kind="container"))
        self.timed(lambda: box.exec(f"echo {box.branch} >>/steps", commit=False))
        self.acknowledged.append((self.timed(box.commit), f"{box.branch}\n".encode()))
        [fork] = self.timed(box.fork)
        read = self.timed(lambda: fork.exec("cat /steps", commit=False)).stdout
        check(read == f"{box.branch}\n", f"a fork of {box.branch} holds {read!r}")
        self.timed(fork.remove)
        self.timed(box.remove)

    def work(self, until: float) -> None:
        while time.monotonic() < until:
            self.round()


def serve(sbx: Sbx) -> subprocess.Popen[bytes]:
    words = [str(sbx.binary), "serve", "--log-level", "warn"]
    return subprocess.Popen(words, env=environment(sbx.env), stderr=sys.stderr)


def resident_bytes(pid: int) -> int:
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")


def import_busybox(bench: Bench, sbx: Sbx) -> None:
    root = bench.directory()
    (root / "bin").mkdir()
    shutil.copy(shutil.which("busybox") or "busybox", root / "bin")
    for name in ("sh", "cat"):
        (root / "bin" / name).symlink_to("busybox")
    sbx("commit", "--repo", "base", "--dir", root)


def run(bench: Bench) -> None:
    if not os.access("/dev/fuse", os.W_OK):
        raise Skip("needs /dev/fuse")
    clients, seconds = bench.pick((64, 300), (3, 3))
    sbx = bench.sbx()
    import_busybox(bench, sbx)
    address, server = f"unix:{sbx.store}/sbx.sock", serve(sbx)
    workers = [Worker(address) for _ in range(clients)]
    # The peak in each half of each server's life.
    peaks: list[int] = []
    try:
        start = time.monotonic()
        with ThreadPoolExecutor(clients) as pool:
            jobs = [pool.submit(worker.work, start + seconds) for worker in workers]
            for ending in (signal.SIGTERM, signal.SIGKILL, None):
                peaks += [peak_for(server.pid, seconds / 6) for _ in range(2)]
                if ending:
                    server.send_signal(ending)
                    server.wait()
                    server = serve(sbx)
            for job in jobs:
                job.result()
        elapsed = time.monotonic() - start
        check_nothing_is_lost_or_left(sbx, workers)
    finally:
        sbx("serve", "--stop", "--all")
        server.wait()

    times = [time for worker in workers for time in worker.seconds]
    title = f"{clients} clients: operations a second"
    bench.report(Row("rate", title, len(times) / elapsed, unit=Unit.COUNT))
    bench.report(Row("p99", "their 99th percentile", quantiles(times, n=100)[-1]))
    early = {"in the first halves": float(max(peaks[::2]))}
    title = "a server's memory in the second half of its life"
    bench.report(Row("memory", title, max(peaks[1::2]), early, [at_most(1.2)], Unit.BYTES))


def peak_for(pid: int, seconds: float) -> int:
    until, peak = time.monotonic() + seconds, 0
    while time.monotonic() < until:
        time.sleep(0.1)
        peak = max(peak, resident_bytes(pid))
    return peak


def check_nothing_is_lost_or_left(sbx: Sbx, workers: list[Worker]) -> None:
    client = workers[0].client
    repo = client.repo("sandboxes")
    for commit, text in (pair for worker in workers for pair in worker.acknowledged):
        check(b"".join(repo.cat("/steps", commit)) == text, f"{commit} has lost its step")
    check(client.call(api.VerifyRequest(), api.VerifyReply).ok, "the store is damaged")
    check(not list(client.sandboxes()), "sandboxes are left")
    placed = f"{sbx.store}/placed"
    check(placed not in Path("/proc/mounts").read_text(), "mounts are left")
    left = [it.name for it in Path("/proc").glob("[0-9]*") if belongs_to_a_sandbox(it, sbx.store)]
    check(not left, f"processes are left: {left}")


def belongs_to_a_sandbox(process: Path, store: Path) -> bool:
    """The agent's file is among bubblewrap's arguments, and is mounted in each container."""
    agent = f"/{store.parent.name}/{store.name}/sandboxes/agent-".encode()
    with suppress(OSError):
        return any(agent in (process / name).read_bytes() for name in ("cmdline", "mountinfo"))
    return False
