"""What a suite needs. A suite is a file `benches/NAME.py` with `def run(bench: Bench) -> None`."""

from .bench import Bench, Figures, Skip, column
from .checks import check, check_same_bytes, check_same_tree, check_sparse
from .data import GIB, KIB, MIB, PAGE, disk_usage, make_tree, warm
from .limits import Work
from .process import Failure, Run, command, timed
from .rows import Row, Target, Unit, at_most, faster, under
from .tools import Borg, Cp, Git, Restic, Sbx

__all__ = [
    "GIB",
    "KIB",
    "MIB",
    "PAGE",
    "Bench",
    "Borg",
    "Cp",
    "Failure",
    "Figures",
    "Git",
    "Restic",
    "Row",
    "Run",
    "Sbx",
    "Skip",
    "Target",
    "Unit",
    "Work",
    "at_most",
    "check",
    "check_same_bytes",
    "check_same_tree",
    "check_sparse",
    "column",
    "command",
    "disk_usage",
    "faster",
    "make_tree",
    "timed",
    "under",
    "warm",
]
