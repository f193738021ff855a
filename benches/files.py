"""A Debian root as a workspace, beside git, borg, restic and cp."""

import random
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

from harness import (
    Bench,
    Borg,
    Cp,
    Figures,
    Git,
    Restic,
    Row,
    Target,
    Unit,
    Work,
    at_most,
    check,
    check_same_tree,
    column,
    command,
    faster,
    warm,
)
from harness.data import apparent_size, regular_files
from harness.inputs import copy_tree
from harness.tools import Peer, commit_work

PEERS: dict[str, Callable[[Path], Peer]] = {"git": Git, "borg": Borg, "restic": Restic, "cp": Cp}
STORES = ("git", "borg", "restic")
ROWS: dict[str, tuple[str, Unit, list[Target]]] = {
    "first-commit": ("Files: first commit", Unit.SECONDS, [faster(5, *STORES)]),
    "no-change": ("Files: commit with no change", Unit.SECONDS, [faster(4, *STORES)]),
    "ten-edits": ("Files: commit of ten edits", Unit.SECONDS, [faster(5, *STORES)]),
    "rollback": ("Files: rollback of ten edits", Unit.SECONDS, [faster(3, "git")]),
    "rollback-unsaved": ("Files: the same, saving them first", Unit.SECONDS, [faster(2, "git")]),
    "checkout": ("Files: fresh checkout", Unit.SECONDS, [faster(1, "cp"), faster(1.5, *STORES)]),
    "first-size": ("Files: size of the first commit", Unit.BYTES, [at_most(0.95, *STORES)]),
}


class Tree:
    """A private copy of the corpus's root. Every tool gets the same edits."""

    def __init__(self, bench: Bench) -> None:
        self.path = bench.directory() / "tree"
        copy_tree(bench.corpus.rootfs, self.path, bench.scale)
        self._texts = [file for file in regular_files(self.path) if file.suffix in (".py", ".txt")]
        self._rng = random.Random(0)
        warm(self.path)
        # git and sbx both distrust files that are as new as their last scan.
        time.sleep(bench.pick(2, 0))

    def edit_ten(self) -> dict[Path, bytes]:
        """Appends a line to ten files, and returns what they held."""
        before = {file: file.read_bytes() for file in self._rng.sample(self._texts, 10)}
        for file, content in before.items():
            file.write_bytes(content + b"# edit %d\n" % self._rng.getrandbits(64))
        return before

    def roll_back(self, commit: Callable[[], object], rollback: Callable[[], float]) -> float:
        before = self.edit_ten()
        commit()
        seconds = rollback()
        for file, content in before.items():
            check(file.read_bytes() == content, f"the rollback did not restore {file}")
        return seconds


def run(bench: Bench) -> None:
    if not bench.wants(*ROWS):
        return
    ours, work = measure_sbx(bench)
    peers = {
        name: bench.peer(name, partial(measure_peer, bench, make)) for name, make in PEERS.items()
    }
    for name, (title, unit, targets) in ROWS.items():
        if name in ours:
            limit = bench.limit(work[name], bench.corpus.rootfs) if name in work else None
            charted = name != "rollback-unsaved"
            theirs = column(peers, name)
            bench.report(Row(name, title, ours[name], theirs, targets, unit, limit, charted))


def checkout_targets(bench: Bench) -> list[Path]:
    """They stay until the suite ends: ext4 is slow to make files just after many were deleted."""
    rounds = bench.pick(3, 1) if bench.scale == 1 else 1
    return [bench.directory() / "out" for _ in range(rounds)]


def measure_peer(bench: Bench, make: Callable[[Path], Peer]) -> Figures:
    tree, home = Tree(bench), bench.directory()
    peer = make(home)
    commit = partial(peer.commit, tree.path, ".")
    figures = {"first-commit": commit(), "first-size": peer.size()}
    warm(home)
    figures["checkout"] = median(map(peer.checkout, checkout_targets(bench)))
    if not isinstance(peer, Cp):
        rounds = range(bench.pick(11 if isinstance(peer, Git) else 3, 1))
        figures["no-change"] = median(commit() for _ in rounds)
        figures["ten-edits"] = median(commit() for _ in rounds if tree.edit_ten())
    if isinstance(peer, Git):
        reset = partial(peer.rollback, tree.path)
        figures |= rollback_figures(bench, tree, commit, reset)
    command("rm", "-rf", home)
    return figures


def rollback_figures(
    bench: Bench, tree: Tree, commit: Callable[[], object], rollback: Callable[[str], float]
) -> Figures:
    rounds = range(bench.pick(11, 1))
    saved = [tree.roll_back(commit, partial(rollback, "HEAD~1")) for _ in rounds]
    unsaved = [tree.roll_back(lambda: None, partial(rollback, "HEAD")) for _ in rounds]
    return {"rollback": median(saved), "rollback-unsaved": median(unsaved)}


def measure_sbx(bench: Bench) -> tuple[Figures, dict[str, Work]]:
    tree, sbx = Tree(bench), bench.sbx()
    size, files = apparent_size(tree.path), sum(1 for _ in tree.path.rglob("*"))
    in_tree = partial(sbx.timed, cwd=tree.path)
    commit = partial(in_tree, "commit", "--json", "-m", "step")
    in_tree("init")

    first = commit()
    figures = {"first-commit": first.seconds, "first-size": sbx.size()}
    work = {"first-commit": commit_work(first.json()["stats"], size, files)}

    if bench.wants("checkout"):
        warm(sbx.store)
        targets = checkout_targets(bench)
        runs = [in_tree("checkout", first.json()["id"], "--to", out) for out in targets]
        check_same_tree(targets[-1], tree.path)
        figures["checkout"] = median(run.seconds for run in runs)
        work["checkout"] = Work(
            decompressed_bytes=size, hashed_bytes=size, written_bytes=size, created_files=files
        )

    rounds = range(bench.pick(11, 1))
    runs = [commit() for _ in rounds]
    check(not any(run.json()["created"] for run in runs), "an unchanged tree made a commit")
    figures["no-change"] = median(run.seconds for run in runs)
    work["no-change"] = Work(scanned_files=files)

    runs = [commit() for _ in rounds if tree.edit_ten()]
    check(all(run.json()["created"] for run in runs), "ten edits made no commit")
    figures["ten-edits"] = median(run.seconds for run in runs)
    stats = runs[-1].json()["stats"]
    work["ten-edits"] = work["rollback-unsaved"] = commit_work(stats, stats["read_bytes"], files)

    figures |= rollback_figures(bench, tree, commit, lambda rev: in_tree("rollback", rev).seconds)
    work["rollback"] = Work(scanned_files=files, created_files=10, syncs=1)
    return figures, work
