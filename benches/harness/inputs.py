"""The corpus as the suites see it: as recorded, enlarged, or a tiny stand-in."""

import os
import random
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from .data import MIB, PAGE, make_tree, regular_files, text
from .process import command


@dataclass(frozen=True)
class Step:
    """A guest's memory and disk at one instant. Both lie in one directory."""

    memory: Path
    disk: Path


@dataclass(frozen=True)
class Corpus:
    rootfs: Path
    steps: list[Step]

    @staticmethod
    def load(root: Path, boot: str) -> "Corpus":
        memories = sorted((root / boot).glob("mem.[0-9]*"), key=lambda path: int(path.suffix[1:]))
        steps = [Step(memory, memory.with_stem("disk")) for memory in memories]
        return Corpus(root / "rootfs", steps)

    @staticmethod
    def tiny(root: Path) -> "Corpus":
        """Made-up input with a corpus's layout, to check that the suites work."""
        files = make_tree(root / "rootfs", 300, size=3000)
        (root / "rootfs/link").symlink_to("0/0")
        (root / "rootfs/twin").hardlink_to(files[0])
        (root / "a").mkdir()
        rng = random.Random(0)
        for name, size in (("mem", 8 * MIB), ("disk", 16 * MIB)):
            pages: dict[int, bytes] = {}
            for step, dirty in enumerate((500, 100, 10)):
                pages |= {rng.randrange(0, size, PAGE): text(rng, PAGE) for _ in range(dirty)}
                with (root / f"a/{name}.{step:02}").open("wb") as image:
                    image.truncate(size)
                    for offset, page in pages.items():
                        os.pwrite(image.fileno(), page, offset)
        return Corpus.load(root, "a")


@cache
def _disguise(copy: int) -> bytes:
    """A byte substitution that defeats deduplication, and keeps zeros and compressibility."""
    return bytes([0, *((byte + copy) % 255 + 1 for byte in range(255))])


def copy_tree(source: Path, target: Path, scale: int) -> None:
    """Copies a tree; above scale 1, that many times over with different contents."""
    command("cp", "-a", source, target)
    for copy in range(1, scale):
        command("cp", "-a", source, target / f"copy{copy}")
        for file in regular_files(target / f"copy{copy}"):
            file.write_bytes(file.read_bytes().translate(_disguise(copy)))


class Replay:
    """Gives a corpus's steps one at a time, each image `scale` times as large."""

    def __init__(self, steps: list[Step], scale: int, scratch: Path) -> None:
        self.steps, self.scale = steps, scale
        self.enlarged = Step(scratch / "mem", scratch / "disk")

    def __len__(self) -> int:
        return len(self.steps)

    def at(self, number: int) -> Step:
        """The files of a step. They are valid until the next call."""
        step = self.steps[number]
        if self.scale == 1:
            return step
        self._enlarge(step.memory, self.enlarged.memory)
        self._enlarge(step.disk, self.enlarged.disk)
        return self.enlarged

    def _enlarge(self, source: Path, target: Path) -> None:
        size = source.stat().st_size
        target.touch()
        with source.open("rb") as original, target.open("r+b", buffering=0) as image:
            image.truncate(size * self.scale)
            for offset in range(0, size, 16 * PAGE):
                block = original.read(16 * PAGE)
                # The first copy is undisguised, so it shows what the last step left here.
                if os.pread(image.fileno(), len(block), offset) != block:
                    for copy in range(self.scale):
                        disguised = block.translate(_disguise(copy))
                        os.pwrite(image.fileno(), disguised, copy * size + offset)
