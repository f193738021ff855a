"""Live VMs, beside Firecracker alone on plain files. Needs KVM and SBX_FIRECRACKER."""

import json
import os
import random
import re
import socket
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from statistics import median

from harness import MIB, PAGE, Bench, Failure, Row, Skip, Unit, at_most, check, command, warm
from harness.data import text

GUEST_SOURCE = Path(__file__).parent.parent / "tests/vm/guest/guest.c"
GUEST_FLAGS = (
    "-O2 -ffreestanding -nostdlib -static -no-pie -fno-pie -mgeneral-regs-only -mno-red-zone "
    "-fno-stack-protector -fcf-protection=none -Wl,-Ttext-segment=0x1000000"
)
FREE_PAGE = 0x2000
DIRTY_PAGES = MIB // PAGE
BARE = "Firecracker"


def run(bench: Bench) -> None:
    if "SBX_FIRECRACKER" not in os.environ or not os.access("/dev/kvm", os.R_OK | os.W_OK):
        raise Skip("needs KVM, and a Firecracker named by SBX_FIRECRACKER")
    mib = bench.pick(1024, 64)
    if bench.wants("pause", "commit", "restore", "restore-deep", "forks-memory"):
        with closing(Lab(bench, mib)) as lab, lab.sbx.serving():
            lab.prepare()
            if bench.wants("pause", "commit"):
                commits(bench, lab, "", "1 GiB")
            if bench.wants("restore", "restore-deep"):
                restores(bench, lab)
            if bench.wants("forks-memory"):
                forks(bench, lab)
    if bench.wants("pause-large", "commit-large"):
        with closing(Lab(bench, 4 * mib)) as lab, lab.sbx.serving():
            lab.prepare()
            commits(bench, lab, "-large", "4 GiB")


def wait_for(what: str, ready: Callable[[], bool]) -> None:
    deadline = time.monotonic() + 300
    while not ready():
        check(time.monotonic() < deadline, f"gave up waiting for {what}")
        time.sleep(0.0001)


def ask(vm: Path, line: str) -> int:
    """Sends a command of guest.c to the console in `vm`, and returns the reply."""
    with (vm / "console.log").open("rb") as log:
        start = log.seek(0, os.SEEK_END)
        (vm / "console.in").write_text(line + "\n")
        wait_for(f"an answer to {line}", lambda: b"\n" in os.pread(log.fileno(), 64, start))
        return int(log.read().strip(b"=\n"), 16)


def dirty(vm: Path, turn: int) -> None:
    """Overwrites 1 MiB with data that the store has not seen."""
    source = FREE_PAGE + (turn + 1) * DIRTY_PAGES
    ask(vm, f"c {FREE_PAGE:x} {DIRTY_PAGES:x} {source:x}")


class Bare:
    """Firecracker with no sbx, restored from plain files."""

    def __init__(self, binary: Path, home: Path, files: Path) -> None:
        self.home = home
        (home / "disks").symlink_to(files / "disks")
        (home / "log").touch()
        os.mkfifo(home / "console.in")
        console = os.open(home / "console.in", os.O_RDWR | os.O_NONBLOCK)
        os.sync()
        self.started = time.perf_counter()
        with (home / "console.log").open("wb") as log:
            args = [str(binary), "--api-sock", "api", "--log-path", "log"]
            self.process = subprocess.Popen(args, cwd=home, stdin=console, stdout=log)
        os.close(console)
        self.api = socket.socket(socket.AF_UNIX)
        wait_for("Firecracker", lambda: self.api.connect_ex(str(home / "api")) == 0)
        self.call(
            "PUT /snapshot/load",
            snapshot_path=str(files / "vmstate"),
            mem_backend={"backend_type": "File", "backend_path": str(files / "memory")},
            track_dirty_pages=True,
            resume_vm=True,
        )

    def call(self, request: str, **fields: object) -> None:
        body = json.dumps(fields)
        message = f"{request} HTTP/1.1\r\nContent-Length: {len(body)}\r\n\r\n{body}"
        self.api.sendall(message.encode())
        reply = self.api.recv(1 << 16)
        if not reply.startswith(b"HTTP/1.1 204"):
            raise Failure(f"Firecracker answered {request} with {reply!r}")

    def diff(self) -> float:
        os.sync()
        start = time.perf_counter()
        self.call("PATCH /vm", state="Paused")
        self.call(
            "PUT /snapshot/create",
            snapshot_type="Diff",
            snapshot_path="state",
            mem_file_path="diff",
        )
        self.call("PATCH /vm", state="Resumed")
        seconds = time.perf_counter() - start
        for name in ("state", "diff"):
            (self.home / name).unlink()
        return seconds

    def close(self) -> None:
        self.api.close()
        self.process.kill()
        self.process.wait()


class Lab:
    """A guest full of data, as the branch `full` and as the plain files in `files`."""

    def __init__(self, bench: Bench, mib: int) -> None:
        self.bench, self.sbx, self.mib = bench, bench.sbx(), mib
        self.binary = Path(os.environ["SBX_FIRECRACKER"]).resolve()
        self.home = bench.directory()
        self.files = self.home / "files"
        self.started, self.began = 0, 0.0

    def prepare(self) -> None:
        command("gcc", *GUEST_FLAGS.split(), GUEST_SOURCE, "-o", self.home / "guest")
        (self.home / "disk").write_bytes(text(random.Random(1), MIB))
        config = {
            "boot-source": {"kernel_image_path": "guest", "boot_args": ""},
            "drives": [{"drive_id": "data", "path_on_host": "disk", "is_root_device": False}],
            "machine-config": {"vcpu_count": 1, "mem_size_mib": self.mib},
        }
        (self.home / "vm.json").write_text(json.dumps(config))
        with self.running("--config", "vm.json") as vm:
            ask(vm, "n")
            self.sbx("commit", cwd=vm)
        self.sbx("checkout", "main", "--repo", "vm", "--to", self.files)

        # The guest is too slow to fill its own memory where its code is emulated.
        block = bytearray(text(random.Random(0), 8 * MIB))
        with (self.files / "memory").open("r+b") as memory:
            for start in range(memory.seek(FREE_PAGE * PAGE), self.mib * MIB, len(block)):
                for at in range(0, len(block), PAGE):
                    block[at + 8 : at + 16] = (start + at).to_bytes(8)
                memory.write(block)
        machine = self.sbx("show", "main", "--repo", "vm", "--json").json()["commit"]["machine"]
        parts = ["--memory", "memory", "--vmstate", "vmstate", "--disk", "data=disks/data"]
        target = ("--repo", "vm", "--branch", "full", "--machine", machine)
        self.sbx("commit", *target, *parts, cwd=self.home / "files")
        warm(self.files / "memory")

    @contextmanager
    def running(self, *source: str) -> Iterator[Path]:
        self.started += 1
        vm = self.home / f"vm-{self.started}"
        where = ("--repo", "vm", "--to", vm, "--firecracker-bin", self.binary)
        os.sync()
        self.began = time.perf_counter()
        self.sbx("vm", "start", *source, *where, cwd=self.home)
        try:
            yield vm
        finally:
            self.sbx("vm", "stop", "--discard", cwd=vm)

    def bare(self) -> Bare:
        return Bare(self.binary, self.bench.directory(), self.files)

    def close(self) -> None:
        command("rm", "-rf", self.files)


def commits(bench: Bench, lab: Lab, suffix: str, size: str) -> None:
    pauses, wholes, bares = [], [], []
    with lab.running("full", "-b", "steps") as vm, closing(lab.bare()) as bare:
        for turn in range(bench.pick(31, 2)):
            dirty(bare.home, turn)
            bares.append(bare.diff())
            dirty(vm, turn)
            commit = lab.sbx.timed("commit", "--json", cwd=vm)
            pauses.append(commit.json()["paused_micros"] / 1e6)
            wholes.append(commit.seconds)
        checksum = f"s {FREE_PAGE:x} {DIRTY_PAGES:x}"
        with lab.running("steps") as restored:
            check(ask(restored, checksum) == ask(bare.home, checksum), "the commit differs")
    peers = {BARE: median(bares)}
    title = f"Pause for a commit of 1 MiB, {size} guest"
    bench.report(Row(f"pause{suffix}", title, median(pauses), peers, [at_most(1.5)]))
    title = f"Whole durable commit of 1 MiB, {size} guest"
    bench.report(Row(f"commit{suffix}", title, median(wholes), peers, [at_most(2.5)]))


def restores(bench: Bench, lab: Lab) -> None:
    depth = bench.pick(1000, 3) if bench.wants("restore-deep") else 1
    with lab.running("full", "-b", "deep") as vm:
        for step in range(1, depth + 1):
            ask(vm, f"w {FREE_PAGE + 7 * step:x} 4 {step:x}")
            lab.sbx("commit", cwd=vm)

    def with_sbx(rev: str, fills: int) -> float:
        with lab.running(rev) as vm:
            check(ask(vm, "n") == fills, f"the guest of {rev} is not where it was committed")
            return time.perf_counter() - lab.began

    def alone() -> float:
        with closing(lab.bare()) as bare:
            ask(bare.home, "n")
            return time.perf_counter() - bare.started

    turns = [
        (with_sbx("full", 0), with_sbx("deep", depth), alone()) for _ in range(bench.pick(21, 1))
    ]
    first, deep, bare = (median(times) for times in zip(*turns, strict=True))
    title = "From a commit to the guest's first answer"
    bench.report(Row("restore", title, first, {BARE: bare}, [at_most(1.5)]))
    bench.report(Row("restore-deep", "The same at depth 1,000", deep, {BARE: bare}, [at_most(1.5)]))


def resident(pids: Sequence[int]) -> int:
    """The processes' memory together, with each shared page counted once."""
    rollups = "".join(Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in pids)
    return sum(int(kib) for kib in re.findall(r"^Pss: +(\d+)", rollups, re.MULTILINE)) * 1024


def forks(bench: Bench, lab: Lab) -> None:
    count, pages = bench.pick((32, 256 * DIRTY_PAGES), (2, 16 * DIRTY_PAGES))
    read = f"t {FREE_PAGE:x} {pages:x}"

    def pids() -> list[int]:
        vms = lab.sbx("vm", "list", "--json").json()["vms"]
        return [vm["pid"] for vm in vms if vm["state"] == "running"]

    with lab.running("full") as source:
        expected = ask(source, read)
        one = resident(pids())
        lab.sbx("fork", "HEAD", "-n", count, "--to", lab.home / "forks", cwd=source)
    vms = [lab.home / "forks" / str(n + 1) for n in range(count)]
    try:
        check(all(ask(vm, read) == expected for vm in vms), "a fork reads other pages")
        together = resident(pids())
    finally:
        for vm in vms:
            lab.sbx("vm", "stop", "--discard", cwd=vm)
    title = "Memory of 32 forks that read the same 256 MiB"
    bench.report(Row("forks-memory", title, together, {"one VM": one}, [at_most(2)], Unit.BYTES))
