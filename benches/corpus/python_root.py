"""Fills a directory with this Python, a web server's modules and SQLite, and all that they load."""

import importlib
import shutil
import subprocess
import sys
from pathlib import Path

MODULES = ["encodings.idna", "http.server", "sqlite3", "tempfile", "urllib.request"]


def files() -> set[Path]:
    for name in MODULES:
        importlib.import_module(name)
    found = {Path(sys.executable)}
    for module in list(sys.modules.values()):
        named = (getattr(module, kind, None) for kind in ("__file__", "__cached__"))
        found |= {Path(name) for name in named if name and name.startswith(sys.prefix)}
    programs = [sys.executable, *(str(path) for path in found if path.suffix == ".so")]
    words = subprocess.check_output(["ldd", *programs], text=True).split()
    return {path for path in found | {Path(word) for word in words} if is_file(path)}


def is_file(path: Path) -> bool:
    return path.is_absolute() and path.is_file()


if __name__ == "__main__":
    for source in files():
        target = Path(sys.argv[1]) / source.relative_to("/")
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(source, target)
