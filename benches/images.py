"""A recorded guest's memory and disk, step by step, beside restic, borg and cp."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

from harness import (
    MIB,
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
    "first-commit": ("VM: first commit", Unit.SECONDS, [faster(4, *STORES)]),
    "later-commit": ("VM: later commit from full files", Unit.SECONDS, [faster(4, *STORES)]),
    "diff": ("VM: commit of a 1 MiB Diff", Unit.SECONDS, [faster(100, "restic")]),
    "diff-with-disk": (
        "VM: the same with an unchanged disk",
        Unit.SECONDS,
        [faster(100, "restic")],
    ),
    "checkout": ("VM: checkout", Unit.SECONDS, [faster(1.7, *STORES)]),
    "first-size": ("VM: size of the first commit", Unit.BYTES, []),
    "growth": ("VM: growth over the later steps", Unit.BYTES, [at_most(0.7, *STORES)]),
    "idle-growth": ("VM: growth for the idle last step", Unit.BYTES, [at_most(0.15, *STORES)]),
}
REPO = ("--repo", "vm")


def run(bench: Bench) -> None:
    if not bench.wants(*ROWS):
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
        theirs = column(peers, "later-commit" if name.startswith("diff") else name)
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
    for name, disk in (("diff", None), ("diff-with-disk", step.disk)):
        if bench.wants(name):
            figures[name], work[name] = measure_diffs(bench, sbx, name, step.memory, disk)
    return figures, work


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
