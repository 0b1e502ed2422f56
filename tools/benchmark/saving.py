"""Times two live ranks' saves and uploads: `python -m tools.benchmark.saving FOLDER URL`."""

import json
import os
import shutil
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial

from tools.benchmark.resume import memory_mib, reset_peak
from tools.benchmark.sources import start_124m, take_step
from tools.ranks import launch, torch


def measured(work: Callable[[], object], before: float) -> tuple[float, float]:
    start = time.perf_counter()
    work()
    torch.distributed.barrier()
    return time.perf_counter() - start, memory_mib("VmHWM") - before


def save_in_turns(folder: str, url: str) -> dict[str, list[tuple[float, float]]]:
    """The first turn warms the disk, and has the mirror's first request."""
    import unickpt

    engine, costs = start_124m(1, seed=1), defaultdict(list)
    take_step(engine)
    for turn, name in enumerate(["save_checkpoint", *2 * ["save_checkpoint", "with a mirror"]]):
        if torch.distributed.get_rank() == 0:
            shutil.rmtree(folder, ignore_errors=True)
            os.sync()
        before = reset_peak()
        if name == "with a mirror":
            unickpt.install(mirror=f"{url}/{turn}")
            engine.load_checkpoint(folder)  # as at a job's start
        torch.distributed.barrier()
        costs[name] += [measured(partial(engine.save_checkpoint, folder), before)][:turn]
        if name == "with a mirror":
            costs["upload"].append(measured(unickpt.uninstall, before))
    return costs


if __name__ == "__main__":
    first, second = launch(2, partial(save_in_turns, *sys.argv[1:]), timeout=900)
    worst = {name: [list(map(max, *pair)) for pair in zip(first[name], second[name], strict=True)] for name in first}
    print("\n" + json.dumps(worst))
