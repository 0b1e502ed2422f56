"""Runs a function on several ranks of this machine, which meet on loopback."""

import gc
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

import torch


class RankError(Exception):
    pass


def _serve(rank: int, world: int, listener: socket.socket, pipe: Connection, work: Callable[[], Any]) -> None:
    port = listener.getsockname()[1]
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world), LOCAL_SIZE=str(world))
    os.environ.update(LOCAL_WORLD_SIZE=str(world), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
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
        pipe.send((True, work()))
    except BaseException:
        pipe.send((False, traceback.format_exc()))
    pipe.poll(600)  # the other ranks may still need this one's connections


def run_on_ranks(world: int, work: Callable[[], Any], timeout: float, start: str = "fork") -> list[Any]:
    """The results of `work` by rank. With the `start` method "spawn" it has to be picklable."""
    context: Any = multiprocessing.get_context(start)
    pipes, processes, results = [], [], {}
    sys.stdout.flush()
    try:
        with socket.create_server(("127.0.0.1", 0), backlog=world) as listener:
            for rank in range(world):
                ours, theirs = context.Pipe()
                process = context.Process(target=_serve, args=(rank, world, listener, theirs, work))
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
