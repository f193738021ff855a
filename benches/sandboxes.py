"""Containers: from a known image to the first output, and a step that changes nothing."""

import shutil
from collections.abc import Callable
from pathlib import Path
from statistics import median

from harness import Bench, Row, Sbx, Skip, at_most, check, command, timed

BARE = "bubblewrap"
COMMIT = "commit --allow-empty"
ECHO = ("/bin/busybox", "echo", "hello")


def run(bench: Bench) -> None:
    busybox = shutil.which("busybox")
    if not busybox or not shutil.which("bwrap"):
        raise Skip("needs bubblewrap and a static busybox")
    sbx = bench.sbx()
    with sbx.serving():
        try:
            small, large = (root(bench, busybox, tree) for tree in (None, bench.corpus.rootfs))
            first_output(bench, sbx, "start-small", "an image of one program", small)
            first_output(bench, sbx, "start-large", "a whole Debian root", large)
            empty_step(bench, sbx, small)
        finally:
            for box in sbx("sandbox", "list", "-q").stdout.splitlines():
                sbx("workspace", "rm", "--delete", "--discard", box)


def typical(bench: Bench, job: Callable[[], float]) -> float:
    """Without the first round, which reads the image or fills caches."""
    job()
    return median(job() for _ in range(bench.pick(15, 2)))


def root(bench: Bench, busybox: str, tree: Path | None) -> Path:
    """A root with BusyBox, and a tar of it beside it."""
    made = bench.directory() / "root"
    if tree:
        command("cp", "-a", tree, made)
    for name in ("bin", "dev", "proc"):
        (made / name).mkdir(parents=True, exist_ok=True)
    shutil.copy(busybox, made / "bin/busybox")
    command("tar", "-C", made, "-cf", made.with_suffix(".tar"), ".")
    return made


def start(bench: Bench, sbx: Sbx, tree: Path) -> tuple[Path, float]:
    box = bench.directory()
    run = ("run", tree.with_suffix(".tar"), "--kind", "container", "--repo", box.name)
    return box, sbx.timed(*run, "--to", box).seconds


def first_output(bench: Bench, sbx: Sbx, name: str, image: str, tree: Path) -> None:
    def ours() -> float:
        box, seconds = start(bench, sbx, tree)
        echoed = sbx("exec", "--no-commit", "--", *ECHO, cwd=box)
        check(echoed.stdout == "hello\n", "the sandbox printed something else")
        return seconds + echoed.seconds

    def bare() -> float:
        mounts = ("--bind", tree, "/", "--proc", "/proc", "--dev", "/dev")
        return timed("bwrap", "--unshare-all", *mounts, *ECHO).seconds

    if bench.wants(name):
        peers = {BARE: typical(bench, bare)}
        title = f"`run` and `exec echo` in a container, from {image}"
        bench.report(Row(name, title, typical(bench, ours), peers, [at_most(3, BARE)]))


def empty_step(bench: Bench, sbx: Sbx, tree: Path) -> None:
    if not bench.wants("exec"):
        return
    box, _ = start(bench, sbx, tree)
    step = typical(bench, lambda: sbx.timed("exec", "--", ECHO[0], "true", cwd=box).seconds)
    # A step always writes a commit; a plain `commit` of no change writes nothing.
    peers = {COMMIT: typical(bench, lambda: sbx.timed(*COMMIT.split(), cwd=box).seconds)}
    peers["commit"] = typical(bench, lambda: sbx.timed("commit", cwd=box).seconds)
    title = "`exec true` in a container, with its commit"
    bench.report(Row("exec", title, step, peers, [at_most(2, COMMIT)]))
