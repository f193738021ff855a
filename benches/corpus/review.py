"""A coding task of 200 steps: that of `coding.steps`, then a change to one module after another."""

from pathlib import Path

MODULES = """
    base64 bisect calendar colorsys copy csv dataclasses difflib fnmatch fractions getopt glob
    graphlib heapq keyword linecache netrc pprint shlex string textwrap
"""
# Each runs in the repository that the first steps make.
FOR_EACH_MODULE = [
    "git checkout --quiet -b review-{0}",
    "grep -n -E '^(def|class) |raise ' {0}.py | head -n 20",
    "sed -n 1,60p {0}.py",
    "printf '\\n\\ndef _reviewed():\\n    return Tru\\n' >>{0}.py",
    '! python3 -c \'import runpy; runpy.run_path("{0}.py")["_reviewed"]()\'',
    "sed -i 's/return Tru$/return True/' {0}.py && git diff --stat",
    "python3 -m py_compile {0}.py && python3 -c 'import runpy; runpy.run_path(\"{0}.py\")'",
    "sqlite3 ../events.db \"insert into events(token) values ('{0}')\"",
    "git commit --quiet --all -m 'Review {0}' && git log --oneline -n 3",
]


def steps() -> list[str]:
    lines = Path(__file__).with_name("coding.steps").read_text().splitlines()
    first = [line for line in lines if not line.startswith("#")]
    return first + [step.format(name) for name in MODULES.split() for step in FOR_EACH_MODULE]
