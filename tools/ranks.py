"""Real DeepSpeed ranks on CPU, over gloo on loopback. They are forked after the imports, so a launch is quick."""

import contextlib
import importlib
import logging
import os
import socket
import sys
import warnings
from collections.abc import Callable
from typing import Any

os.environ.update(DS_ACCELERATOR="cpu", GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo")
os.environ.setdefault("OMP_NUM_THREADS", "1")

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    import deepspeed
    import torch

    from tools.processes import RankError as RankError
    from tools.processes import run_on_ranks


def prepare_cpu() -> None:
    """Make DeepSpeed quiet, and keep it from compiling anything."""
    logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    accelerator = type(deepspeed.get_accelerator())
    accelerator.is_fp16_supported = lambda self: True  # torch has slow but correct fp16 kernels
    accelerator.supported_dtypes = lambda self: [torch.float32, torch.bfloat16, torch.float16]
    torch.set_num_threads(1)


prepare_cpu()
# Every rank would otherwise spend seconds importing these on first use.
for _module in ("torch._dynamo", "deepspeed.module_inject.auto_ep_layer", "deepspeed.runtime.zero.muon.muon_optimizer"):
    with contextlib.suppress(ImportError):
        importlib.import_module(_module)


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def launch(world: int, work: Callable[[], Any], join: bool = True, timeout: float = 300) -> list[Any]:
    """Run `work` on every rank, and return its results by rank. `join=False` leaves the process group to `work`."""

    def on_rank() -> Any:
        if join:
            deepspeed.init_distributed("gloo", auto_mpi_discovery=False, verbose=False)
        return work()

    return run_on_ranks(world, on_rank, timeout)
