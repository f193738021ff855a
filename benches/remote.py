"""Push, pull and lazy checkout on a loopback S3 server, beside restic."""

import json
import os
import random
import select
import shutil
import socket
import socketserver
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPConnection
from itertools import islice
from pathlib import Path
from statistics import median

from harness import (
    Bench,
    Figures,
    Restic,
    Row,
    Sbx,
    Skip,
    Unit,
    at_most,
    check,
    check_same_bytes,
    column,
    command,
    under,
)
from harness.data import regular_files
from harness.inputs import Replay
from harness.process import environment

HOST = "127.0.0.1"
KEYS = {
    "AWS_ACCESS_KEY_ID": "SBXBENCH",
    "AWS_SECRET_ACCESS_KEY": "sbx-bench-secret",
    "AWS_DEFAULT_REGION": "us-east-1",
}
VM = ("--repo", "vm")
VM_ROWS = ("later-upload", "pull")
LAZY_ROWS = ("lazy-bytes", "lazy-time")
LATENCY = 0.02


def run(bench: Bench) -> None:
    if not bench.wants(*VM_ROWS, *LAZY_ROWS):
        return
    corpus = bench.corpus
    if not shutil.which("weed"):
        raise Skip("needs SeaweedFS, which scripts/deps installs")
    with seaweed(bench.directory()) as port, Meter(port) as meter:
        threading.Thread(target=meter.serve_forever, daemon=True).start()
        if bench.wants(*VM_ROWS):
            vm_history(bench, meter, Replay(corpus.steps, bench.scale, bench.directory()))
        if bench.wants(*LAZY_ROWS):
            lazy_checkout(bench, meter, corpus.rootfs)
        meter.shutdown()


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0


def is_free(port: int) -> bool:
    with socket.socket() as probe, suppress(OSError):
        probe.bind((HOST, port))
        return True
    return False


def make_bucket(filer: int) -> bool:
    with suppress(OSError):
        connection = HTTPConnection(HOST, filer, timeout=30)
        connection.request("PUT", "/buckets/sbx/ready", bytes(8192))
        return connection.getresponse().status < 300
    return False


@contextmanager
def seaweed(home: Path) -> Iterator[int]:
    """Runs SeaweedFS on loopback, and gives its S3 port."""
    keys = {"accessKey": KEYS["AWS_ACCESS_KEY_ID"], "secretKey": KEYS["AWS_SECRET_ACCESS_KEY"]}
    identity = {"name": "bench", "credentials": [keys], "actions": ["Admin"]}
    (home / "s3.json").write_text(json.dumps({"identities": [identity]}))
    ports = list(islice(filter(is_free, range(random.randrange(12_000, 30_000), 32_000)), 8))
    parts = ("s3", "filer", "master", "volume")
    flags = [f"-{part}.port{grpc}" for part in parts for grpc in ("", ".grpc")]
    words = [
        *f"weed server -s3 -ip={HOST} -ip.bind={HOST} -master.telemetry=false".split(),
        *("-s3.port.iceberg=0", "-dir=.", "-s3.config=s3.json", "-master.raftHashicorp"),
        *("-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"),
        *("-volume.max=64", "-volume.minFreeSpace=64MiB", "-master.volumeSizeLimitMB=1024"),
        *(f"{flag}={port}" for flag, port in zip(flags, ports, strict=True)),
    ]
    with (home / "log").open("w") as log:
        env = environment({"HOME": str(home)})
        server = subprocess.Popen(words, cwd=home, env=env, stdout=log, stderr=log)
    try:
        deadline = time.monotonic() + 180
        while not (make_bucket(ports[2]) and is_listening(ports[0])):
            check(server.poll() is None and time.monotonic() < deadline, "SeaweedFS did not start")
            time.sleep(0.2)
        yield ports[0]
    finally:
        server.kill()
        server.wait()


@dataclass
class Count:
    """What crossed the wire, headers included."""

    requests: int = 0
    sent: int = 0
    received: int = 0


class Meter(socketserver.ThreadingTCPServer):
    """A relay to the S3 server that counts, and can delay each request."""

    daemon_threads = True
    request_queue_size = 128

    def __init__(self, upstream: int) -> None:
        super().__init__((HOST, 0), Relay)
        self.upstream, self.port = upstream, self.server_address[1]
        self.count, self.delay, self.lock = Count(), 0.0, threading.Lock()

    def take(self) -> Count:
        with self.lock:
            count, self.count = self.count, Count()
        return count


class Relay(socketserver.BaseRequestHandler):
    server: Meter

    def handle(self) -> None:
        meter, client = self.server, self.request
        with socket.create_connection((HOST, meter.upstream)) as upstream, suppress(OSError):
            for end in (client, upstream):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            was_answered = True
            while True:
                source = select.select([client, upstream], [], [])[0][0]
                if not (data := source.recv(1 << 20)):
                    return
                is_reply = source is upstream
                starts_request = was_answered and not is_reply
                was_answered = is_reply
                with meter.lock:
                    meter.count.requests += starts_request
                    meter.count.sent += 0 if is_reply else len(data)
                    meter.count.received += len(data) if is_reply else 0
                if starts_request:
                    time.sleep(meter.delay)
                (client if is_reply else upstream).sendall(data)


def host(bench: Bench, repo: str, port: int) -> Sbx:
    """A new store whose `repo` has a remote."""
    sbx = bench.sbx()
    sbx.env |= KEYS
    address = (f"s3://sbx/{repo}", "--endpoint", f"http://{HOST}:{port}")
    sbx("remote", "add", "origin", *address, "--repo", repo)
    return sbx


def vm_history(bench: Bench, meter: Meter, replay: Replay) -> None:
    sbx, vmstate = host(bench, "vm", meter.port), bench.directory() / "vmstate"
    vmstate.write_text("state")
    pushes = []
    for step in map(replay.at, range(len(replay))):
        files = ("--memory", step.memory, "--vmstate", vmstate, "--disk", f"root={step.disk}")
        sbx("commit", *VM, *files)
        meter.take()
        sbx("push", *VM)
        pushes.append(meter.take())
    pulls = []
    for _ in range(bench.pick(3, 1)):
        # Timed runs go straight to the server, so that the relay is not what is measured.
        other, out = host(bench, "vm", meter.upstream), bench.directory() / "out"
        pull = other.timed("pull", *VM)
        pulls.append(pull.seconds + other("checkout", "main", *VM, "--to", out).seconds)
        check_same_bytes(out / "memory", step.memory)
        check_same_bytes(out / "disks/root", step.disk)
        command("rm", "-rf", out, other.store)

    peers = {"restic": bench.peer("restic", lambda: measure_restic(bench, meter, replay))}
    later = sum(push.sent for push in pushes[1:])
    title, theirs = "S3: bytes uploaded for the later steps", column(peers, "later-upload")
    bench.report(Row("later-upload", title, later, theirs, [at_most(0.25)], Unit.BYTES))
    title = "S3: pull of every step, and checkout"
    bench.report(Row("pull", title, median(pulls), column(peers, "pull"), [at_most(0.7)]))


def measure_restic(bench: Bench, meter: Meter, replay: Replay) -> Figures:
    home = bench.directory()
    restic, sent = Restic(home, f"s3:http://{HOST}:{meter.port}/sbx/restic", **KEYS), []
    for step in map(replay.at, range(len(replay))):
        meter.take()
        restic.commit(step.memory.parent, step.memory.name, step.disk.name)
        sent.append(meter.take().sent)
    restic.env["RESTIC_REPOSITORY"] = f"s3:http://{HOST}:{meter.upstream}/sbx/restic"
    restores = []
    for _ in range(bench.pick(3, 1)):
        command("rm", "-rf", home / "cache", home / "out")
        restores.append(restic.checkout(home / "out"))
    check_same_bytes(home / "out" / step.memory.name, step.memory)
    command("rm", "-rf", home)
    return {"later-upload": sum(sent[1:]), "pull": median(restores)}


def lazy_checkout(bench: Bench, meter: Meter, rootfs: Path) -> None:
    if not os.access("/dev/fuse", os.R_OK | os.W_OK):
        raise Skip("a lazy checkout needs /dev/fuse")
    first = host(bench, "root", meter.upstream)
    first("commit", "--repo", "root", "--dir", rootfs)
    stored = int(first("push", "--repo", "root", "--json").json()["traffic"]["sent_bytes"])
    file = rootfs / "usr/bin/bash"
    file = file if file.exists() else min(regular_files(rootfs))
    sbx, out = host(bench, "root", meter.port), bench.directory() / "out"
    with sbx.serving():
        meter.take()
        meter.delay, start = LATENCY, time.perf_counter()
        sbx("pull", "--repo", "root", "--lazy")
        sbx("checkout", "main", "--repo", "root", "--to", out, "--lazy")
        try:
            data = (out / file.relative_to(rootfs)).read_bytes()
            seconds, count = time.perf_counter() - start, meter.take()
        finally:
            meter.delay = 0
            sbx("unmount", out)
    check(data == file.read_bytes(), f"{file} differs in the lazy checkout")
    bench.say(f"{count.received / stored:.2%} of the root as stored, in {count.requests} requests")
    title = "S3: bytes fetched to read one file of a lazy checkout (target: 2% of the remote)"
    bench.report(Row("lazy-bytes", title, count.received, {}, [under(stored / 50)], Unit.BYTES))
    bench.report(Row("lazy-time", "S3: the same, with 20 ms added to each request", seconds))
