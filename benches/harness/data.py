"""Making, reading and sizing input."""

import errno
import os
import random
from collections.abc import Iterator
from pathlib import Path

from .process import command

KIB, MIB, GIB = 2**10, 2**20, 2**30
PAGE = 4 * KIB
_WORDS = [random.Random(n).randbytes(2 + n % 4).hex().encode() for n in range(2000)]


def text(rng: random.Random, size: int) -> bytes:
    """Lines of words that compress about as well as source code."""
    lines = (b" ".join(rng.choices(_WORDS, k=10)) + b"\n" for _ in range(size // 50 + 1))
    return b"".join(lines)[:size]


def make_tree(root: Path, files: int, size: int = 300) -> list[Path]:
    """Writes distinct text files, a hundred to a directory, and returns their paths."""
    rng = random.Random(files)
    paths = [root / f"{n // 10_000}/{n // 100 % 100}/{n}.txt" for n in range(files)]
    for n, path in enumerate(paths):
        if n % 100 == 0:
            path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text(rng, size))
    return paths


def regular_files(root: Path) -> list[Path]:
    paths = [root] if root.is_file() else sorted(root.rglob("*"))
    return [path for path in paths if not path.is_symlink() and path.is_file()]


def disk_usage(path: Path) -> int:
    return int(command("du", "-sB1", path).stdout.split()[0])


def apparent_size(path: Path) -> int:
    return sum(file.stat().st_size for file in regular_files(path))


def warm(*paths: Path) -> None:
    """Brings files, or all below directories, into the page cache."""
    buffer = bytearray(MIB)
    for file in (file for path in paths for file in regular_files(path)):
        with file.open("rb", buffering=0) as stream:
            while stream.readinto(buffer):
                pass


def data_blocks(path: Path) -> Iterator[tuple[int, bytes]]:
    """A file's contents, less its holes, as offsets and pieces of up to 1 MiB."""
    with path.open("rb", buffering=0) as stream:
        fd, end = stream.fileno(), 0
        while True:
            try:
                start = os.lseek(fd, end, os.SEEK_DATA)
            except OSError as error:
                if error.errno == errno.ENXIO:
                    return
                raise
            end = os.lseek(fd, start, os.SEEK_HOLE)
            for offset in range(start, end, MIB):
                yield offset, os.pread(fd, min(MIB, end - offset), offset)


def write_diff(path: Path, memory_size: int, seed: int) -> None:
    """Writes a Firecracker Diff: 1 MiB of new pages, scattered over the whole memory."""
    rng = random.Random(seed)
    with path.open("wb") as diff:
        diff.truncate(memory_size)
        for page in rng.sample(range(memory_size // PAGE), MIB // PAGE):
            os.pwrite(diff.fileno(), text(rng, PAGE), page * PAGE)
