"""gVisor sandboxes beside bare runsc and borg, and a coding task of 200 steps."""

import json
import os
import shutil
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median

from corpus import review
from harness import KIB, Bench, Borg, Row, Sbx, Skip, Unit, at_most, check, command, under
from harness.data import apparent_size

BARE, BORG = "runsc", "borg, 4 KiB chunks"
CORPUS = Path(__file__).with_name("corpus")
SHELL = ("/bin/busybox", "sh", "-c")
READY = "until test -p /dev/shm/say; do /bin/busybox sleep 0.1; done"
# As sbx runs it.
FLAGS = ("--network=none", "--overlay2=none", "--file-access=shared", "--ignore-cgroups")

Inside = Callable[[str], str]


def run(bench: Bench) -> None:
    if os.geteuid() or not all(map(shutil.which, ("runsc", "busybox"))):
        raise Skip("needs root, runsc and a static busybox")
    for mib in bench.pick([100, 1024], [4]):
        if bench.wants(*(f"{row}-{mib}" for row in ("pause", "restore", "growth", "idle"))):
            with sandboxes(bench) as sbx:
                with_ballast(bench, sbx, mib)
    if bench.wants("task-step", "task-pause", "task-growth", "task-rollback"):
        with sandboxes(bench) as sbx:
            coding_task(bench, sbx)


@contextmanager
def sandboxes(bench: Bench) -> Iterator[Sbx]:
    sbx = bench.sbx()
    with sbx.serving():
        try:
            yield sbx
        finally:
            for box in sbx("sandbox", "list", "-q").stdout.splitlines():
                sbx("workspace", "rm", "--delete", "--discard", box)


def stored(sbx: Sbx) -> int:
    """Without the working files of sandboxes, which lie in the store's directory too."""
    return sum(apparent_size(sbx.store / name) for name in ("packs", "log", "index"))


def python_root(bench: Bench) -> Path:
    root = bench.directory() / "root"
    command("/usr/bin/python3", "-I", CORPUS / "python_root.py", root)
    (root / "bin").mkdir(exist_ok=True)
    shutil.copy(shutil.which("busybox") or "", root / "bin")
    shutil.copy(CORPUS / "ballast.py", root)
    return root


def start(bench: Bench, sbx: Sbx, root: Path) -> Path:
    image, box = bench.directory() / "root.tar", bench.directory()
    command("tar", "-C", root, "-cf", image, ".")
    sbx("run", image, "--kind", "gvisor", "--to", box)
    return box


def in_sandbox(sbx: Sbx, box: Path) -> Inside:
    return lambda script: sbx("exec", "--no-commit", "--", *SHELL, script, cwd=box).stdout


def ask(inside: Inside, question: str) -> tuple[float, int]:
    """The longest that the program stood still since it was last asked, and how much it holds."""
    gap, orders = inside(f"echo {question} >/dev/shm/ask; /bin/busybox cat /dev/shm/say").split()
    return float(gap), int(orders)


def pause_of(inside: Inside, save: Callable[[], object]) -> float:
    os.sync()
    ask(inside, "work")
    save()
    return ask(inside, "gap")[0]


def with_ballast(bench: Bench, sbx: Sbx, mib: int) -> None:
    root, rounds = python_root(bench), bench.pick(9, 2)
    program = ("/usr/bin/python3", "/ballast.py", str(mib))
    bare = bench.peer(f"{BARE} {mib}", lambda: bare_runsc(root, program, rounds))
    box = start(bench, sbx, root)
    inside, borg = in_sandbox(sbx, box), Archive(bench, sbx, box, bool(bare))
    sbx("exec", "--detach", "--no-commit", "--", *program, cwd=box)
    inside(READY)
    sbx("commit", cwd=box)
    borg.add()

    pauses, grown, borg_grown = [], 0, 0
    for _ in range(rounds):
        before = stored(sbx)
        pauses.append(pause_of(inside, lambda: sbx("commit", cwd=box)))
        grown += stored(sbx) - before
        borg_grown += borg.add()
    orders = ask(inside, "gap")[1]

    def idle() -> int:
        before = stored(sbx)
        sbx("exec", "--", *SHELL, "true", cwd=box)
        return stored(sbx) - before

    def restore() -> float:
        forks = bench.directory()
        forked = sbx.timed("fork", "HEAD", "--to", forks, cwd=box).seconds
        began = time.perf_counter()
        check(ask(in_sandbox(sbx, forks / "1"), "gap")[1] == orders, "the fork has other memory")
        seconds = forked + time.perf_counter() - began
        sbx("workspace", "rm", "--delete", "--discard", forks / "1")
        return seconds

    idle_bytes = median(idle() for _ in range(rounds))
    # The source would take a share of the cores, which it does not beside bare runsc.
    sbx("sandbox", "suspend", cwd=box)
    restored = median(restore() for _ in range(rounds))
    size = f"with {mib} MiB of Python objects"
    for name, title, value, target in (
        ("pause", "The pause of a commit, as a process sees it", median(pauses), 1.2),
        ("restore", "From a commit to the first output", restored, 1.5),
    ):
        peers = {BARE: bare[name]} if bare else {}
        bench.report(Row(f"{name}-{mib}", f"{title}, {size}", value, peers, [at_most(target)]))
    peers = {BORG: borg_grown / rounds} if borg_grown else {}
    title = f"Growth for a step that changes 2,000 objects, {size}"
    bench.report(Row(f"growth-{mib}", title, grown / rounds, peers, [at_most(0.5)], Unit.BYTES))
    title = f"Growth for `exec true`, {size}"
    bench.report(Row(f"idle-{mib}", title, idle_bytes, {}, [under(100 * KIB)], Unit.BYTES))


class Archive:
    """borg, given the very checkpoints that sbx has stored."""

    def __init__(self, bench: Bench, sbx: Sbx, box: Path, has_peers: bool) -> None:
        self.sbx, self.box, self.files = sbx, box, bench.directory()
        is_wanted = has_peers and shutil.which("borg")
        self.borg = Borg(bench.directory(), page_chunks=True) if is_wanted else None

    def add(self) -> int:
        """Returns by how much it grew."""
        if not self.borg:
            return 0
        for name in ("checkpoint.img", "pages_meta.img", "pages.img"):
            with (self.files / name).open("wb") as file:
                cat = (self.sbx.binary, "cat", f"HEAD:memory/{name}")
                subprocess.run(cat, cwd=self.box, env=self.sbx.env, stdout=file, check=True)
        before = self.borg.size()
        self.borg.commit(self.files, ".")
        return self.borg.size() - before


def bare_runsc(root: Path, program: tuple[str, ...], rounds: int) -> dict[str, float]:
    bundle, image = root.parent, root.parent / "image"
    config = {
        "ociVersion": "1.0.2",
        "root": {"path": str(root)},
        "process": {"cwd": "/", "args": program},
    }
    (bundle / "config.json").write_text(json.dumps(config))
    runsc = ("runsc", "--root", "state", *FLAGS)

    def call(*args: str | Path) -> None:
        # A sandbox would keep a pipe open.
        null = subprocess.DEVNULL
        subprocess.run(
            [*runsc, *args], cwd=bundle, stdin=null, stdout=null, stderr=null, check=True
        )

    def inside(script: str) -> str:
        return command(*runsc, "exec", "bare", *SHELL, script, cwd=bundle).stdout

    def checkpoint() -> float:
        shutil.rmtree(image, ignore_errors=True)
        options = ("--leave-running", "--compression=none", "--image-path", image)
        return pause_of(inside, lambda: call("checkpoint", *options, "bare"))

    def restore() -> float:
        call("delete", "--force", "bare")
        os.sync()
        began = time.perf_counter()
        call("restore", "--detach", "--image-path", image, "bare")
        ask(inside, "gap")
        return time.perf_counter() - began

    try:
        call("run", "--detach", "bare")
        inside(READY)
        pause = median(checkpoint() for _ in range(rounds))
        return {"pause": pause, "restore": median(restore() for _ in range(rounds))}
    finally:
        call("delete", "--force", "bare")


def coding_task(bench: Bench, sbx: Sbx) -> None:
    trial = ["echo one >note", "echo two >>note", "true"]
    steps = trial if bench.quick else review.steps()
    box = start(bench, sbx, python_root(bench) if bench.quick else bench.corpus.rootfs)
    shell = SHELL if bench.quick else ("bash", "-c")
    seconds, pauses, before = [], [], stored(sbx)
    for step in steps:
        script = f"cd /srv/work/lib 2>/dev/null; {step}"
        sbx("exec", "--no-commit", "--", *shell, script, cwd=box)
        committed = sbx("commit", "--json", "-m", step, cwd=box)
        seconds.append(committed.seconds)
        pauses.append(committed.json()["paused_micros"] / 1e6)
    grown, back = stored(sbx) - before, len(steps) // 2
    rolled_back = sbx.timed("rollback", f"HEAD~{back}", cwd=box).seconds
    probe = "/bin/busybox cat note" if bench.quick else "git -C /srv/work/lib branch --show-current"
    found = sbx("exec", "--no-commit", "--", *shell, probe, cwd=box).stdout
    branches = [step.split()[-1] for step in steps[:-back] if step.startswith("git checkout")]
    check(found == (f"{branches[-1]}\n" if branches else "one\ntwo\n"), f"it went back to {found}")

    task = f"a coding task of {len(steps)} steps"
    bench.report(Row("task-step", f"A commit in {task}, median", median(seconds)))
    bench.report(Row("task-pause", f"Its pause in {task}, median", median(pauses)))
    bench.report(Row("task-growth", f"Growth for all of {task}", grown, unit=Unit.BYTES))
    bench.report(Row("task-rollback", f"A rollback to the middle of {task}", rolled_back))
