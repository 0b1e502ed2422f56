"""Feeds unickpt's parsers mutated input. Any input must give a result or one of our errors, in bounded time and memory.

python -m tools.fuzz [TARGET ...] [--seed N] [--cases N] [--first N] [--keep FOLDER]
"""

import argparse
import shutil
import sys
import tempfile
from collections import Counter
from pathlib import Path

from tools.fuzz.runner import fuzz
from tools.fuzz.targets import TARGETS


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=f"of {', '.join(TARGETS)} (default: all)")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cases", type=int, default=500, help="for each target")
    parser.add_argument("--first", type=int, default=0, help="the first case's number, to repeat a failure")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="where to keep the inputs that fail")
    args = parser.parse_args()
    if unknown := set(args.targets) - TARGETS.keys():
        parser.error(f"unknown target: {', '.join(sorted(unknown))}")
    has_failed = False
    for name in args.targets or TARGETS:
        with tempfile.TemporaryDirectory() as folder:
            outcomes = fuzz(name, args.seed, range(args.first, args.first + args.cases), Path(folder))
            if args.keep:
                shutil.copytree(folder, args.keep / name, dirs_exist_ok=True)
        failures = {outcome.detail: outcome.case for outcome in reversed(outcomes) if outcome.kind == "failed"}
        for detail, case in failures.items():
            print(f"{name} --seed {args.seed} --first {case} --cases 1\n{detail}")
        print(name, dict(Counter(outcome.kind for outcome in outcomes)), flush=True)
        has_failed |= bool(failures)
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
