"""The parts that every boot shares: a root tree, its disk image, a kernel and its drivers."""

import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

RELEASE = "bookworm"
# What an agent's sandbox for Python and C would have.
PACKAGES = [
    "gcc",
    "git",
    "libc6-dev",
    "libpython3.11-testsuite",
    "make",
    "procps",
    "python3",
    "python3-venv",
    "sqlite3",
]


def run(*args: str | Path) -> str:
    return subprocess.check_output(args, text=True)


@contextmanager
def published(path: Path) -> Iterator[Path]:
    """Gives a name to build under, so that `path` appears whole or not at all."""
    with tempfile.TemporaryDirectory(prefix="partial.", dir=path.parent) as scratch:
        # apt downloads as a user of its own.
        Path(scratch).chmod(0o755)
        yield Path(scratch) / path.name
        (Path(scratch) / path.name).rename(path)


def prepare(out: Path, mirrors: list[str]) -> None:
    def bootstrap(variant: str, packages: list[str], target: Path) -> None:
        print(f"Installing {' '.join(packages)}", flush=True)
        options = [f"--variant={variant}", f"--include={','.join(packages)}"]
        run("mmdebstrap", "--quiet", *options, RELEASE, target, *mirrors)

    if not (out / "rootfs").exists():
        with published(out / "rootfs") as rootfs:
            bootstrap("apt", PACKAGES, rootfs)
    if not (out / "base.ext4").exists():
        with published(out / "base.ext4") as image:
            run("mkfs.ext4", "-q", "-b", "4096", "-d", out / "rootfs", image, "2G")
    if not (out / "boot").exists():
        with published(out / "boot") as boot:
            unpacked = boot.with_name("unpacked")
            bootstrap("extract", ["linux-image-cloud-amd64", "busybox-static"], unpacked)
            pick_boot_files(unpacked, boot)


def pick_boot_files(unpacked: Path, boot: Path) -> None:
    """The kernel, and for the initramfs busybox and the disk's drivers in loading order."""
    [kernel] = unpacked.glob("boot/vmlinuz-*")
    version = kernel.name.removeprefix("vmlinuz-")
    initramfs = boot / "initramfs"
    initramfs.mkdir(parents=True)
    shutil.copy(kernel, boot / "vmlinuz")
    shutil.copy(unpacked / "bin/busybox", initramfs)
    run("depmod", "--basedir", unpacked, version)
    drivers = ["--all", "virtio_pci", "virtio_blk", "ext4"]
    plan = run("modprobe", "--dirname", unpacked, "-S", version, "--show-depends", *drivers)
    modules = [line.split()[1] for line in plan.splitlines() if line.startswith("insmod")]
    for order, module in enumerate(dict.fromkeys(modules)):
        shutil.copy(module, initramfs / f"{order:02}.ko")
