"""How much an agent's steps grow the store: in a VM made by `run`, and in one made by `vm start`.

Needs a KVM that boots Linux (inside scripts/kvm-lab will do), SBX_FIRECRACKER, and in SBX_KERNELS a
directory that kvm-lab has filled, for its `vmlinux` and `modules`.
"""

import json
import os
import shutil
import time
from collections.abc import Callable
from pathlib import Path

from corpus.guest import MARKER, STEP_TIMEOUT_SECONDS, pack_initramfs
from harness import Bench, Row, Sbx, Skip, Unit, at_most, check, command, disk_usage

STEPS = Path(__file__).with_name("corpus") / "coding.steps"
MEMORY_MIB = 1024
DRIVERS = ["crc32c_generic", "virtio_mmio", "virtio_blk", "ext4"]
BASELINE = "vm start"


def run(bench: Bench) -> None:
    if bench.quick or not {"SBX_FIRECRACKER", "SBX_KERNELS"} <= os.environ.keys():
        raise Skip("needs a real corpus, SBX_FIRECRACKER and SBX_KERNELS")
    steps = [line for line in STEPS.read_text().splitlines() if not line.startswith("#")]
    kernels = Path(os.environ["SBX_KERNELS"]).resolve()
    grown = from_image(bench, kernels, steps)
    peer = bench.peer(BASELINE, lambda: {"growth": from_config(bench, kernels, steps)})
    peers = {BASELINE: peer["growth"]} if peer else {}
    title = "Store growth over a coding task, in a VM made by `run`"
    bench.report(Row("steps", title, grown, peers, [at_most(0.5, BASELINE)], Unit.BYTES))


def growth(bench: Bench, sbx: Sbx, vm: Path, steps: list[str], do: Callable[[str], None]) -> int:
    """From the commit of the first step, which is the state after boot, to that of the last."""
    sizes = []
    try:
        for step in steps:
            do(step)
            sbx("commit", cwd=vm)
            sizes.append(disk_usage(sbx.store / "packs"))
            bench.say(f"{sizes[-1] - sizes[0]:>11} {step:.60}")
    finally:
        sbx("vm", "stop", "--discard", cwd=vm)
    return sizes[-1] - sizes[0]


def from_image(bench: Bench, kernels: Path, steps: list[str]) -> int:
    sbx, home = bench.sbx(), bench.directory()
    command("tar", "-C", bench.corpus.rootfs, "-cf", home / "root.tar", ".")
    kernel = ("--kernel", kernels / "vmlinux", "--modules", kernels / "modules")
    size = ("--cpus", "1", "--mem", f"{MEMORY_MIB}M", "--disk-size", "2G")
    program = ("--firecracker-bin", os.environ["SBX_FIRECRACKER"])
    sbx("run", home / "root.tar", "--to", home / "vm", *kernel, *size, *program)

    def do(step: str) -> None:
        # The steps are written for one shell, so each starts where the last one ended.
        script = (
            'cd "$(cat /dev/shm/cwd || echo /)"; eval "$0" >/dev/null 2>&1 && pwd >/dev/shm/cwd'
        )
        sbx("exec", "--no-commit", "--", "bash", "-c", script, step, cwd=home / "vm")

    return growth(bench, sbx, home / "vm", steps, do)


def from_config(bench: Bench, kernels: Path, steps: list[str]) -> int:
    sbx, home = bench.sbx(), bench.directory()
    command("mkfs.ext4", "-q", "-b", "4096", "-d", bench.corpus.rootfs, home / "disk", "2G")
    (tree := home / "boot/initramfs").mkdir(parents=True)
    shutil.copy("/bin/busybox", tree)
    release = (kernels / "modules").resolve().name
    where = ("--dirname", kernels / "kernel", "-S", release)
    plan = command("modprobe", *where, "--show-depends", "--all", *DRIVERS).stdout
    modules = [line.split()[1] for line in plan.splitlines() if line.startswith("insmod")]
    for order, module in enumerate(dict.fromkeys(modules)):
        shutil.copy(module, tree / f"{order:02}.ko")
    pack_initramfs(home, steps, home)
    config = {
        "boot-source": {
            "kernel_image_path": str(kernels / "vmlinux"),
            "initrd_path": "initrd",
            "boot_args": "console=ttyS0 reboot=k panic=1 quiet",
        },
        "drives": [{"drive_id": "root", "path_on_host": "disk", "is_root_device": False}],
        "machine-config": {"vcpu_count": 1, "mem_size_mib": MEMORY_MIB},
    }
    (home / "vm.json").write_text(json.dumps(config))
    program = ("--firecracker-bin", os.environ["SBX_FIRECRACKER"])
    sbx("vm", "start", "--config", "vm.json", "--to", "vm", *program, cwd=home)
    log = home / "vm/console.log"

    def wait_for_report(number: int) -> None:
        deadline = time.monotonic() + STEP_TIMEOUT_SECONDS
        while log.read_bytes().count(MARKER + b"0") < number:
            check(time.monotonic() < deadline, f"a step failed: {log.read_bytes()[-500:]!r}")
            time.sleep(0.5)

    def do(_: str) -> None:
        wait_for_report(1)
        reports = log.read_bytes().count(MARKER)
        (home / "vm/console.in").write_text("\n")
        wait_for_report(reports + 1)

    return growth(bench, sbx, home / "vm", steps, do)
