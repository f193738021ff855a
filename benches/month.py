"""A month of a commit a minute under hourly retention, and verify and gc on ten times the data."""

import random
import sys
from collections.abc import Callable, Sequence
from datetime import UTC, datetime, timedelta
from pathlib import Path
from statistics import median

import grpc

from harness import (
    GIB,
    MIB,
    PAGE,
    Bench,
    Row,
    Sbx,
    Unit,
    at_most,
    check,
    check_same_tree,
    command,
    disk_usage,
    make_tree,
    under,
)
from harness.data import text

PROTO = Path(__file__).parent.parent / "proto"
REPO = ("--repo", "agent")


def run(bench: Bench) -> None:
    if bench.wants("commit", "start", "files", "packs", "size"):
        month(bench)
    if bench.wants("verify", "gc", "verify-memory", "gc-memory"):
        ten_times(bench)


class Agent:
    """Edits one of a thousand files for each commit."""

    def __init__(self, bench: Bench) -> None:
        self.sbx, self.tree, self.rng = bench.sbx(), bench.directory(), random.Random(0)
        self.files = make_tree(self.tree, bench.pick(1000, 20), size=4000)
        self.branch = "task/0"

    def edit(self) -> None:
        self.rng.choice(self.files).write_bytes(text(self.rng, 4000))

    def live(self, bench: Bench, days: int) -> int:
        """Commits through a server, prunes and collects daily, and returns the most files seen."""
        from sbx.v1 import commit_pb2, sbx_pb2_grpc

        per_day = bench.pick(1440, 24)
        per_branch = bench.pick(864, 16)
        start = datetime.now(UTC).replace(minute=0, second=0, microsecond=0) - timedelta(days=30)
        most_files, tip = 0, ""
        with self.sbx.serving() as socket:
            options = [("grpc.default_authority", "localhost")]
            stub = sbx_pb2_grpc.SbxStub(grpc.insecure_channel(f"unix:{socket}", options))
            for step in range(days * per_day):
                self.edit()
                self.branch = f"task/{step // per_branch}"
                request = commit_pb2.CommitRequest(
                    scope={"repo": "agent", "branch": self.branch},
                    dir=bytes(self.tree),
                    message=f"step {step}",
                    parent="" if step % per_branch else tip,
                    time=(start + timedelta(minutes=step)).isoformat(),
                )
                tip = stub.Commit(request).id
                if (step + 1) % per_day == 0:
                    most_files = max(most_files, count_files(self.sbx.store))
                    self.sbx("prune", *REPO, "--keep-hourly", 720)
                    self.sbx("gc")
        return most_files

    def commit(self) -> float:
        self.edit()
        return self.sbx.timed("commit", *REPO, "--branch", self.branch, "--dir", self.tree).seconds

    def start(self) -> float:
        return self.sbx.timed("repo", "list").seconds


def count_files(root: Path) -> int:
    return sum(path.is_file() for path in root.rglob("*"))


def in_turns(bench: Bench, jobs: Sequence[Callable[[], float]]) -> list[float]:
    # A start replays up to 64 packs and operations, so the rounds span several such cycles.
    rounds = [[job() for job in jobs] for _ in range(bench.pick(96, 2))]
    return [median(times) for times in zip(*rounds, strict=True)]


def month(bench: Bench) -> None:
    stubs = bench.directory()
    outputs = [f"--python_out={stubs}", f"--grpc_python_out={stubs}"]
    command(
        sys.executable,
        "-m",
        "grpc_tools.protoc",
        f"-I{PROTO}",
        *outputs,
        *sorted(PROTO.glob("sbx/v1/*.proto")),
    )
    sys.path.insert(0, str(stubs))

    young, old = Agent(bench), Agent(bench)
    first_files, most_files = young.live(bench, 1), old.live(bench, bench.pick(30, 3))
    title = "most files in the store, with a daily gc"
    bench.report(
        Row("files", title, most_files, {"day 1": first_files}, [at_most(1.5)], Unit.COUNT)
    )
    old.sbx("verify")
    out = bench.directory()
    old.sbx("checkout", old.branch, *REPO, "--to", out)
    check_same_tree(out, old.tree)
    if bench.wants("packs", "size"):
        compare_with_fresh(bench, old.sbx)

    times = in_turns(bench, [young.commit, old.commit, young.start, old.start])
    for name, noun, (first, last) in [
        ("commit", "commit", times[:2]),
        ("start", "start-up", times[2:]),
    ]:
        title = f"{noun} after 43,200 commits on 50 branches"
        bench.report(Row(name, title, last, {"day 1": first}, [at_most(1.5)]))


def compare_with_fresh(bench: Bench, old: Sbx) -> None:
    """The fresh store pulls the same commits, the thinned ones too, and has no past of its own."""
    fresh, url = bench.sbx(), bench.directory().as_uri()
    for sbx in (old, fresh):
        sbx("remote", "add", "copy", url, *REPO)
    for branch in old("du", "--json").json()["repos"][0]["branches"]:
        old("push", "copy", branch["name"], *REPO)
        fresh("pull", "copy", branch["name"], *REPO)
    kept = [sbx("du", "--json").json()["repos"][0]["commits"] for sbx in (old, fresh)]
    check(kept[0] == kept[1], f"the stores hold different numbers of commits: {kept}")
    for sbx in (old, fresh):
        sbx("gc")
    for name, title, folder in [
        ("packs", "packs", "packs"),
        ("size", "whole store, with its log,", "."),
    ]:
        used, least = (disk_usage(sbx.store / folder) for sbx in (old, fresh))
        bench.report(
            Row(
                name, f"{title} after the month", used, {"fresh": least}, [at_most(1.2)], Unit.BYTES
            )
        )


def half_dead(bench: Bench, size: int) -> Sbx:
    """A store with an image of distinct pages, of which only every other one is still needed."""
    sbx, home = bench.sbx(), bench.directory()
    (home / "vmstate").write_bytes(b"device state")
    block = bytearray(text(random.Random(0), MIB))
    for is_second in (False, True):
        with (home / "memory").open("wb") as image:
            for start in range(0, size, MIB):
                for at in range(0, MIB, PAGE):
                    block[at : at + 8] = (start + at).to_bytes(8)
                    if is_second and at // PAGE % 2:
                        block[at : at + PAGE] = bytes(PAGE)
                image.write(block)
        sbx(
            "commit",
            *REPO,
            "--branch",
            "main",
            "--memory",
            "memory",
            "--vmstate",
            "vmstate",
            cwd=home,
        )
    sbx("prune", *REPO, "--keep-last", 1)
    command("rm", "-rf", home)
    return sbx


def ten_times(bench: Bench) -> None:
    size = bench.pick(GIB // 2, MIB)
    small, large = half_dead(bench, size), half_dead(bench, 10 * size)
    twin = bench.sbx()
    command("rm", "-rf", twin.store)
    command("cp", "-a", large.store, twin.store)
    for name in ("verify", "gc"):
        linear = {"10 x 0.5 GiB": 10 * small.timed(name).seconds}
        title = f"{name} of 5 GiB of pages, half of them dead"
        bench.report(Row(name, title, large.timed(name).seconds, linear, [at_most(1.5)]))
        peak = twin.peak_memory(name)
        bench.report(
            Row(f"{name}-memory", f"Peak memory: {title}", peak, {}, [under(512 * MIB)], Unit.BYTES)
        )
    totals = large("du", "--json").json()["totals"]
    check(totals["garbage_bytes"] < totals["data_bytes"] / 10, "gc left the dead pages")
    large("verify")
