"""Comparing the files in two disks, and searching a long history."""

import filecmp
import os
import random
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median

from harness import Bench, Figures, Row, Sbx, Skip, check, column, command, faster, make_tree, under
from harness.data import text

REPO = ("--repo", "vm")
DISK = "disks/root"
SEARCHES = {
    "log-where": ("log", "-q", "--where", "verdict=rare"),
    "log-author": ("log", "-q", "--author", "rare"),
    "log-path": ("log", "-q", "--", "rare"),
    "blame": ("blame", "-q", "rare"),
}


def run(bench: Bench) -> None:
    if bench.wants(*SEARCHES):
        long_history(bench)
    if bench.wants("disk-diff", "disk-diff-far"):
        disk_diffs(bench)


def long_history(bench: Bench) -> None:
    """Each search has one answer, at the far end of the history."""
    sbx, tree, rng = bench.sbx(), bench.directory(), random.Random(0)
    files = make_tree(tree, bench.pick(200, 20))
    (tree / "rare").write_text("one line\n")
    with sbx.serving():
        sbx("init", cwd=tree)
        rare = ("--author", "rare", "--meta", "verdict=rare")
        first = sbx.timed("commit", "--json", *rare, cwd=tree).json()["id"]
        for turn in range(1, bench.pick(40_000, 130)):
            rng.choice(files).write_bytes(text(rng, 100))
            sbx("commit", "--author", "agent", "--meta", f"turn={turn}", cwd=tree)
    for name, search in SEARCHES.items():
        if bench.wants(name):
            runs = [sbx.timed(*search, cwd=tree) for _ in range(3)]
            check(all(run.stdout.split() == [first] for run in runs), f"{name} is wrong")
            title = f"{name.replace('-', ' by ')} through 40,000 commits"
            bench.report(Row(name, title, median(run.seconds for run in runs), {}, [under(1)]))


def made_up_disks(bench: Bench) -> list[Path]:
    """The stand-in corpus has no filesystem on its disks."""
    home = bench.directory()
    disks = [home / f"disk.{step}" for step in range(3)]
    command("mke2fs", "-q", "-t", "ext4", "-d", bench.corpus.rootfs, disks[0], "16M")
    for step in (1, 2):
        command("cp", disks[step - 1], disks[step])
        command("debugfs", "-w", "-R", f"write {__file__} new{step}", disks[step])
    return disks


def disk_diffs(bench: Bench) -> None:
    if os.geteuid():
        raise Skip("needs root, to mount the disks")
    disks = made_up_disks(bench) if bench.quick else [step.disk for step in bench.corpus.steps]
    sbx, home = bench.sbx(), bench.directory()
    # With next to no memory, a checkout writes the disk alone.
    (home / "memory").write_bytes(bytes(4096))
    (home / "vmstate").write_bytes(b"device state")
    commit = ("commit", *REPO, "--branch", "main", "--memory", "memory", "--vmstate", "vmstate")
    ids = [
        sbx.timed(*commit, "--disk", f"root={disk}", "--json", cwd=home).json()["id"]
        for disk in disks
    ]
    middle = len(ids) // 2
    for name, title, pair in (
        ("disk-diff", "Changed files of two disks, a step apart", (ids[middle], ids[middle + 1])),
        ("disk-diff-far", "The same for the first and the last disk", (ids[0], ids[-1])),
    ):
        if bench.wants(name):
            disk_diff(bench, sbx, name, title, pair)


def disk_diff(bench: Bench, sbx: Sbx, name: str, title: str, pair: tuple[str, str]) -> None:
    runs = [sbx.timed("diff", *REPO, "--name-status", "--all", "--json", *pair) for _ in range(5)]
    paths = [change["path"] for change in runs[0].json()["changes"]]
    found = {path.removeprefix(f"{DISK}/") for path in paths if path.startswith(f"{DISK}/")}

    def check_out_and_compare() -> Figures:
        home, start = bench.directory(), time.perf_counter()
        with mounted(sbx, pair[0], home / "old") as old, mounted(sbx, pair[1], home / "new") as new:
            wanted = changed_files(old, new)
            seconds = time.perf_counter() - start
        command("rm", "-rf", home)
        check(found == wanted, f"sbx and the kernel disagree on {sorted(found ^ wanted)[:5]}")
        return {name: seconds}

    peers = {"checkout": bench.peer(f"checkout-{name}", check_out_and_compare)}
    seconds = median(run.seconds for run in runs)
    bench.report(Row(name, title, seconds, column(peers, name), [faster(5)]))


@contextmanager
def mounted(sbx: Sbx, commit: str, home: Path) -> Iterator[Path]:
    sbx("checkout", commit, *REPO, "--to", home)
    point = home / "mounted"
    point.mkdir()
    command("mount", "-o", "loop,noatime", home / DISK, point)
    try:
        yield point
    finally:
        command("umount", point)


def describe(root: Path, prefix: str = "") -> Iterator[tuple[str, tuple[int, ...], int]]:
    """Each path with what a diff compares, and its ctime."""
    for entry in os.scandir(root / prefix):
        info, path = entry.stat(follow_symlinks=False), prefix + entry.name
        is_dir = stat.S_ISDIR(info.st_mode)
        size = 0 if is_dir else info.st_size
        if not stat.S_ISSOCK(info.st_mode):
            fields = (info.st_mode, info.st_uid, info.st_gid, info.st_mtime_ns, size)
            yield path, fields, info.st_ctime_ns
        if is_dir:
            yield from describe(root, f"{path}/")


def changed_files(old: Path, new: Path) -> set[str]:
    """The quickest fair way: contents are read only where ctime alone has moved."""
    before = {path: (fields, ctime) for path, fields, ctime in describe(old)}
    changed = set()
    for path, fields, ctime in describe(new):
        was, old_ctime = before.pop(path, (None, None))
        is_suspect = ctime != old_ctime and stat.S_ISREG(fields[0])
        if was != fields or (is_suspect and not filecmp.cmp(old / path, new / path, shallow=False)):
            changed.add(path)
    return changed | set(before)
