"""Times one load into two live ranks: `python -m tools.benchmark.resume stock|unickpt FOLDER`."""

import json
import re
import sys
import time
from pathlib import Path

import unickpt
import unickpt.live.loading
from tools.benchmark.sources import start_124m
from tools.ranks import launch, torch


def memory_mib(field: str) -> float:
    (kib,) = re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kib) / 1024


def load(loader: str, folder: str) -> tuple[float, float]:
    """Seconds, and the peak memory beyond what the engine had before plus the optimizer state that it has now."""
    engine = start_124m(tp=1, seed=1)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = memory_mib("VmRSS")
    torch.distributed.barrier()
    start = time.perf_counter()
    path, _ = unickpt.load(engine, folder) if loader == "unickpt" else engine.load_checkpoint(folder)
    torch.distributed.barrier()
    seconds = time.perf_counter() - start
    states = [value for state in engine.optimizer.optimizer.state.values() for value in state.values()]
    assert path and states
    return seconds, memory_mib("VmHWM") - before - sum(value.nbytes for value in states) / 2**20


if __name__ == "__main__":
    costs = launch(2, lambda: load(*sys.argv[1:]))
    print("\n" + json.dumps([max(column) for column in zip(*costs, strict=True)]))
