"""Best-of-N search for a fix: fork, try, score, merge the winner, prune the rest.

    python tree_search.py python:3.12 --kind gvisor

`proposals` stands in for a model: it guesses at one operator at a time.
"""

import argparse
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from sbx_sdk import Client, Sandbox

CODE = """\
def area(width, height):
    return width + height

def mean(values):
    return sum(values) * len(values)
"""
TESTS = """\
import unittest
from calc import area, mean

class Tests(unittest.TestCase):
    def test_area(self): self.assertEqual(area(3, 4), 12)
    def test_flat(self): self.assertEqual(area(3, 0), 0)
    def test_mean(self): self.assertEqual(mean([2, 4]), 3)
"""
TOTAL = TESTS.count("def test_")


def proposals(code: str) -> Iterator[str]:
    for found in re.finditer(r" [-+*/] ", code):
        for operator in {" + ", " - ", " * ", " / "} - {found[0]}:
            yield code[: found.start()] + operator + code[found.end() :]


def score(box: Sandbox, code: str) -> int:
    """Tries `code`, and notes on its commit how many tests pass."""
    box.files.write("calc.py", code)
    passed = box.exec("python3 -B -m unittest -v", timeout=60).stderr.count("... ok")
    box.annotate({"passed": passed})
    return passed


def search(box: Sandbox) -> None:
    box.files.write("test_calc.py", TESTS)
    best = score(box, CODE)
    while best < TOTAL:
        candidates = list(proposals(box.files.read_text("calc.py")))
        forks = box.fork(len(candidates))
        with ThreadPoolExecutor(len(forks)) as pool:
            scores = list(pool.map(score, forks, candidates))
        if max(scores) <= best:
            raise SystemExit(f"stuck with {best} of {TOTAL} tests passing")
        best = max(scores)
        box.merge(forks[scores.index(best)])
        print(f"the best of {len(forks)} forks passes {best} of {TOTAL}")
        for fork in forks:
            fork.remove(delete_branch=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", help="an image with python3, or its archive")
    parser.add_argument("--kind", choices=["vm", "gvisor", "container"])
    args = parser.parse_args()
    image = Path(args.image) if Path(args.image).is_file() else args.image
    with Client() as client, client.run(image, kind=args.kind, workdir="/app") as box:
        search(box)
        print(box.files.read_text("calc.py"))


if __name__ == "__main__":
    main()
