"""A fleet on one shared, encrypted remote, on a loopback S3 server, beside restic."""

import os
import random
import shutil
import threading
from itertools import pairwise
from pathlib import Path
from statistics import mean, median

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
from harness.data import MIB, PAGE, apparent_size, text
from harness.inputs import Step
from remote import HOST, KEYS, Meter, seaweed

SHARING_ROWS = ("stored", "later-push")
CIPHER_ROWS = ("cipher-time", "cipher-size")
DAY_ROWS = ("resume-index", "push-bytes", "push-requests", "held", "upkeep-requests")
SANDBOXES = 10_000
POLICY = ("--keep-last", "60", "--keep-hourly", "24")


def run(bench: Bench) -> None:
    if not bench.wants(*SHARING_ROWS, *CIPHER_ROWS, *DAY_ROWS):
        return
    corpus = bench.corpus
    if not shutil.which("weed"):
        raise Skip("needs SeaweedFS, which scripts/deps installs")
    key = bench.directory() / "key"
    bench.sbx()("key", "new", key)
    with seaweed(bench.directory()) as port, Meter(port) as meter:
        threading.Thread(target=meter.serve_forever, daemon=True).start()
        if bench.wants(*SHARING_ROWS):
            sharing(bench, meter, key, corpus.rootfs)
        if bench.wants(*CIPHER_ROWS):
            cipher(bench, port, key, corpus.rootfs)
        if bench.wants(*DAY_ROWS):
            day(bench, meter, key, corpus.steps)
        meter.shutdown()


def host(bench: Bench, prefix: str, port: int, key: Path | None) -> Sbx:
    """A new store, all of whose repos have the shared remote."""
    sbx = bench.sbx()
    sbx.env |= KEYS
    address = (f"s3://sbx/{prefix}", "--endpoint", f"http://{HOST}:{port}", "--shared")
    sbx("remote", "add", "origin", *address, "--default", *(("--key", key) if key else ()))
    return sbx


def index_bytes(sbx: Sbx) -> int:
    """The size of the remote's indexes, of which the store keeps a copy."""
    return sum(apparent_size(folder) for folder in sbx.store.glob("remotes/*/indexes"))


def sent(sbx: Sbx, repo: str) -> int:
    """What a push leaves in the bucket, but for its probes."""
    return int(sbx("push", "--repo", repo, "--json").json()["traffic"]["sent_bytes"])


def sharing(bench: Bench, meter: Meter, key: Path, rootfs: Path) -> None:
    count, root, pushes = bench.pick(100, 3), bench.directory() / "root", []
    command("cp", "-a", rootfs, root)
    for number in range(count):
        (root / "hostname").write_text(f"box{number}\n")
        sbx = host(bench, "sharing", meter.upstream, key)
        sbx("commit", "--repo", f"box{number}", "--dir", root)
        pushes.append(sent(sbx, f"box{number}"))
        command("rm", "-rf", sbx.store)
    other = host(bench, "sharing", meter.upstream, key)
    other("pull", "--repo", "box1")
    check(other("cat", "main:hostname", "--repo", "box1").stdout == "box1\n", "box1 differs")

    def measure_restic() -> Figures:
        url = f"s3:http://{HOST}:{meter.port}/sbx/restic-fleet"
        restic, backups = Restic(bench.directory(), url, **KEYS), []
        for number in range(count):
            (root / "hostname").write_text(f"box{number}\n")
            meter.take()
            restic.commit(root, ".")
            backups.append(meter.take().sent)
        return {"stored": sum(backups), "later-push": max(backups[1:])}

    peers = {"restic": bench.peer("restic", measure_restic)}
    for name, title, value, share in (
        ("stored", f"bytes of {count} sandboxes of one root, each on its host", sum(pushes), 1.1),
        ("later-push", "the largest of their pushes after the first", max(pushes[1:]), 0.01),
    ):
        target, title = under(pushes[0] * share), f"{title} (target: {share:.0%} of the first)"
        bench.report(Row(name, title, value, column(peers, name), [target], Unit.BYTES))


def cipher(bench: Bench, port: int, key: Path, rootfs: Path) -> None:
    times: dict[bool, list[float]] = {False: [], True: []}
    sizes = {}
    for number, is_keyed in enumerate([False, True, True, False] * bench.pick(3, 1)):
        first, second = (
            host(bench, f"cipher{number}", port, key if is_keyed else None) for _ in range(2)
        )
        first("commit", "--repo", "root", "--dir", rootfs)
        push = first.timed("push", "--repo", "root", "--json")
        times[is_keyed].append(push.seconds + second.timed("pull", "--repo", "root").seconds)
        sizes[is_keyed] = push.json()["traffic"]["sent_bytes"]
        second("verify")
        command("rm", "-rf", first.store, second.store)
    title, plain = "push and pull of a root, encrypted", {"plain": median(times[False])}
    bench.report(Row("cipher-time", title, median(times[True]), plain, [at_most(1.1)]))
    title, plain = "its size on the remote", {"plain": sizes[False]}
    bench.report(Row("cipher-size", title, sizes[True], plain, [at_most(1.01)], Unit.BYTES))


def dirty_pages(before: Path, after: Path) -> list[int]:
    with before.open("rb") as old, after.open("rb") as new:
        offsets = range(0, after.stat().st_size, PAGE)
        return [offset for offset in offsets if old.read(PAGE) != new.read(PAGE)]


class Guest:
    """Goes on from the last recorded step. Each minute it rewrites the pages that the median step
    dirtied: a quarter of them whole, and in the others a few bytes."""

    def __init__(self, home: Path, steps: list[Step]) -> None:
        self.last, self.random = steps[-1], random.Random(0)
        dirtied = (dirty_pages(a.memory, b.memory) for a, b in pairwise(steps))
        self.pages = sorted(dirtied, key=len)[(len(steps) - 1) // 2]
        self.memory, self.diff, self.vmstate = home / "memory", home / "diff", home / "vmstate"
        self.filler = text(self.random, MIB)
        self.vmstate.write_text("state")
        command("cp", "--sparse=always", self.last.memory, self.memory)

    def commit(self, sbx: Sbx, minute: int) -> None:
        files: tuple[str | Path, ...] = ("--memory-diff", self.diff, "--expect", "main")
        if minute == 0:
            files = ("--memory", self.memory)
        else:
            self._work()
        time = f"2026-01-{1 + minute // 1440:02}T{minute // 60 % 24:02}:{minute % 60:02}:00Z"
        files += ("--disk", f"root={self.last.disk}", "--vmstate", self.vmstate)
        sbx("commit", "--repo", "vm", *files, "--date", time)

    def _work(self) -> None:
        with self.memory.open("r+b", buffering=0) as memory, self.diff.open("wb") as diff:
            diff.truncate(self.memory.stat().st_size)
            for number, offset in enumerate(self.pages):
                page, start = (
                    os.pread(memory.fileno(), PAGE, offset),
                    self.random.randrange(MIB // 2),
                )
                page = self.filler[start : start + PAGE] if number % 4 == 0 else page
                page = self.random.randbytes(16) + page[16:]
                for file in (memory, diff):
                    os.pwrite(file.fileno(), page, offset)


def day(bench: Bench, meter: Meter, key: Path, steps: list[Step]) -> None:
    """A day of pushes with no retention, a resume, and then hours under the policy."""
    sbx, guest = host(bench, "day", meter.port, key), Guest(bench.directory(), steps)
    (minutes, hour), pushes = bench.pick((1440, 60), (6, 2)), []

    def work(minute: int) -> None:
        guest.commit(sbx, minute)
        meter.take()
        sbx("push", "--repo", "vm")
        pushes.append(meter.take())

    for minute in range(minutes):
        work(minute)
    other, out = host(bench, "day", meter.upstream, key), bench.directory() / "out"
    other("pull", "--repo", "vm", "--lazy")
    other("checkout", "main", "--repo", "vm", "--to", out)
    check_same_bytes(out / "memory", guest.memory)
    title = f"index fetched to resume a guest after {minutes:,} pushes"
    bench.report(Row("resume-index", title, index_bytes(other), {}, [under(5 * MIB)], Unit.BYTES))
    # Its lease would keep the whole day.
    other("prune", "--repo", "vm", "--keep-last", "1")
    other("gc", "--repo", "vm", "--remote", "--now")

    pushes.clear()
    for start in range(minutes, minutes + 3 * hour, hour):
        for minute in range(start, start + hour):
            work(minute)
        sbx("prune", "--repo", "vm", "--remote", *POLICY)
        collected = sbx("gc", "--repo", "vm", "--remote", "--now", "--json").json()
        upkeep = meter.take()
    recent, held = pushes[-hour:], int(collected["live_bytes"]) + index_bytes(sbx)
    size, requests = mean(push.sent for push in recent), mean(push.requests for push in recent)
    for name, title, value, unit in (
        ("push-bytes", "mean bytes of a push", size, Unit.BYTES),
        ("push-requests", "mean requests of a push", requests, Unit.COUNT),
        ("held", "bytes held for one guest", held, Unit.BYTES),
        ("upkeep-requests", "requests of an hour's prune and gc", upkeep.requests, Unit.COUNT),
    ):
        bench.report(Row(name, f"under {' '.join(POLICY)}: {title}", value, unit=unit))
    bench.say(
        f"{SANDBOXES:,} sandboxes: {Unit.BYTES.show(SANDBOXES * held)} held, "
        f"{SANDBOXES * (size / 60 + upkeep.sent / 3600) / 1e6:,.0f} MB/s uploaded, "
        f"{SANDBOXES * (requests / 60 + upkeep.requests / 3600):,.0f} requests a second"
    )
