"""Runs sbx beside its peers, and prints each figure with its peer, ratio and target.

Exits 1 if a check fails or a target is missed. With --quick, only checks count.
"""

import argparse
import importlib
import json
import subprocess
import sys
import traceback
from dataclasses import replace
from pathlib import Path
from statistics import mean
from typing import Any

from . import chart, report
from .bench import Bench, Options, Results, Skip, scratch_in
from .inputs import Corpus
from .process import Failure

BENCHES = Path(__file__).resolve().parent.parent
SUITES = sorted(path.stem for path in BENCHES.glob("[!_]*.py"))


def existing(name: str) -> Path:
    if not Path(name).exists():
        raise argparse.ArgumentTypeError(f"{name} does not exist")
    return Path(name).resolve()


def saved_run(name: str) -> Any:
    return json.loads(existing(name).read_text())


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="benches/run", description=__doc__)
    add = parser.add_argument
    add("suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(SUITES)}; all by default")
    add("--sbx", type=existing, metavar="PATH", help="the binary; by default a release build")
    add("--corpus", type=existing, metavar="DIR", help="what benches/make-corpus made")
    add("--boot", default="a", metavar="NAME", help="the recording in the corpus (default: a)")
    add("--rows", action="append", default=[], metavar="GLOB", help="only these rows; repeatable")
    add("--scale", type=int, default=1, metavar="N", help="enlarge the corpus N times")
    add("--quick", action="store_true", help="tiny made-up input, to check that all works")
    add("--only-sbx", action="store_true", help="run no peers")
    add("--peers-from", type=saved_run, metavar="JSON", help="reuse that run's peer figures")
    add("--compare", type=saved_run, metavar="JSON", help="show that run's figures too")
    add("--before", type=existing, metavar="PATH", help="measure that binary too, in turns")
    add(
        "--out",
        type=Path,
        default=BENCHES.parent / "target/bench",
        metavar="DIR",
        help="where results.json, results.md and chart.svg go (default: target/bench)",
    )
    add(
        "--scratch",
        type=existing,
        default=Path("/var/tmp"),
        metavar="DIR",
        help="a directory on the disk to measure (default: /var/tmp)",
    )
    args = parser.parse_args()
    if unknown := set(args.suites) - set(SUITES):
        parser.error(f"no suite named {', '.join(unknown)}; there are {', '.join(SUITES)}")
    if not 1 <= args.scale <= 100:
        parser.error("--scale goes from 1 to 100")
    if args.corpus and not args.quick and len(Corpus.load(args.corpus, args.boot).steps) < 2:
        parser.error(f"{args.corpus / args.boot} does not hold two steps; see benches/make-corpus")
    if args.peers_from and args.peers_from["input"] != describe_input(args):
        parser.error(f"the saved peers ran on other input: {args.peers_from['input']}")
    return args


def describe_input(args: argparse.Namespace) -> dict[str, object]:
    corpus = "quick" if args.quick else args.corpus and str(args.corpus / args.boot)
    return {"corpus": corpus, "scale": args.scale}


def build() -> Path:
    cargo = ["cargo", "build", "--locked", "--release", "--message-format=json-render-diagnostics"]
    lines = subprocess.check_output([*cargo, "--bin", "sbx"], cwd=BENCHES.parent).splitlines()
    return next(Path(path) for line in lines if (path := json.loads(line).get("executable")))


def run_suite(suite: str, options: Options, results: Results, scratch: Path) -> None:
    try:
        with scratch_in(scratch) as own:
            importlib.import_module(suite).run(Bench(suite, options, results, own))
    except Skip as reason:
        results.skipped[suite] = str(reason)
    except Failure as failure:
        results.failed[suite] = str(failure)
    except Exception:
        # The other suites' figures took long to get, and are still good.
        results.failed[suite] = traceback.format_exc()


def run_in_turns(
    suite: str, options: Options, results: Results, scratch: Path, before: Path
) -> dict[str, float]:
    """Runs old, new, new and old, which cancels a steady drift. Returns the old one's means."""
    old, again = Results(), Results()
    alone = replace(options, only_sbx=True)
    run_suite(suite, replace(alone, binary=before), old, scratch)
    run_suite(suite, options, results, scratch)
    run_suite(suite, alone, again, scratch)
    run_suite(suite, replace(alone, binary=before), old, scratch)
    second = {row.name: row.value for row in again.rows}
    results.rows = [
        replace(row, value=mean([row.value, second.get(row.name, row.value)]))
        for row in results.rows
    ]
    results.failed |= again.failed | {f"{name} before": why for name, why in old.failed.items()}
    names = {row.name for row in old.rows}
    return {name: mean(row.value for row in old.rows if row.name == name) for name in names}


def publish(results: Results, earlier: dict[str, float], args: argparse.Namespace) -> None:
    caption = report.machine()
    if args.quick:
        caption = "A trial on tiny input, whatever the labels say: the figures mean nothing"
    elif args.scale > 1:
        caption += f"; the corpus enlarged {args.scale} times"
    text = f"{caption}\n\n"
    if results.rows:
        text += report.table(results.rows, earlier) + "\n"
    if results.reused_peers:
        text += f"From an earlier run: {', '.join(results.reused_peers)}\n"
    text += "".join(f"Skipped {suite}: {why}\n" for suite, why in results.skipped.items())
    text += "".join(f"FAILED {suite}: {why}\n" for suite, why in results.failed.items())
    print(text, end="")

    args.out.mkdir(parents=True, exist_ok=True)
    (args.out / "results.md").write_text(text)
    record = report.as_json(results) | {"input": describe_input(args), "earlier": earlier}
    (args.out / "results.json").write_text(json.dumps(record, indent=1))
    (args.out / "chart.svg").unlink(missing_ok=True)
    if svg := chart.draw(results.rows, caption):
        (args.out / "chart.svg").write_text(svg)
    print(f"Saved in {args.out}", file=sys.stderr)


def main() -> int:
    args = parse_arguments()
    results = Results()
    earlier = {row["name"]: row["value"] for row in args.compare["rows"]} if args.compare else {}
    with scratch_in(args.scratch) as scratch:
        recorded = args.corpus and Corpus.load(args.corpus, args.boot)
        options = Options(
            binary=args.sbx or build(),
            corpus=Corpus.tiny(scratch) if args.quick else recorded,
            quick=args.quick,
            scale=args.scale,
            row_patterns=args.rows,
            only_sbx=args.only_sbx,
            saved_peers=args.peers_from["peers"] if args.peers_from else {},
        )
        for suite in args.suites or SUITES:
            if args.before:
                earlier |= run_in_turns(suite, options, results, scratch, args.before)
            else:
                run_suite(suite, options, results, scratch)
    publish(results, earlier, args)
    missed = any(verdict.met is False for row in results.rows for verdict in row.verdicts())
    return int(bool(results.failed) or not results.rows or (missed and not args.quick))


sys.exit(main())
