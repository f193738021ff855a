"""A QEMU guest that runs its next step when told to, and holds still to be copied."""

import json
import shlex
import shutil
import socket
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .debian import run

STEP_TIMEOUT_SECONDS = 1800
MARKER = b"step ended with "

# The steps ride in the initramfs, since a serial line would limit their length.
INIT = """#!/busybox sh
for module in /*.ko; do /busybox insmod $module; done
/busybox mkdir /target
/busybox mount -t devtmpfs devtmpfs /dev
until /busybox mount -t ext4 /dev/vda /target; do /busybox sleep 1; done
for pair in devtmpfs:dev proc:proc sysfs:sys; do
    /busybox mount -t ${pair%:*} none /target/${pair#*:}
done
export HOME=/root PATH=/usr/sbin:/usr/bin
exec /busybox switch_root /target /bin/bash -c "$(/busybox cat /steps)"
"""


class GuestError(Exception):
    pass


class Guest:
    def __init__(self, home: Path, console: socket.socket, control: socket.socket) -> None:
        self._home = home
        self._console, self._control = console.makefile("rwb"), control.makefile("rwb")
        self._await_marker()
        self._control.readline()
        self._qmp("qmp_capabilities")

    def run_next_step(self) -> None:
        self._console.write(b"\n")
        self._console.flush()
        self._await_marker()

    def save(self, memory: Path, disk: Path) -> None:
        self._qmp("stop")
        run("cp", "--sparse=always", self._home / "memory", memory)
        run("cp", "--sparse=always", self._home / "disk", disk)
        self._qmp("cont")

    def _await_marker(self) -> None:
        output = b""
        for line in self._console:
            output = (output + line)[-2000:]
            if line.strip() == MARKER + b"0":
                return
            if line.startswith(MARKER):
                break
        raise GuestError(f"the guest failed; its last output:\n{output.decode(errors='replace')}")

    def _qmp(self, command: str) -> None:
        self._control.write(json.dumps({"execute": command}).encode() + b"\n")
        self._control.flush()
        replies = (reply for reply in map(json.loads, self._control) if "event" not in reply)
        reply = next(replies, {"error": "it has exited"})
        if "error" in reply:
            raise GuestError(f"QEMU refused {command}: {reply['error']}")


def script(steps: list[str]) -> str:
    """Reports once when booted and once after each step, and waits for a line each time."""
    report = f'status=$?; sync; printf "\\n{MARKER.decode()}%s\\n" $status; read -r\n'
    return report + "".join(f"eval {shlex.quote(step)} </dev/null; {report}" for step in steps)


def pack_initramfs(out: Path, steps: list[str], home: Path) -> None:
    tree = shutil.copytree(out / "boot/initramfs", home / "initramfs")
    (tree / "steps").write_text(script(steps))
    (tree / "init").write_text(INIT)
    (tree / "init").chmod(0o755)
    names = "\n".join(file.name for file in tree.iterdir()).encode()
    pack = ["cpio", "--quiet", "--create", "--format=newc", "-O", str(home / "initrd")]
    subprocess.run(pack, input=names, cwd=tree, check=True)


@contextmanager
def boot(out: Path, steps: list[str], memory_mib: int) -> Iterator[Guest]:
    with tempfile.TemporaryDirectory(prefix="guest.", dir=out) as scratch:
        home = Path(scratch)
        pack_initramfs(out, steps, home)
        run("cp", "--sparse=always", out / "base.ext4", home / "disk")
        (console, its_console), (control, its_control) = socket.socketpair(), socket.socketpair()
        options = [
            ("-machine", "q35,accel=tcg,memory-backend=ram"),
            ("-object", f"memory-backend-file,id=ram,mem-path=memory,size={memory_mib}M,share=on"),
            ("-drive", "if=virtio,format=raw,file=disk"),
            ("-kernel", str(out / "boot/vmlinuz")),
            ("-initrd", "initrd"),
            ("-append", "console=ttyS0 quiet panic=-1"),
            ("-chardev", f"socket,id=console,fd={its_console.fileno()}"),
            ("-serial", "chardev:console"),
            ("-chardev", f"socket,id=control,fd={its_control.fileno()}"),
            ("-mon", "control,mode=control"),
            ("-display", "none", "-nodefaults", "-no-reboot"),
        ]
        words = ["qemu-system-x86_64", *(word for option in options for word in option)]
        with its_console, its_control:
            ends = (its_console.fileno(), its_control.fileno())
            qemu = subprocess.Popen(words, cwd=home, stdin=subprocess.DEVNULL, pass_fds=ends)
        try:
            console.settimeout(STEP_TIMEOUT_SECONDS)
            control.settimeout(STEP_TIMEOUT_SECONDS)
            yield Guest(home, console, control)
        finally:
            qemu.kill()
            qemu.wait()
