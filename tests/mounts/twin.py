"""Makes the same random calls in a lazy workspace and in a plain directory, which must agree.

Usage: twin.py SEED, in a directory that has neither `plain` nor `lazy`.
"""

import ctypes
import mmap
import os
import random
import stat
import struct
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

NAMES = ["a", "b", ".c", "n" * 255]
XATTRS = ["user.note", "user.overlay.opaque", "user.containers.override_stat"]
ACLS = ["system.posix_acl_access", "system.posix_acl_default"]
# For the owner, one other user, the group, the mask and the rest.
ACL = struct.pack("<I", 2) + b"".join(
    struct.pack("<HHi", *entry)
    for entry in [(1, 7, -1), (2, 5, 1234), (4, 4, -1), (16, 6, -1), (32, 0, -1)]
)
LONG_AGO = 1_000_000_000
AT_FDCWD, RENAME_EXCHANGE = -100, 2
LIBC = ctypes.CDLL(None, use_errno=True)

rng = random.Random(int(sys.argv[1]))


class Side:
    def __init__(self, root: str) -> None:
        self.root = Path(root)
        self.files: list[int] = []

    def close(self) -> None:
        while self.files:
            os.close(self.files.pop())


plain, lazy = Side("plain"), Side("lazy")


def sbx(*args: str) -> str:
    print("sbx", *args, file=sys.stderr)
    return subprocess.check_output(["sbx", *args], text=True).strip()


def is_dir(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def walk(path: Path) -> Iterator[Path]:
    """Children first."""
    for child in sorted(path.iterdir()) if is_dir(path) else []:
        yield from walk(child)
    yield path


def describe(root: Path) -> dict[str, object]:
    found: dict[str, object] = {}
    first_names: dict[int, str] = {}
    for path in walk(root):
        name, it = str(path.relative_to(root)), path.lstat()
        keys = sorted(os.listxattr(path, follow_symlinks=False))
        found[name] = {
            "mode": oct(it.st_mode),
            "owner": (it.st_uid, it.st_gid),
            "mtime": it.st_mtime_ns if it.st_mtime <= LONG_AGO else "recent",
            "inode": first_names.setdefault(it.st_ino, name),
            "links": None if is_dir(path) else it.st_nlink,
            "xattrs": [(key, os.getxattr(path, key, follow_symlinks=False)) for key in keys],
            "bytes": hash(path.read_bytes()) if stat.S_ISREG(it.st_mode) else None,
            "target": path.readlink() if path.is_symlink() else None,
        }
    return found


def compare(root: str) -> None:
    found, wanted = describe(Path(root)), describe(Path("plain"))
    for name in sorted(found.keys() | wanted.keys()):
        assert found.get(name) == wanted.get(name), (root, name, found.get(name), wanted.get(name))


def random_path() -> Path:
    path = Path(rng.choice(NAMES))
    while is_dir("plain" / path) and rng.random() < 0.7:
        path /= rng.choice(NAMES)
    return path


def remove_all(top: Path) -> None:
    for path in walk(top):
        (path.rmdir if is_dir(path) else path.unlink)()


def exchange(one: Path, other: Path) -> None:
    if LIBC.renameat2(AT_FDCWD, bytes(one), AT_FDCWD, bytes(other), RENAME_EXCHANGE):
        raise OSError(ctypes.get_errno(), "renameat2")


def write(path: Path, flags: int, data: bytes) -> None:
    with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | flags, 0o666), "wb") as file:
        file.write(data)


def store(path: Path, data: bytes) -> None:
    with path.open("r+b") as file:
        if size := path.stat().st_size:
            with mmap.mmap(file.fileno(), size) as mapped:
                mapped[size // 2] = data[0]
    # When a store through a mapping moves the mtime is up to the filesystem.
    os.utime(path)


def random_call(weights: dict[str, int]) -> Callable[[Side], object]:
    one, other = random_path(), random_path()
    data, size = rng.randbytes(rng.choice([1, 100, 70_000])), rng.randrange(100_000)
    key, acl, when = rng.choice(XATTRS), rng.choice(ACLS), rng.randrange(LONG_AGO * 10**9)
    flags, which = rng.choice([os.O_RDONLY, os.O_RDWR]), rng.randrange(100)
    here = "plain" / one
    modes = [0o755, 0o755, 0o555, 0o2775] if is_dir(here) else [0o644, 0o444, 0o4755]
    mode, target = rng.choice(modes), rng.choice(NAMES[:3]) + "-target"

    def held(side: Side) -> int:
        return side.files[which % len(side.files)]

    calls: dict[str, Callable[[Side, Path], object]] = {
        "mkdir": lambda _, path: path.mkdir(),
        "symlink": lambda _, path: path.symlink_to(target),
        "mkfifo": lambda _, path: os.mkfifo(path),
        "unlink": lambda _, path: path.unlink(),
        "rmdir": lambda _, path: path.rmdir(),
        "remove": lambda _, path: remove_all(path),
        "rename": lambda side, path: path.rename(side.root / other) and None,
        "exchange": lambda side, path: exchange(path, side.root / other),
        "link": lambda side, path: os.link(path, side.root / other, follow_symlinks=False),
        "touch": lambda _, path: os.utime(path, ns=(when, when), follow_symlinks=False),
        "chown": lambda _, path: os.chown(path, which % 2, which % 3, follow_symlinks=False),
        "chmod": lambda _, path: path.chmod(mode),
        "set": lambda _, path: os.setxattr(path, key, b"y"),
        "unset": lambda _, path: os.removexattr(path, key),
        "acl": lambda _, path: os.setxattr(path, acl, ACL),
    }
    if plain.files:
        calls |= {
            "pread": lambda side, _: hash(os.pread(held(side), 5000, size // 10)),
            "pwrite": lambda side, _: os.pwrite(held(side), data, size),
            "fchmod": lambda side, _: os.fchmod(held(side), 0o640),
            "fstat": lambda side, _: (it := os.fstat(held(side))).st_size + it.st_nlink,
            "fsync": lambda side, _: os.fsync(held(side)),
        }
    if not here.is_symlink() and not here.is_fifo() and not here.is_dir():
        calls |= {
            "write": lambda _, path: write(path, os.O_TRUNC, data),
            "append": lambda _, path: write(path, os.O_APPEND, data),
            "truncate": lambda _, path: os.truncate(path, size),
            "open": lambda side, path: side.files.append(os.open(path, flags)),
            "mmap": lambda _, path: store(path, data),
        }
    name = rng.choices(list(calls), [weights.get(name, 1) for name in calls])[0]
    print(name, *(str(path).replace(NAMES[-1], "N") for path in (one, other)), file=sys.stderr)

    def outcome(side: Side) -> object:
        try:
            return calls[name](side, side.root / one)
        except OSError as error:
            return os.strerror(error.errno or 0)

    return outcome


def discard(root: str) -> None:
    subprocess.check_call(["sh", "-c", 'chmod -R u+rwx "$0" && rm -r "$0"', root])


def main() -> None:
    repo = f"--repo=twin-{sys.argv[1]}"
    plain.root.mkdir()
    for _ in range(300):
        random_call({"mkdir": 20, "write": 10, "link": 20, "remove": 0})(plain)
    plain.close()
    for path in walk(plain.root):
        os.utime(path, (LONG_AGO, LONG_AGO), follow_symlinks=False)
    commits = [sbx("commit", "-q", repo, "--dir=plain")]
    sbx("checkout", "main", repo, "--to=lazy", "--lazy")

    for _ in range(8):
        for _ in range(60):
            call = random_call({"mkdir": 4, "rename": 6, "link": 3, "write": 3})
            found, wanted = call(lazy), call(plain)
            assert found == wanted, (found, wanted)
        plain.close()
        lazy.close()
        if rng.random() < 0.4:
            # What it shows next comes from the upper alone.
            sbx("serve", "--stop", "--all")
        commits.append(sbx("-C", "lazy", "commit", "-q"))
        compare("lazy")
        sbx("checkout", commits[-1], repo, "--to=copy")
        compare("copy")
        sbx("workspace", "rm", "copy")
        discard("copy")
        if rng.random() < 0.4:
            earlier = rng.choice(commits)
            sbx("-C", "lazy", "rollback", earlier)
            discard("plain")
            sbx("checkout", earlier, repo, "--to=plain")
            sbx("workspace", "rm", "plain")
            compare("lazy")
    sbx("workspace", "rm", "lazy")
    discard("plain")


main()
