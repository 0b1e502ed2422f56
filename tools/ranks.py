"""Real DeepSpeed ranks on CPU, over gloo on loopback. They are forked after the imports, so a launch is quick."""

import contextlib
import gc
import importlib
import logging
import multiprocessing
import os
import socket
import sys
import time
import traceback
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from typing import Any

os.environ.update(DS_ACCELERATOR="cpu", GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo")
os.environ.setdefault("OMP_NUM_THREADS", "1")

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    import deepspeed
    import torch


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


class RankError(Exception):
    pass


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def _serve(
    rank: int, world: int, listener: socket.socket, pipe: Connection, work: Callable[[], Any], join: bool
) -> None:
    port = listener.getsockname()[1]
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world), LOCAL_SIZE=str(world))
    os.environ.update(LOCAL_WORLD_SIZE=str(world), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    # Rank 0 serves the store on the loopback socket that is already bound, and the ranks only connect to it.
    os.environ["TORCHELASTIC_USE_AGENT_STORE"] = "True"
    gc.freeze()  # DeepSpeed collects garbage often, which would copy the parent's memory each time
    warnings.simplefilter("ignore")
    sys.stdout = open(os.devnull, "w")  # noqa: SIM115
    os.dup2(sys.stdout.fileno(), 1)
    try:
        if rank == 0:
            _store = torch.distributed.TCPStore(
                "127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
            )
        if join:
            deepspeed.init_distributed("gloo", auto_mpi_discovery=False, verbose=False)
        pipe.send((True, work()))
    except BaseException:
        pipe.send((False, traceback.format_exc()))
    pipe.poll(600)  # the other ranks may still need this one's connections


def launch(world: int, work: Callable[[], Any], join: bool = True, timeout: float = 300) -> list[Any]:
    """Run `work` on every rank, and return its results by rank. `join=False` leaves the process group to `work`."""
    context = multiprocessing.get_context("fork")
    pipes, processes, results = [], [], {}
    sys.stdout.flush()
    try:
        with socket.create_server(("127.0.0.1", 0), backlog=world) as listener:
            for rank in range(world):
                ours, theirs = context.Pipe()
                process = context.Process(target=_serve, args=(rank, world, listener, theirs, work, join))
                process.start()
                theirs.close()
                pipes.append(ours)
                processes.append(process)
        deadline = time.monotonic() + timeout
        while waiting := [pipe for rank, pipe in enumerate(pipes) if rank not in results]:
            if not (ready := wait(waiting, deadline - time.monotonic())):
                raise RankError(f"ranks {[pipes.index(pipe) for pipe in waiting]} hang")
            rank = next(rank for rank, pipe in enumerate(pipes) if pipe is ready[0])
            try:
                succeeded, results[rank] = pipes[rank].recv()
            except EOFError:
                raise RankError(f"rank {rank} died") from None
            if not succeeded:
                raise RankError(f"rank {rank}: {results[rank]}")
    finally:
        for process in processes:
            process.kill()
        for process in processes:
            process.join()
    return [results[rank] for rank in range(world)]
