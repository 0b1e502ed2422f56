"""The benchmark's cases."""

import argparse
import shutil
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from tools.benchmark import measure
from tools.benchmark.measure import Command, python


@dataclass
class Bench:
    folder: Path
    repeats: int
    cold: bool

    @property
    def output(self) -> Path:
        return self.folder / "output"

    def source(self, name: str) -> Path:
        """The tag folder. It is made once, and kept for later runs."""
        saved = self.folder / name
        if not (saved / "latest").exists():
            shutil.rmtree(saved, ignore_errors=True)
            print(f"Making {saved} ...", flush=True)
            subprocess.run(python("-m", "tools.benchmark.sources", name, saved), check=True)
        return saved / (saved / "latest").read_text()

    def compare(self, title: str, source: Path, commands: dict[str, Command]) -> None:
        shutil.rmtree(self.output, ignore_errors=True)
        measure.compare(title, commands, source, self.output, self.repeats, self.cold)

    def copy(self, source: Path) -> dict[str, Command]:
        return {"cp -r": ["cp", "-r", "--reflink=never", source, self.output / "copy"]}

    def converters(self, source: Path) -> dict[str, Command]:
        folders = ("--input_folder", source, "--output_folder", self.output / "universal")
        return {
            "ds_to_universal": python("-m", "deepspeed.checkpoint.ds_to_universal", *folders),
            "unickpt convert": python("-m", "unickpt", "convert", *folders),
        }


def convert(bench: Bench) -> None:
    for name in ("124m-dp4", "124m-tp4-dp2"):
        source = bench.source(name)
        bench.compare(f"Converting {name}", source, bench.copy(source) | bench.converters(source))


def load(bench: Bench) -> None:
    runs = {
        "load_checkpoint, DP2 into DP2": ("stock", bench.source("124m-dp2")),
        "unickpt.load, DP4 into DP2": ("unickpt", bench.source("124m-dp4")),
    }
    costs: dict[str, list[measure.Cost]] = {name: [] for name in runs}
    for _ in range(bench.repeats):
        for name, (loader, source) in runs.items():
            measure.set_page_cache(source, bench.cold)
            costs[name].append(measure.run_self_timed(python("-m", "tools.benchmark.resume", loader, source.parent)))
    measure.report("Loading 124M parameters into two ranks (memory beyond the engine's state)", costs, bench.cold)


CASES: dict[str, Callable[[Bench], None]] = {"convert": convert, "load": load}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.benchmark")
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)} (default: convert)")
    parser.add_argument("--folder", type=Path, default=Path("build/benchmark"), help="on the disk to measure")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--cold", action="store_true", help="drop the source from the page cache before each run")
    args = parser.parse_args()
    if unknown := set(args.cases) - CASES.keys():
        parser.error(f"unknown case {unknown.pop()}")
    args.folder.mkdir(parents=True, exist_ok=True)
    for case in args.cases or ["convert"]:
        CASES[case](Bench(args.folder.resolve(), args.repeats, args.cold))


main()
