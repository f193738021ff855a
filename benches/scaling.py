"""Cost follows what changed: sbx on large input beside sbx on small input."""

import random
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import median

from harness import (
    GIB,
    MIB,
    PAGE,
    Bench,
    Row,
    Unit,
    at_most,
    check,
    check_same_bytes,
    check_same_tree,
    command,
    faster,
    make_tree,
    under,
)
from harness.data import text, write_diff

MEMORY_CEILING = under(512 * MIB)


def run(bench: Bench) -> None:
    if bench.wants("guest-diff", "guest-commit-memory", "guest-checkout-memory"):
        large_guest(bench)
    if bench.wants("deep-commit", "deep-checkout", "deep-log"):
        deep_history(bench)
    if bench.wants("startup"):
        startup(bench)
    if bench.wants("many-first", "many-second", "many-commit-memory", "many-checkout-memory"):
        many_files(bench)


def in_turns(bench: Bench, jobs: Sequence[Callable[[], float]]) -> list[float]:
    """Each job's median. They take turns, so that a slow spell of the machine hits all alike."""
    rounds = [[job() for job in jobs] for _ in range(bench.pick(21, 2))]
    return [median(times) for times in zip(*rounds, strict=True)]


def report_memory(bench: Bench, name: str, title: str, peak: int) -> None:
    bench.report(Row(name, f"Peak memory: {title}", peak, {}, [MEMORY_CEILING], Unit.BYTES))


class Guest:
    """A committed memory image in which no page is zero and no two are equal."""

    def __init__(self, bench: Bench, size: int) -> None:
        self.sbx, self.size, self.diffs = bench.sbx(), size, 0
        self.home = bench.directory()
        fill(self.home / "memory", size)
        (self.home / "vmstate").write_bytes(b"device state")
        self.commit = ("commit", "--repo", "vm", "--branch", "main", "--vmstate", "vmstate")
        self.commit_peak = self.sbx.peak_memory(*self.commit, "--memory", "memory", cwd=self.home)

    def checkout_peak(self) -> int:
        out = self.home / "out"
        peak = self.sbx.peak_memory("checkout", "main", "--repo", "vm", "--to", out)
        check_same_bytes(out / "memory", self.home / "memory")
        command("rm", "-rf", out)
        return peak

    def commit_diff(self) -> float:
        self.diffs += 1
        write_diff(self.home / "diff", self.size, seed=self.diffs)
        diff = ("--memory-diff", "diff", "--expect", "main")
        return self.sbx.timed(*self.commit, *diff, cwd=self.home).seconds


def fill(path: Path, size: int) -> None:
    # Pages are numbered copies of one, which keeps the store small and its index full.
    block = bytearray(text(random.Random(0), PAGE) * (MIB // PAGE))
    with path.open("wb") as image:
        for start in range(0, size, MIB):
            for at in range(0, MIB, PAGE):
                block[at : at + 8] = (start + at).to_bytes(8)
            image.write(block)


def large_guest(bench: Bench) -> None:
    size = bench.pick(GIB, 2 * MIB)
    small, large = Guest(bench, size), Guest(bench, 16 * size)
    report_memory(bench, "guest-commit-memory", "commit of a 16 GiB guest", large.commit_peak)
    if bench.wants("guest-checkout-memory"):
        report_memory(bench, "guest-checkout-memory", "its checkout", large.checkout_peak())
    on_small, on_large = in_turns(bench, [small.commit_diff, large.commit_diff])
    title = "1 MiB Diff on a 16 GiB guest"
    bench.report(Row("guest-diff", title, on_large, {"1 GiB": on_small}, [at_most(1.5)]))
    command("rm", "-rf", small.home, large.home)


class History:
    """A workspace of 1,000 files with `depth` commits of one edit each."""

    def __init__(self, bench: Bench, depth: int) -> None:
        self.bench, self.sbx = bench, bench.sbx()
        self.tree, self.rng = bench.directory(), random.Random(depth)
        self.files = make_tree(self.tree, bench.pick(1000, 20))
        self.sbx("init", cwd=self.tree)
        for _ in range(depth):
            self.edit()
            self.sbx("commit", "-m", "step", cwd=self.tree)

    def edit(self) -> None:
        self.rng.choice(self.files).write_bytes(text(self.rng, 300))

    def commit(self) -> float:
        self.edit()
        return self.sbx.timed("commit", "-m", "step", cwd=self.tree).seconds

    def checkout(self) -> float:
        out = self.bench.directory()
        seconds = self.sbx.timed("checkout", "main", "--to", out, cwd=self.tree).seconds
        check_same_tree(out, self.tree)
        return seconds

    def log(self) -> float:
        log = self.sbx.timed("log", "-n", 5, "--json", cwd=self.tree)
        check(len(log.json()["commits"]) == 5, "log -n 5 did not list five commits")
        return log.seconds


def deep_history(bench: Bench) -> None:
    shallow, deep = (History(bench, depth) for depth in bench.pick((100, 2500), (5, 10)))
    for name, jobs in {
        "log": [shallow.log, deep.log],
        "checkout": [shallow.checkout, deep.checkout],
        "commit": [shallow.commit, deep.commit],
    }.items():
        near, far = in_turns(bench, jobs)
        title = f"{name} at depth 2,500"
        target = at_most(1.2 if name == "checkout" else 1.5)
        bench.report(Row(f"deep-{name}", title, far, {"depth 100": near}, [target]))


def startup(bench: Bench) -> None:
    history = History(bench, bench.pick(100, 2))
    jobs = [lambda: history.sbx("branch", cwd=history.tree).seconds] * 10
    title = "Starting a command and opening the store"
    bench.report(Row("startup", title, median(in_turns(bench, jobs))))


def many_files(bench: Bench) -> None:
    count = bench.pick(150_000, 500)
    small, large = bench.directory(), bench.directory()
    make_tree(small, count // 10)
    files = make_tree(large, count)

    firsts = []
    for tree in (small, large):
        sbx = bench.sbx()
        sbx("init", cwd=tree)
        firsts.append(sbx.timed("commit", cwd=tree).seconds)
    linear = {"10 x 15,000": 10 * firsts[0]}
    title = "first commit of 150,000 files"
    bench.report(Row("many-first", title, firsts[1], linear, [at_most(1.5)]))

    def commit_one_edit() -> float:
        files[0].write_bytes(files[0].read_bytes() + b"edit\n")
        return sbx.timed("commit", cwd=large).seconds

    [second] = in_turns(bench, [commit_one_edit])
    title = "commit of one edit among 150,000 files"
    bench.report(Row("many-second", title, second, {"first commit": firsts[1]}, [faster(3)]))

    fresh, out = bench.sbx(), bench.directory()
    peak = fresh.peak_memory("commit", "--repo", "many", "--branch", "main", "--dir", large)
    report_memory(bench, "many-commit-memory", "commit of 150,000 files", peak)
    peak = fresh.peak_memory("checkout", "main", "--repo", "many", "--to", out)
    check_same_tree(out, large)
    report_memory(bench, "many-checkout-memory", "their checkout", peak)
