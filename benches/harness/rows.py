"""A figure, what it is compared with, and what it should be."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum


class Unit(Enum):
    """Less is better in each, so give a speed as the time for a fixed amount."""

    SECONDS = "seconds"
    BYTES = "bytes"
    COUNT = "count"

    def show(self, value: float) -> str:
        scales: dict[Unit, list[tuple[float, str]]] = {
            Unit.SECONDS: [(1.0, " s"), (1e-3, " ms"), (1e-6, " µs")],
            Unit.BYTES: [(2**30, " GiB"), (2**20, " MiB"), (2**10, " KiB"), (1, " B")],
            Unit.COUNT: [(1, "")],
        }
        steps = scales[self]
        size, suffix = next((step for step in steps if abs(value) >= step[0]), steps[-1])
        return short(value / size) + suffix


def short(number: float) -> str:
    return f"{number:,.0f}" if abs(number) >= 100 else f"{number:.3g}"


@dataclass(frozen=True)
class Target:
    """A ceiling: `bound` times the best of `peers` (all, if none are named), or `bound` itself."""

    bound: float
    peers: tuple[str, ...] = ()
    relative: bool = True
    as_speedup: bool = False


def faster(times: float, *peers: str) -> Target:
    return Target(1 / times, peers, as_speedup=True)


def at_most(ratio: float, *peers: str) -> Target:
    return Target(ratio, peers)


def under(value: float) -> Target:
    return Target(value, relative=False)


@dataclass(frozen=True)
class Verdict:
    """A row held against one target. `met` is None if no peer of the target was run."""

    peer: str | None
    ratio: str
    target: str
    met: bool | None


@dataclass(frozen=True)
class Row:
    name: str
    title: str
    value: float
    # Other tools, or sbx itself on another input.
    peers: Mapping[str, float] = field(default_factory=dict)
    targets: Sequence[Target] = ()
    unit: Unit = Unit.SECONDS
    # What the machine needs for the same bytes, from `Bench.limit`.
    limit: float | None = None
    charted: bool = False

    def verdicts(self) -> list[Verdict]:
        return [self._judge(target) for target in self.targets]

    def _judge(self, target: Target) -> Verdict:
        if not target.relative:
            return Verdict(None, "", f"< {self.unit.show(target.bound)}", self.value < target.bound)
        wanted = ("≥ " if target.as_speedup else "≤ ") + _show_ratio(target.bound, target)
        present = [name for name in target.peers or self.peers if name in self.peers]
        if not present:
            return Verdict(None, "", wanted, None)
        peer = min(present, key=self.peers.__getitem__)
        best = self.peers[peer]
        ratio = self.value / best if best > 0 else math.inf
        return Verdict(peer, _show_ratio(ratio, target), wanted, self.value <= best * target.bound)


def _show_ratio(ratio: float, target: Target) -> str:
    if not target.as_speedup or not ratio:
        return f"{short(ratio)} of it"
    return f"{short(1 / ratio)}x faster" if ratio <= 1 else f"{short(ratio)}x slower"
