"""Times a process's first load into two live ranks: `python -m tools.benchmark.resume LOADER FOLDER`."""

import ctypes
import gc
import json
import re
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tools.benchmark.sources import GPT_124M, start_124m, start_tiny

from tools import gpt  # isort: skip
from tools.ranks import launch, torch  # isort: skip

import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard


def memory_mib(field: str) -> float:
    (kib,) = re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kib) / 1024


def reset_peak() -> float:
    """The memory that the process has now."""
    gc.unfreeze()  # as in a process that was not forked
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # or what follows would reuse what the job has freed
    Path("/proc/self/clear_refs").write_text("5")
    return memory_mib("VmRSS")


def bytes_read() -> int:
    return int(re.findall(r"rchar: (\d+)", Path("/proc/self/io").read_text())[0])


def measured(optimizer: Any, load: Callable[[], object]) -> tuple[float, float, int]:
    """Seconds, the peak memory beyond what the job had before plus the optimizer state that it has now, and reads."""
    assert "unickpt" not in sys.modules, "its import is a part of the first load"
    before, read = reset_peak(), bytes_read()
    torch.distributed.barrier()
    start = time.perf_counter()
    load()
    torch.distributed.barrier()
    seconds = time.perf_counter() - start
    states = [value for state in optimizer.state.values() for value in state.values()]
    assert states
    live = sum(getattr(value, "_local_tensor", value).nbytes for value in states)
    return seconds, memory_mib("VmHWM") - before - live / 2**20, bytes_read() - read


def by_unickpt(*arguments: Any, **options: Any) -> None:
    import unickpt

    unickpt.load(*arguments, **options)


def into_deepspeed(folder: str, is_stock: bool = False, tp: int = 1) -> tuple[float, float, int]:
    engine = start_124m(tp, seed=1)
    rules = Path(__file__).parents[2] / "configs" / "tiny-gpt.toml" if tp > 1 else None
    return measured(
        engine.optimizer.optimizer,
        lambda: engine.load_checkpoint(folder) if is_stock else by_unickpt(engine, folder, rules=rules),
    )


def into_tiny(folder: str) -> tuple[float, float, int]:
    engine = start_tiny(int(Path(folder).name.partition("-")[0]))
    return measured(engine.optimizer.optimizer, lambda: by_unickpt(engine, folder))


def sharded_124m() -> tuple[Any, Any]:
    """The pipeline's layers under their names, as a plain module."""
    model, mesh = torch.nn.Module(), init_device_mesh("cpu", (torch.distributed.get_world_size(),))
    for name, layer in gpt.build(GPT_124M, 1, 1, seed=1).named_children():
        model.add_module(name, layer)
        if isinstance(layer, gpt.Block):
            fully_shard(layer, mesh=mesh)
    fully_shard(model, mesh=mesh)
    return model, torch.optim.AdamW(model.parameters())


def into_fsdp(folder: str, is_stock: bool = False) -> tuple[float, float, int]:
    model, optimizer = sharded_124m()

    def by_dcp() -> None:
        state = dict(zip(("model", "optim"), get_state_dict(model, optimizer), strict=True))
        dcp.load(state, checkpoint_id=f"{folder}/step")
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optim"])

    return measured(optimizer, by_dcp if is_stock else lambda: by_unickpt(model, folder, optimizer=optimizer))


def save_fsdp(folder: str) -> tuple[float, float, int]:
    model, optimizer = sharded_124m()
    dcp.save(
        dict(zip(("model", "optim"), get_state_dict(model, optimizer), strict=True)), checkpoint_id=f"{folder}/step"
    )
    return 0, 0, 0


def floor(folder: str) -> tuple[float, float, int]:
    """Only reads this rank's half of the masters and moments, into memory that it already has."""
    files = sorted(Path(folder).glob("*/*optim_states.pt"))[torch.distributed.get_rank() :: 2]
    targets = {path: torch.ones(path.stat().st_size, dtype=torch.uint8).numpy() for path in files}
    read = bytes_read()
    torch.distributed.barrier()
    start = time.perf_counter()
    for path, target in targets.items():
        with path.open("rb") as file:
            file.readinto(target)
    torch.distributed.barrier()
    return time.perf_counter() - start, 0, bytes_read() - read


LOADERS: dict[str, Callable[[str], tuple[float, float, int]]] = {
    "load_checkpoint": lambda folder: into_deepspeed(folder, is_stock=True),
    "engine": into_deepspeed,
    "engine-tp2": lambda folder: into_deepspeed(folder, tp=2),
    "tiny": into_tiny,
    "dcp.load": lambda folder: into_fsdp(folder, is_stock=True),
    "fsdp": into_fsdp,
    "dcp.save": save_fsdp,
    "floor": floor,
}

if __name__ == "__main__":
    seconds, memory, reads = zip(*launch(2, lambda: LOADERS[sys.argv[1]](sys.argv[2]), timeout=900), strict=True)
    print("\n" + json.dumps([max(seconds), max(memory), sum(reads)]))
