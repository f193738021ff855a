"""Running and timing programs."""

import json
import os
import shlex
import subprocess
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Arg = str | Path | int


class Failure(Exception):
    """A command failed, or its result was wrong."""


@dataclass(frozen=True)
class Run:
    seconds: float
    stdout: str

    def json(self) -> Any:
        return json.loads(self.stdout)


def command(*args: Arg, cwd: Path | None = None, env: Mapping[str, str] | None = None) -> Run:
    """Runs a program to its end, with `env` added to a minimal environment."""
    words = [str(arg) for arg in args]
    full_env = environment(env or {})
    start = time.perf_counter()
    done = subprocess.run(
        words, cwd=cwd, env=full_env, stdin=subprocess.DEVNULL, capture_output=True
    )
    seconds = time.perf_counter() - start
    if done.returncode != 0:
        complaint = done.stderr.decode(errors="replace")[-2000:]
        raise Failure(f"`{shlex.join(words)}` exited with {done.returncode}:\n{complaint}")
    return Run(seconds, done.stdout.decode(errors="replace"))


def timed(*args: Arg, cwd: Path | None = None, env: Mapping[str, str] | None = None) -> Run:
    """Like `command`, after flushing, so that it does not pay for earlier writes."""
    os.sync()
    return command(*args, cwd=cwd, env=env)


def environment(extra: Mapping[str, str]) -> dict[str, str]:
    kept = {name: os.environ[name] for name in ("PATH", "HOME", "USER") if name in os.environ}
    return {**kept, "LC_ALL": "C.UTF-8", **extra}
