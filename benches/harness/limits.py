"""How fast this machine could do a row's unavoidable work, with every core busy."""

import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import blake3
import zstandard

from .data import KIB, MIB, data_blocks, make_tree, regular_files
from .process import timed

CORES = len(os.sched_getaffinity(0))
_FRAME = 64 * KIB


@dataclass(frozen=True)
class Work:
    """Amounts of work; or, as `measure_costs` returns it, the seconds that one of each takes."""

    read_bytes: float = 0
    hashed_bytes: float = 0
    compressed_bytes: float = 0
    decompressed_bytes: float = 0
    written_bytes: float = 0
    scanned_files: float = 0
    created_files: float = 0
    synced_bytes: float = 0
    syncs: float = 0

    def seconds(self, costs: "Work") -> float:
        spent: dict[str, float] = {key: n * vars(costs)[key] for key, n in vars(self).items()}
        # The disk streams while the cores work; only the waits for a sync come on top.
        streaming, waiting = spent.pop("synced_bytes"), spent.pop("syncs")
        return max(streaming, sum(spent.values())) + waiting


def measure_costs(source: Path, scratch: Path, sample_size: int) -> Work:
    """Times each kind of work on a sample of `source`, a file or a tree."""
    sample = _sample(source, sample_size)
    view = memoryview(sample)
    frames = [view[at : at + _FRAME] for at in range(0, len(sample), _FRAME)]
    packed = [zstandard.compress(frame, 3) for frame in frames]

    def write(core: int) -> None:
        # A new file each time, as rewriting one would find its pages already there.
        (scratch / f"{core}.{time.monotonic_ns()}").write_bytes(sample)

    def read(_: int) -> None:
        buffer = bytearray(256 * KIB)
        with (scratch / "sample").open("rb", buffering=0) as stream:
            while stream.readinto(buffer):
                pass

    def compress(_: int) -> None:
        context = zstandard.ZstdCompressor(level=3)
        for frame in frames:
            context.compress(frame)

    def decompress(_: int) -> None:
        context = zstandard.ZstdDecompressor()
        for frame in packed:
            context.decompress(frame)

    synced = _write_and_sync(scratch / "sample", sample)
    tree = scratch / "tree"
    files = len(make_tree(tree, sample_size // (4 * KIB), size=0))
    return Work(
        read_bytes=_on_all_cores(read) / len(sample),
        hashed_bytes=_on_all_cores(lambda _: blake3.blake3(sample).digest()) / len(sample),
        compressed_bytes=_on_all_cores(compress) / len(sample),
        decompressed_bytes=_on_all_cores(decompress) / len(sample),
        written_bytes=_on_all_cores(write) / len(sample),
        scanned_files=timed("du", "-s", tree).seconds / files / CORES,
        created_files=timed("cp", "-a", tree, scratch / "copy").seconds / files / CORES,
        synced_bytes=synced / len(sample),
        syncs=min(_write_and_sync(scratch / f"small{n}", b"x") for n in range(5)),
    )


def _sample(source: Path, size: int) -> bytes:
    """Non-zero blocks, taken evenly from all of `source`."""
    files = regular_files(source)
    share = size / max(1, sum(file.stat().st_blocks * 512 for file in files))
    sample, seen = bytearray(), 0
    for _, block in (block for file in files for block in data_blocks(file)):
        seen += len(block)
        if len(sample) < seen * share and block.count(0) < len(block):
            sample += block
    return bytes(sample[: size + MIB])


def _on_all_cores(job: Callable[[int], object]) -> float:
    """The best of three times for one job, when every core runs one."""
    times = []
    with ThreadPoolExecutor(CORES) as pool:
        for _ in range(3):
            start = time.perf_counter()
            list(pool.map(job, range(CORES)))
            times.append(time.perf_counter() - start)
    return min(times) / CORES


def _write_and_sync(path: Path, data: bytes) -> float:
    os.sync()
    start = time.perf_counter()
    with path.open("wb", buffering=0) as stream:
        stream.write(data)
        os.fdatasync(stream.fileno())
    return time.perf_counter() - start
