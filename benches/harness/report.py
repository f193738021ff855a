"""The results as a Markdown table and as JSON."""

import os
import platform
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from .bench import Results
from .data import GIB
from .limits import CORES
from .rows import Row, Verdict, short

_OUTCOMES = {True: "met", False: "MISSED", None: "no peer run"}


def machine() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    models = [line.split(":")[1].strip() for line in lines if line.startswith("model name")]
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / GIB
    cpu = models[0] if models else platform.machine()
    return f"{CORES} cores of {cpu}, {memory:.0f} GiB, Linux {platform.release()}"


def table(rows: list[Row], earlier: Mapping[str, float]) -> str:
    """One line for each target. `earlier` holds another run's values by row name."""
    lines = [["Row", "sbx", "Limit", "Against", "Ratio", "Target", "", "Others", "Earlier"]]
    for row in rows:
        show = row.unit.show
        verdicts = row.verdicts()
        judged = {verdict.peer for verdict in verdicts}
        others = [
            f"{name} {show(value)}" for name, value in row.peers.items() if name not in judged
        ]
        was = earlier.get(row.name)
        before = [row.name, show(row.value), show(row.limit) if row.limit else ""]
        after = [", ".join(others), f"{show(was)} (x{short(row.value / was)})" if was else ""]
        for cells in [_judgement(row, verdict) for verdict in verdicts] or [[""] * 4]:
            lines.append(before + cells + after)
            before, after = [""] * 3, [""] * 2
    columns = [column for column in zip(*lines, strict=True) if any(column[1:])]
    widths = [max(map(len, column)) for column in columns]
    kept = [list(map(str.ljust, line, widths)) for line in zip(*columns, strict=True)]
    kept.insert(1, ["-" * width for width in widths])
    return "".join(f"| {' | '.join(line)} |\n" for line in kept)


def _judgement(row: Row, verdict: Verdict) -> list[str]:
    peer = f"{verdict.peer} {row.unit.show(row.peers[verdict.peer])}" if verdict.peer else ""
    return [peer, verdict.ratio, verdict.target, _OUTCOMES[verdict.met]]


def as_json(results: Results) -> dict[str, Any]:
    rows = [
        asdict(row) | {"unit": row.unit.value, "verdicts": list(map(asdict, row.verdicts()))}
        for row in results.rows
    ]
    return asdict(results) | {"machine": machine(), "rows": rows}
