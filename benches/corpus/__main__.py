"""Boots Debian under QEMU, runs a list of shell steps in it, and keeps its state after each.

  OUT/rootfs/       the guest's files, which are also the input of the `files` suite
  OUT/NAME/mem.NN   its RAM after step NN, laid out like a Firecracker Full snapshot
  OUT/NAME/disk.NN  its ext4 disk at the same instant

Needs root and an x86-64 host, but no KVM. The guest has no network. The default steps take
some minutes and 13 GiB. Further recordings in the same OUT reuse its rootfs.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

from . import debian
from .guest import GuestError, boot


def read_steps(path: Path) -> list[str]:
    lines = map(str.strip, path.read_text(encoding="utf-8-sig").splitlines())
    return [line for line in lines if line and not line.startswith("#")]


def record(out: Path, name: str, steps: list[str], memory_mib: int) -> None:
    with debian.published(out / name) as recording:
        recording.mkdir()
        with boot(out, steps, memory_mib) as guest:
            for number, step in enumerate(steps):
                print(f"{name} {number:02}: {step:.90}", flush=True)
                guest.run_next_step()
                guest.save(recording / f"mem.{number:02}", recording / f"disk.{number:02}")


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="benches/make-corpus",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("out", type=Path, metavar="OUT")
    add(
        "--steps",
        type=Path,
        default=Path(__file__).with_name("coding.steps"),
        metavar="FILE",
        help="one shell line for each step, all run by one shell (default: coding.steps)",
    )
    add("--name", default="a", help="the recording's directory in OUT (default: a)")
    add("--memory-mib", type=int, default=1024, metavar="N", help="default: 1024")
    add("--mirror", action="append", default=[], help="a Debian mirror or an apt sources file")
    args = parser.parse_args()
    out = args.out.resolve()
    if os.geteuid() != 0:
        parser.error("building a root filesystem needs root")
    if (out / args.name).exists():
        parser.error(f"{out / args.name} exists; remove it or give another --name")
    try:
        steps = read_steps(args.steps)
        if not steps:
            parser.error(f"{args.steps} has no steps")
        out.mkdir(parents=True, exist_ok=True)
        debian.prepare(out, args.mirror)
        record(out, args.name, steps, args.memory_mib)
    except (GuestError, OSError, UnicodeError, subprocess.CalledProcessError) as error:
        sys.exit(f"error: {error}")


main()
