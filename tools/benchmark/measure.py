"""Times commands until their output is on the disk."""

import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tools import libaio

Command = Sequence[str | Path]


@dataclass(frozen=True)
class Cost:
    seconds: float
    peak_mib: float  # of the largest process
    bytes_read: int = 0  # by all its processes, with the program's own files
    bytes_written: int = 0


def python(*arguments: str | Path) -> list[str | Path]:
    return [sys.executable, *arguments]


def size_of(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def set_page_cache(folder: Path, cold: bool) -> None:
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            if cold:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            while not cold and file.read(1 << 20):
                pass


def run(command: Command, syncs: bool = True) -> Cost:
    """A child's peak memory starts from its parent's, so this process must not have imported torch."""
    with tempfile.TemporaryFile() as output:
        start = time.perf_counter()
        environment = os.environ | {"DS_ACCELERATOR": "cpu"} | libaio.ENVIRONMENT
        process = subprocess.Popen(command, stdout=output, stderr=output, env=environment)
        os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)  # its counters go when it is reaped
        counters = dict(line.split(": ") for line in Path(f"/proc/{process.pid}/io").read_text().splitlines())
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        if syncs:
            os.sync()
        seconds = time.perf_counter() - start
        output.seek(0)
        text = output.read().decode(errors="replace")
        if process.returncode:
            sys.exit(f"{command} failed:\n{text[-2000:]}")
        for line in re.findall("DeepNVMe not used.*", text):  # the peer is then not at its best
            print(f"  {line}")
    return Cost(seconds, usage.ru_maxrss / 1024, int(counters["rchar"]), int(counters["wchar"]))


def compare(title: str, commands: dict[str, Command], source: Path, output: Path, repeats: int, cold: bool) -> None:
    """Run the commands in turn, several times, and print each one's median beside the first's.

    Each timed run follows an untimed one of the same command. On a virtual machine, the free memory that one command
    leaves can make another take three times as long.
    """
    costs: dict[str, list[Cost]] = {name: [] for name in commands}
    for _ in range(repeats):
        for name, command in commands.items():
            for _ in range(2):
                output.mkdir()
                os.sync()
                set_page_cache(source, cold)
                cost = run(command)
                shutil.rmtree(output)
            costs[name].append(cost)
    report(f"{title}: {size_of(source) / 1e9:.2f} GB", costs, cold)


def last_line(command: Command) -> Any:
    """For a command that measures itself, and prints JSON."""
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{command} failed:\n{done.stderr[-2000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def report(title: str, costs: dict[str, list[Cost]], cold: bool) -> None:
    repeats = len(next(iter(costs.values())))
    medians = {name: statistics.median(cost.seconds for cost in runs) for name, runs in costs.items()}
    print(f"\n{title}, {'cold' if cold else 'warm'} page cache, median of {repeats}")
    for name, runs in costs.items():
        spread = f"{min(cost.seconds for cost in runs):.2f}-{max(cost.seconds for cost in runs):.2f}"
        ratio, peak = medians[name] / next(iter(medians.values())), max(cost.peak_mib for cost in runs)
        read, written = runs[-1].bytes_read / 1e9, runs[-1].bytes_written / 1e9
        traffic = f"  read {read:6.2f} GB, wrote {written:6.2f} GB" if read else ""
        print(f"  {name:<34}{medians[name]:7.2f} s ({spread}){ratio:7.2f} x{peak:8.0f} MiB{traffic}", flush=True)
