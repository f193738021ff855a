"""Lazy workspaces and views: what it costs to make them, to commit there and to read them."""

import os
import random
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import zstandard

from harness import (
    KIB,
    PAGE,
    Bench,
    Git,
    Row,
    Sbx,
    Skip,
    Unit,
    at_most,
    check,
    check_same_bytes,
    check_same_tree,
    column,
    command,
    disk_usage,
    faster,
    make_tree,
    timed,
    warm,
)
from harness.data import regular_files

REPO = ("--repo", "tree")
FRAME = 64 * KIB


def run(bench: Bench) -> None:
    if os.geteuid() or not Path("/dev/fuse").exists():
        raise Skip("needs root and /dev/fuse")
    if bench.wants("forks", "forks-space", "warm-view", "warm-lazy"):
        root_filesystem(bench)
    if bench.wants("checkout", "commit", "rollback"):
        many_files(bench)
    if bench.wants("cold-image"):
        cold_read(bench, "cold-image", "a memory image", bench.corpus.steps[-1].memory)
    if bench.wants("cold-data"):
        dense = without_zeros(bench, bench.corpus.steps[-1].memory)
        cold_read(bench, "cold-data", "its pages that are not zero", dense)


def typical(bench: Bench, job: Callable[[], float], rounds: int = 5) -> float:
    return median(job() for _ in range(bench.pick(rounds, 1)))


def with_tree(bench: Bench, tree: Path) -> Sbx:
    sbx = bench.sbx()
    sbx("commit", *REPO, "--branch", "main", "--dir", tree)
    return sbx


def root_filesystem(bench: Bench) -> None:
    # A copy, so that the native reads are of the scratch filesystem.
    tree = bench.directory() / "tree"
    command("cp", "-a", bench.corpus.rootfs, tree)
    sbx = with_tree(bench, tree)
    with sbx.serving():
        if bench.wants("forks", "forks-space"):
            forks(bench, sbx, tree)
        if bench.wants("warm-view", "warm-lazy"):
            warm_reads(bench, sbx, tree)


def forks(bench: Bench, sbx: Sbx, tree: Path) -> None:
    count, spaces = bench.pick(32, 2), []

    def fork() -> float:
        to = bench.directory()
        seconds = sbx.timed("fork", "main", *REPO, "-n", count, "--to", to, "--lazy").seconds
        spaces.append(int(command("du", "-sB1", sbx.store / "lazy").stdout.split()[0]))
        names = [{file.name for file in top.iterdir()} for top in (to / str(count), tree)]
        check(names[0] == names[1], "a fork differs from its commit")
        for made in list(to.iterdir()):
            sbx("workspace", "rm", made)
        return seconds

    def copy() -> float:
        to = bench.directory() / "copy"
        seconds = timed("cp", "-a", tree, to).seconds
        command("rm", "-rf", to)
        return seconds

    cp = bench.peer("cp", lambda: {"copy": typical(bench, copy, 3), "space": disk_usage(tree)})
    peers, title = {"one cp -a": cp}, "32 lazy forks of a Debian root"
    seconds = typical(bench, fork)
    bench.report(Row("forks", title, seconds, column(peers, "copy"), [at_most(0.25)], charted=True))
    space = column(peers, "space")
    bench.report(Row("forks-space", f"Space of {title}", max(spaces), space, [], Unit.BYTES))


def warm_reads(bench: Bench, sbx: Sbx, tree: Path) -> None:
    view, lazy = bench.directory(), bench.directory()
    sbx("mount", "main", view, *REPO)
    sbx("checkout", "main", *REPO, "--to", lazy, "--lazy")
    check_same_tree(view, tree)
    check_same_tree(lazy, tree)

    def read(root: Path) -> float:
        # Through a pipe, since tar reads nothing when it writes to /dev/null.
        return timed("bash", "-o", "pipefail", "-c", "tar -cf - . | wc -c", cwd=root).seconds

    roots = (tree, view, lazy)
    rounds = [[read(root) for root in roots] for _ in range(bench.pick(8, 2))]
    native, on_view, on_lazy = (median(times[1:]) for times in zip(*rounds, strict=True))
    for name, what, seconds in (("view", "a view", on_view), ("lazy", "a lazy fork", on_lazy)):
        title = f"Warm read of the whole tree in {what}"
        bench.report(Row(f"warm-{name}", title, seconds, {"native": native}, [at_most(1.5)]))


def many_files(bench: Bench) -> None:
    small, large = bench.directory(), bench.directory()
    make_tree(small, 100)
    files = [file.relative_to(large) for file in make_tree(large, bench.pick(150_000, 500))]
    on_small, on_large = with_tree(bench, small), with_tree(bench, large)

    def checkout(sbx: Sbx) -> float:
        to = bench.directory()
        seconds = sbx.timed("checkout", "main", *REPO, "--to", to, "--lazy").seconds
        check(any(to.iterdir()), "a lazy checkout is empty")
        sbx("workspace", "rm", to)
        return seconds

    with on_small.serving(), on_large.serving():
        rounds = [(checkout(on_small), checkout(on_large)) for _ in range(bench.pick(21, 1))]
        few, many = (median(times) for times in zip(*rounds, strict=True))
        title = "Lazy checkout of 150,000 files"
        bench.report(Row("checkout", title, many, {"100 files": few}, [at_most(1.5)]))
        if bench.wants("commit", "rollback"):
            ten_file_commits(bench, on_large, large, files)


def ten_file_commits(bench: Bench, sbx: Sbx, tree: Path, files: list[Path]) -> None:
    def commits(root: Path, commit: Callable[[], float]) -> float:
        rng = random.Random(0)

        def step() -> float:
            for file in rng.sample(files, 10):
                with (root / file).open("a") as stream:
                    stream.write("edit\n")
            return commit()

        return typical(bench, step, 11)

    def with_git() -> dict[str, float]:
        git = Git(bench.directory())
        git.commit(tree, ".")
        return {"commit": commits(tree, lambda: git.commit(tree, "."))}

    lazy, copy = bench.directory(), bench.directory()
    sbx("checkout", "main", *REPO, "--to", lazy, "--lazy")
    seconds = commits(lazy, lambda: sbx.timed("commit", cwd=lazy).seconds)
    sbx("checkout", "main", *REPO, "--to", copy)
    check_same_tree(copy, lazy)
    back = commits(lazy, lambda: sbx.timed("rollback", cwd=lazy).seconds)
    check_same_tree(copy, lazy)
    bench.report(Row("rollback", "Rollback of ten edits in that lazy workspace", back))
    git = column({"git": bench.peer("git", with_git)}, "commit")
    title = "Ten-file commit in a lazy workspace of 150,000 files"
    bench.report(Row("commit", title, seconds, git, [faster(5)], charted=True))


def without_zeros(bench: Bench, image: Path) -> Path:
    """Zero pages cost zstd next to nothing, and the kernel as much as any other page."""
    dense = bench.directory() / "memory"
    with image.open("rb") as source, dense.open("wb") as sink:
        pages = iter(lambda: source.read(PAGE), b"")
        sink.writelines(page for page in pages if page.count(0) < len(page))
    return dense


def cold_read(bench: Bench, name: str, what: str, memory: Path) -> None:
    """Cold means that a new server and a new mount cache nothing. The packs are in memory."""
    sbx, home = bench.sbx(), bench.directory()
    (home / "vmstate").write_bytes(b"device state")
    parts = ("--memory", memory, "--vmstate", home / "vmstate")
    sbx("commit", "--repo", "vm", "--branch", "main", *parts)

    def read() -> float:
        view = bench.directory()
        with sbx.serving():
            sbx("mount", "main", view, "--repo", "vm")
            warm(*regular_files(sbx.store / "packs"))
            seconds = timed("dd", f"if={view}/memory", "of=/dev/null", "bs=1M").seconds
            check_same_bytes(view / "memory", memory)
            sbx("unmount", view)
        return seconds

    seconds = typical(bench, read, 3)
    zstd = bench.peer(f"{name}-zstd", lambda: {"decode": decode_on_one_core(memory)})
    peers = column({"zstd, one core": zstd}, "decode")
    bench.report(Row(name, f"Cold read of {what}", seconds, peers, [at_most(2)]))


def decode_on_one_core(image: Path) -> float:
    """The time to decode all of `image` from memory, in frames of the store's size and level."""
    with image.open("rb") as stream:
        compressor = zstandard.ZstdCompressor(level=3)
        frames = [compressor.compress(frame) for frame in iter(lambda: stream.read(FRAME), b"")]
    decompressor, start = zstandard.ZstdDecompressor(), time.perf_counter()
    for frame in frames:
        decompressor.decompress(frame)
    return time.perf_counter() - start
