"""A recorded guest's memory and disk, step by step, beside restic, borg and cp."""

import mmap
import os
import random
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

from harness import (
    MIB,
    PAGE,
    Bench,
    Borg,
    Cp,
    Figures,
    Restic,
    Row,
    Sbx,
    Target,
    Unit,
    Work,
    at_most,
    check,
    check_same_bytes,
    check_sparse,
    column,
    command,
    disk_usage,
    faster,
    warm,
)
from harness.data import data_blocks, write_diff
from harness.inputs import Replay, Step
from harness.process import Arg
from harness.tools import Peer, commit_work

PEERS: dict[str, Callable[[Path], Peer]] = {
    "restic": Restic,
    "borg": Borg,
    "borg-4k": partial(Borg, page_chunks=True),
    "cp": Cp,
}
STORES = ("restic", "borg", "borg-4k")
ROWS: dict[str, tuple[str, Unit, list[Target]]] = {
    "first-commit": ("VM: first commit", Unit.SECONDS, [faster(5, *STORES)]),
    "later-commit": ("VM: later commit from full files", Unit.SECONDS, [faster(4, *STORES)]),
    "diff": ("VM: commit of a 1 MiB Diff", Unit.SECONDS, [faster(100, "restic")]),
    "diff-with-disk": (
        "VM: the same with an unchanged disk",
        Unit.SECONDS,
        [faster(100, "restic")],
    ),
    "checkout": ("VM: checkout", Unit.SECONDS, [faster(3, *STORES)]),
    "first-size": ("VM: size of the first commit", Unit.BYTES, []),
    "growth": ("VM: growth over the later steps", Unit.BYTES, [at_most(0.7, *STORES)]),
    "idle-growth": ("VM: growth for the idle last step", Unit.BYTES, [at_most(0.15, *STORES)]),
    "first-size-compacted": (
        "VM: size of the first commit, compacted",
        Unit.BYTES,
        [at_most(0.95, "borg")],
    ),
    "growth-compacted": ("VM: growth, compacted", Unit.BYTES, [at_most(0.5, "borg-4k")]),
}
COMPACTED = ("first-size-compacted", "growth-compacted", "compacting", "lazy-compacted")
REPO = ("--repo", "vm")


def run(bench: Bench) -> None:
    if not bench.wants(*ROWS, *COMPACTED):
        return
    replay = Replay(bench.corpus.steps, bench.scale, bench.directory())
    ours, work = measure_sbx(bench, replay)
    peers = {
        name: bench.peer(name, partial(measure_peer, bench, replay, make))
        for name, make in PEERS.items()
    }
    for name, value in ours.items():
        title, unit, targets = ROWS[name]
        # No peer takes a Diff, so each must read the full files.
        figure = "later-commit" if name.startswith("diff") else name.removesuffix("-compacted")
        theirs = column(peers, figure)
        limit = bench.limit(work[name], bench.corpus.steps[-1].memory) if name in work else None
        bench.report(
            Row(name, title, value, theirs, targets, unit, limit, name != "diff-with-disk")
        )


def history_figures(times: list[float], sizes: list[int]) -> Figures:
    return {
        "first-commit": times[0],
        "later-commit": median(times[1:]),
        "first-size": sizes[0],
        "growth": sizes[-1] - sizes[0],
        "idle-growth": sizes[-1] - sizes[-2],
    }


def measure_peer(bench: Bench, replay: Replay, make: Callable[[Path], Peer]) -> Figures:
    home = bench.directory()
    peer = make(home)
    times, sizes, checkouts = [], [], []
    for step in map(replay.at, range(len(replay))):
        warm(step.memory, step.disk)
        times.append(peer.commit(step.memory.parent, step.memory.name, step.disk.name))
        sizes.append(peer.size())
    warm(home)
    for _ in range(bench.pick(3, 1)):
        checkouts.append(peer.checkout(home / "out"))
        check_same_bytes(home / "out" / step.memory.name, step.memory)
        command("rm", "-rf", home / "out")
    command("rm", "-rf", home)
    return history_figures(times, sizes) | {"checkout": median(checkouts)}


def measure_sbx(bench: Bench, replay: Replay) -> tuple[Figures, dict[str, Work]]:
    sbx = bench.sbx()
    commits, sizes, works = [], [], []
    for step in map(replay.at, range(len(replay))):
        warm(step.memory, step.disk)
        commit = sbx.timed(*commit_args(sbx, "main", step.disk), "--memory", step.memory)
        commits.append(commit)
        sizes.append(sbx.size())
        works.append(commit_work(commit.json()["stats"], data_size(step)))
    figures = history_figures([commit.seconds for commit in commits], sizes)
    typical = sorted(works[1:], key=lambda work: work.compressed_bytes)[len(works[1:]) // 2]
    work = {"first-commit": works[0], "later-commit": typical}

    if bench.wants("checkout"):
        for number, commit in enumerate(commits):
            check_checkout(bench, sbx, commit.json()["id"], replay.at(number))
        figures["checkout"], written = measure_checkout(bench, sbx)
        work["checkout"] = Work(
            decompressed_bytes=written, hashed_bytes=written, written_bytes=written
        )
    if bench.wants(*COMPACTED):
        figures |= measure_compacted(bench, replay, sbx)
        # The lazy restores have replaced the enlarged files.
        step = replay.at(len(replay) - 1)
    for name, disk in (("diff", None), ("diff-with-disk", step.disk)):
        if bench.wants(name):
            figures[name], work[name] = measure_diffs(bench, sbx, name, step.memory, disk)
    return figures, work


def measure_compacted(bench: Bench, replay: Replay, plain: Sbx) -> Figures:
    """The same history as in `plain`, compacted after its first commit and after its last."""
    sbx, sizes, times = bench.sbx(), [], []
    for number, step in enumerate(map(replay.at, range(len(replay)))):
        sbx(*commit_args(sbx, "main", step.disk), "--memory", step.memory)
        if number in (0, len(replay) - 1):
            times.append(sbx.timed("gc", "--compact").seconds)
            sizes.append(sbx.size())
    check_checkout(bench, sbx, "main", step)
    bench.report(Row("compacting", "VM: compacting the first commit", times[0]))
    if bench.wants("lazy-compacted") and os.geteuid() == 0:
        lazy_restores(bench, replay, plain, sbx)
    return {"first-size-compacted": sizes[0], "growth-compacted": sizes[1] - sizes[0]}


def lazy_restores(bench: Bench, replay: Replay, plain: Sbx, compacted: Sbx) -> None:
    """Faults in, in random order, the pages that the guest went on to change in its next step."""
    number = (len(replay) - 1) // 2
    with replay.at(number + 1).memory.open("rb") as image:
        later = [hash(page) for page in iter(partial(image.read, PAGE), b"")]
    with replay.at(number).memory.open("rb") as image:
        pages = enumerate(iter(partial(image.read, PAGE), b""))
        touched = [(at * PAGE, page[0]) for at, page in pages if hash(page) != later[at]]
    random.Random(0).shuffle(touched)

    def restore(sbx: Sbx) -> float:
        view = bench.directory()
        with sbx.serving():
            sbx("mount", f"main~{len(replay) - 1 - number}", view, *REPO)
            warm(sbx.store / "packs")
            with (view / "memory").open("rb") as file:
                start = time.perf_counter()
                with mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as memory:
                    check(all(memory[at] == byte for at, byte in touched), "a page differs")
                return time.perf_counter() - start

    rounds = [(restore(plain), restore(compacted)) for _ in range(bench.pick(5, 1))]
    before, after = (median(times) for times in zip(*rounds, strict=True))
    title = "VM: lazy restore of a step's pages, compacted"
    bench.report(Row("lazy-compacted", title, after, {"as committed": before}, [at_most(1.5)]))


def commit_args(sbx: Sbx, branch: str, disk: Path | None) -> list[Arg]:
    # The corpus has no device state, which is a few KiB beside gigabytes.
    vmstate = sbx.store.with_name("vmstate")
    vmstate.write_bytes(b"device state")
    disks = ["--disk", f"root={disk}"] if disk else []
    return ["commit", "--json", *REPO, "--branch", branch, "--vmstate", vmstate, *disks]


def data_size(step: Step) -> int:
    return disk_usage(step.memory) + disk_usage(step.disk)


def check_checkout(bench: Bench, sbx: Sbx, rev: str, step: Step) -> None:
    out = bench.directory()
    sbx("checkout", rev, *REPO, "--to", out)
    for found, wanted in ((out / "memory", step.memory), (out / "disks/root", step.disk)):
        check_same_bytes(found, wanted)
        check_sparse(found)
    command("rm", "-rf", out)


def measure_checkout(bench: Bench, sbx: Sbx) -> tuple[float, int]:
    warm(sbx.store)
    times = []
    for _ in range(bench.pick(3, 1)):
        out = bench.directory()
        times.append(sbx.timed("checkout", "main", *REPO, "--to", out).seconds)
        written = disk_usage(out)
        command("rm", "-rf", out)
    return median(times), written


def measure_diffs(
    bench: Bench, sbx: Sbx, branch: str, memory: Path, disk: Path | None
) -> tuple[float, Work]:
    scratch = bench.directory()
    diff, merged = scratch / "diff", scratch / "merged"
    command("cp", memory, merged)
    args = commit_args(sbx, branch, disk)
    reply = sbx(*args, "--memory", memory).json()
    times = []
    for number in range(bench.pick(11, 2)):
        write_diff(diff, memory.stat().st_size, seed=number + 100 * bool(disk))
        commit = sbx.timed(*args, "--memory-diff", diff, "--expect", reply["id"])
        reply = commit.json()
        times.append(commit.seconds)
        with merged.open("r+b") as image:
            for offset, block in data_blocks(diff):
                image.seek(offset)
                image.write(block)
    sbx("checkout", branch, *REPO, "--to", scratch / "out")
    check_same_bytes(scratch / "out/memory", merged)
    command("rm", "-rf", scratch)
    return median(times), commit_work(reply["stats"], MIB)
