"""An agent's hook beside `git status`, and the web view's first screen on a long history."""

import json
import os
import random
import subprocess
import time
from pathlib import Path
from statistics import median
from urllib.request import ProxyHandler, Request, build_opener

from harness import Bench, Row, Sbx, Skip, at_most, check, make_tree
from harness.data import text

OFFLINE = ("unshare", "--net") if os.geteuid() == 0 else ("unshare", "--net", "--map-root-user")


def run(bench: Bench) -> None:
    if bench.wants("hook-unchanged"):
        unchanged_hook(bench)
    if bench.wants("ui-first-screen"):
        first_screen(bench)


def offline(home: Path, cwd: Path, *words: str | Path, stdin: bytes = b"") -> float:
    """Seconds for a command with a scratch home and no network, less those for setting that up."""
    script = 'start=$EPOCHREALTIME; "$@" >/dev/null && echo $start $EPOCHREALTIME'
    done = subprocess.run(
        [*OFFLINE, "bash", "-c", script, "-", *words],
        cwd=cwd,
        env={"HOME": str(home), "PATH": os.environ["PATH"]},
        input=stdin,
        capture_output=True,
        check=True,
    )
    start, end = map(float, done.stdout.split())
    return end - start


def unchanged_hook(bench: Bench) -> None:
    if subprocess.run([*OFFLINE, "true"], check=False).returncode:
        raise Skip("needs a network namespace")
    sbx, home, tree = bench.sbx(), bench.directory(), bench.directory()
    make_tree(tree, bench.pick(5000, 50))
    # Neither tool trusts the status of a file that was written just now.
    time.sleep(1.1)
    git = ("git", "--git-dir", bench.directory(), "--work-tree", tree)
    hook = (sbx.binary, "--store", sbx.store, "hook")
    offline(home, tree, *hook, "install", "claude")
    for words in (("init",), ("add", "-A"), ("commit", "-m", "all")):
        offline(home, tree, *git, "-c", "user.name=b", "-c", "user.email=b@example.com", *words)
    event = {"hook_event_name": "PostToolUse", "session_id": "s", "tool_name": "Read"}
    stdin = json.dumps(event).encode()
    rounds = [
        (
            offline(home, tree, *hook, "run", "claude", stdin=stdin),
            offline(home, tree, *git, "status"),
        )
        for _ in range(bench.pick(51, 2))
    ]
    check(not sbx("status", "--json", cwd=tree).json()["hook_failure"], "the hook failed")
    check(len(sbx("log", "-q", cwd=tree).stdout.split()) == 1, "the hook made a commit")
    ours, theirs = (median(times) for times in zip(*rounds, strict=True))
    title = "A hook on an unchanged tree of 5,000 files"
    bench.report(
        Row("hook-unchanged", title, ours, {"git status": theirs}, [at_most(1, "git status")])
    )


def first_screen(bench: Bench) -> None:
    short, long = (screen_seconds(bench, commits) for commits in (100, bench.pick(40_000, 130)))
    title = "The calls for the web view's first screen, at 40,000 commits"
    bench.report(
        Row("ui-first-screen", title, long, {"100 commits": short}, [at_most(2, "100 commits")])
    )


def history(bench: Bench, commits: int) -> Sbx:
    sbx, tree, rng = bench.sbx(), bench.directory(), random.Random(0)
    files = make_tree(tree, 200)
    with sbx.serving():
        sbx("init", "--repo", "r", cwd=tree)
        for turn in range(commits):
            rng.choice(files).write_bytes(text(rng, 100))
            sbx("commit", "--meta", f"turn={turn}", cwd=tree)
    return sbx


def screen_seconds(bench: Bench, commits: int) -> float:
    """Leaves out the browser's own work, which is the same for any history."""
    sbx, opener = history(bench, commits), build_opener(ProxyHandler({}))
    start_ui = [str(sbx.binary), "--store", str(sbx.store), "ui"]
    with sbx.serving(), subprocess.Popen(start_ui, stdout=subprocess.PIPE, text=True) as ui:
        assert ui.stdout
        site, secret = ui.stdout.readline().strip().split("#token=")

        def call(name: str, **params: object) -> bytes:
            headers = {"Authorization": f"Bearer {secret}"}
            with opener.open(
                Request(f"{site}api/{name}", json.dumps(params).encode(), headers)
            ) as reply:
                return bytes(reply.read())

        def screen() -> float:
            start = time.perf_counter()
            for name in ("repos", "workspaces", "sandboxes"):
                call(name)
            entries = json.loads(call("timeline", repo="r", count=50))["entries"]
            for name in ("log", "diff"):
                call(name, repo="r", rev=entries[0]["commit"]["id"], count=1)
            seconds = time.perf_counter() - start
            check(len(entries) == 50, "the timeline is short")
            return seconds

        try:
            return median(screen() for _ in range(bench.pick(21, 2)))
        finally:
            ui.terminate()
