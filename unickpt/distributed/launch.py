"""`--distributed`: finds the other workers of a torchrun or srun launch."""

import logging
import os
import re
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from unickpt.distributed.communicator import Communicator
from unickpt.errors import UsageError

_LAUNCH = "Start it with `torchrun --nnodes N ... -m unickpt` or with `srun`."
_QUIET_SECONDS = 10.0
_FIRST_PORT, _PORTS = 20_000, 10_000


@contextmanager
def open_communicator(distributed: bool) -> Iterator[Communicator]:
    """The workers of this launch. Without `distributed` it is this process alone, and torch is not imported."""
    if not distributed:
        yield Communicator()
        return
    try:
        from unickpt.distributed import torch_group
    except ImportError as error:
        raise UsageError(f"--distributed needs torch, whose CPU build will do ({error}).") from error
    with ExitStack() as stack:
        if torch_group.is_in_a_group():
            comm = stack.enter_context(torch_group.beside_default_group())
        else:
            rank, size = _place()
            with _saying_whom_it_awaits(rank, size):
                comm = stack.enter_context(torch_group.joining(rank, size))
        yield comm


@contextmanager
def _saying_whom_it_awaits(rank: int, size: int) -> Iterator[None]:
    address = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
    message = f"Worker {rank} is waiting for all {size} workers to meet at {address}. Each has to be running."
    timer = threading.Timer(_QUIET_SECONDS, logging.getLogger("unickpt").warning, ["%s", message])
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def _place() -> tuple[int, int]:
    """This worker's rank, and the number of workers. Under srun it also sets the address that torchrun would."""
    env = os.environ
    if "RANK" in env and "WORLD_SIZE" in env:
        rank, size = env["RANK"], env["WORLD_SIZE"]
    elif "SLURM_PROCID" in env and (tasks := env.get("SLURM_STEP_NUM_TASKS") or env.get("SLURM_NTASKS")):
        rank, size = env["SLURM_PROCID"], tasks
        if size != "1" and env.keys().isdisjoint(("SLURM_STEP_ID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_NODELIST")):
            raise UsageError(
                f"--distributed would wait for {size} workers, but this is the batch script's own process, and the "
                "only one: SLURM_STEP_ID is not set. Put `srun` before the command."
            )
        if nodes := env.get("SLURM_STEP_NODELIST") or env.get("SLURM_JOB_NODELIST") or env.get("SLURM_NODELIST"):
            env.setdefault("MASTER_ADDR", find_first_host(nodes))
        job, step = (int(re.sub(r"\D", "", env.get(name, "")) or 0) for name in ("SLURM_JOB_ID", "SLURM_STEP_ID"))
        env.setdefault("MASTER_PORT", str(_FIRST_PORT + (job * 16 + step) % _PORTS))
    else:
        raise UsageError(f"--distributed finds no other workers: neither RANK nor SLURM_PROCID is set. {_LAUNCH}")
    if missing := [name for name in ("MASTER_ADDR", "MASTER_PORT") if not env.get(name)]:
        raise UsageError(f"--distributed needs {' and '.join(missing)} in the environment. {_LAUNCH}")
    if not (rank.isdecimal() and size.isdecimal() and int(rank) < int(size)):
        raise UsageError(f"--distributed: the environment says that this is worker {rank} of {size}. {_LAUNCH}")
    return int(rank), int(size)


def find_first_host(nodes: str) -> str:
    """The first host of a SLURM node list such as `gpu[03-07,12],login1`."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", nodes).partition(",")[0]
