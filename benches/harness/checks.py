"""A figure counts only if what comes back is right."""

import os
import stat
from pathlib import Path

import blake3

from .data import MIB, PAGE, data_blocks
from .process import Failure


def check(condition: bool, complaint: str) -> None:
    if not condition:
        raise Failure(complaint)


def check_same_bytes(found: Path, wanted: Path) -> None:
    check(found.stat().st_size == wanted.stat().st_size, f"{found} is not as long as {wanted}")
    for one, other in ((found, wanted), (wanted, found)):
        with other.open("rb", buffering=0) as stream:
            for offset, block in data_blocks(one):
                same = os.pread(stream.fileno(), len(block), offset) == block
                check(same, f"{found} differs from {wanted} in the MiB from {offset}")


def check_sparse(path: Path) -> None:
    """The file takes no more space than its non-zero pages, and a little for its extent tree."""
    zero = bytes(PAGE)
    needed = PAGE * sum(
        block[at : at + PAGE] != zero
        for _, block in data_blocks(path)
        for at in range(0, len(block), PAGE)
    )
    used = path.stat().st_blocks * 512
    check(used <= needed * 1.02 + MIB, f"{path} takes {used} bytes for {needed} of data")


def check_same_tree(found: Path, wanted: Path) -> None:
    """Names, contents, modes, owners, mtimes, xattrs, devices and hard links all match."""
    ours, theirs = _describe(found), _describe(wanted)
    for name in sorted(ours.keys() | theirs.keys()):
        a, b = ours.get(name), theirs.get(name)
        check(a == b, f"{found / name} is\n  {a}\nand should be\n  {b}")


def _describe(root: Path) -> dict[Path, dict[str, object]]:
    entries: dict[Path, dict[str, object]] = {}
    first_names: dict[int, Path] = {}
    for path in [root, *sorted(root.rglob("*"))]:
        name, info = path.relative_to(root), path.lstat()
        content: object = info.st_rdev
        if stat.S_ISREG(info.st_mode):
            content = blake3.blake3(path.read_bytes()).hexdigest()
        elif stat.S_ISLNK(info.st_mode):
            content = path.readlink()
        entries[name] = {
            "mode": stat.filemode(info.st_mode),
            "owner": (info.st_uid, info.st_gid),
            "mtime": info.st_mtime_ns,
            "content": content,
            "first name": first_names.setdefault(info.st_ino, name),
            "xattrs": {
                key: os.getxattr(path, key, follow_symlinks=False)
                for key in os.listxattr(path, follow_symlinks=False)
            },
        }
    return entries
