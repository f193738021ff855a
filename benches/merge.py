"""A merge of ten changed files in a large tree, beside a commit of ten."""

import random
from pathlib import Path
from statistics import median

from harness import Bench, Row, at_most, check, make_tree


def run(bench: Bench) -> None:
    if not bench.wants("merge", "merge-lines", "merge-branch"):
        return
    sbx, ours, forks = bench.sbx(), bench.directory(), bench.directory()
    files = [path.relative_to(ours) for path in make_tree(ours, bench.pick(150_000, 500))]
    sbx("init", "--repo", "large", cwd=ours)
    sbx("commit", cwd=ours)
    sbx("fork", "-n", 1, "--to", forks, "--prefix", "side", cwd=ours)
    theirs, rng = forks / "1", random.Random(0)
    times: dict[str, list[float]] = {
        "commit": [],
        "merge": [],
        "merge-lines": [],
        "merge-branch": [],
    }

    def diverge(our_files: list[Path], their_files: list[Path]) -> None:
        for path in our_files:
            (ours / path).write_bytes(b"ours\n" + (ours / path).read_bytes())
        times["commit"].append(sbx.timed("commit", cwd=ours).seconds)
        for path in their_files:
            (theirs / path).write_bytes((theirs / path).read_bytes() + b"\ntheirs\n")
        sbx("commit", cwd=theirs)

    def merge(row: str, *where: str) -> None:
        merged = sbx.timed("merge", "side/1", "--json", *where, cwd=forks if where else ours)
        check(int(merged.json()["change_count"]) == 10, "the merge did not change ten files")
        times[row].append(merged.seconds)

    rounds = bench.pick(11, 1)
    untouched = iter(rng.sample(files, 50 * rounds))
    for _ in range(rounds):
        a, b, both, c, d = ([next(untouched) for _ in range(10)] for _ in range(5))
        diverge(a, b)
        merge("merge")
        diverge(both, both)
        merge("merge-lines")
        diverge(c, d)
        merge("merge-branch", "--repo", "large")
        sbx("checkout", "main", cwd=ours)
        check(
            all((ours / path).read_bytes().endswith(b"theirs\n") for path in b + both + d),
            "their edits are lost",
        )
        check(
            all((ours / path).read_bytes().startswith(b"ours\n") for path in a + both + c),
            "our edits are lost",
        )

    commit = {"commit of ten": median(times["commit"])}
    for row, title in {
        "merge": "merge of ten files among 150,000",
        "merge-lines": "the same, where both sides edited each",
        "merge-branch": "the same, with no workspace",
    }.items():
        bench.report(Row(row, title, median(times[row]), commit, [at_most(2)]))
