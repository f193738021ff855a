"""What a suite is handed: its input, scratch space, and a place for its rows."""

import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from fnmatch import fnmatch
from pathlib import Path
from typing import TypeVar

from .data import MIB
from .inputs import Corpus
from .limits import Work, measure_costs
from .process import command
from .rows import Row
from .tools import Sbx

Figures = dict[str, float]
T = TypeVar("T")


class Skip(Exception):
    """The suite cannot run here; the message says what is missing."""


@dataclass
class Options:
    binary: Path
    corpus: Corpus | None
    quick: bool
    scale: int
    row_patterns: list[str]
    only_sbx: bool
    saved_peers: dict[str, Figures]


@dataclass
class Results:
    rows: list[Row] = field(default_factory=list)
    peers: dict[str, Figures] = field(default_factory=dict)
    reused_peers: list[str] = field(default_factory=list)
    costs: dict[str, Work] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    failed: dict[str, str] = field(default_factory=dict)


@contextmanager
def scratch_in(parent: Path) -> Iterator[Path]:
    path = Path(tempfile.mkdtemp(prefix="sbx-bench-", dir=parent))
    try:
        yield path
    finally:
        command("rm", "-rf", "--one-file-system", path)


class Bench:
    def __init__(self, suite: str, options: Options, results: Results, scratch: Path) -> None:
        self.binary, self.quick, self.scale = options.binary, options.quick, options.scale
        self._suite, self._options, self._results, self._scratch = suite, options, results, scratch

    @property
    def corpus(self) -> Corpus:
        if self._options.corpus is None:
            raise Skip("needs --corpus DIR, which benches/make-corpus makes")
        return self._options.corpus

    def pick(self, full: T, quick: T) -> T:
        return quick if self.quick else full

    def directory(self) -> Path:
        """A new empty directory, removed when the suite ends."""
        return Path(tempfile.mkdtemp(dir=self._scratch))

    def sbx(self) -> Sbx:
        """sbx with a new store."""
        return Sbx(self.binary, self.directory() / "store")

    def wants(self, *rows: str) -> bool:
        """Whether any of these rows was asked for."""
        patterns = self._options.row_patterns or ["*"]
        names = [name for row in rows for name in (row, f"{self._suite}/{row}")]
        return any(fnmatch(name, pattern) for name in names for pattern in patterns)

    def peer(self, name: str, measure: Callable[[], Figures]) -> Figures:
        """A peer's figures: measured now, or taken from `--peers-from`, or none."""
        key = f"{self._suite}/{name}"
        if key in self._options.saved_peers:
            self._results.peers[key] = self._options.saved_peers[key]
            self._results.reused_peers.append(key)
        elif not self._options.only_sbx:
            self.say(name)
            self._results.peers[key] = measure()
        return self._results.peers.get(key, {})

    def limit(self, work: Work, like: Path) -> float:
        """The seconds that this machine needs for `work` on bytes like those in `like`."""
        if str(like) not in self._results.costs:
            sample_size = self.pick(64 * MIB, MIB)
            self._results.costs[str(like)] = measure_costs(like, self.directory(), sample_size)
        return work.seconds(self._results.costs[str(like)])

    def report(self, row: Row) -> None:
        if self.wants(row.name):
            self._results.rows.append(replace(row, name=f"{self._suite}/{row.name}"))
            self.say(f"{row.name} = {row.unit.show(row.value)}")

    def say(self, message: str) -> None:
        print(f"{self._suite}: {message}", file=sys.stderr, flush=True)


def column(peers: dict[str, Figures], figure: str) -> Figures:
    """One figure of every peer that has it."""
    return {name: figures[figure] for name, figures in peers.items() if figure in figures}
