"""The ranks of a torch process group, as a communicator."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from unickpt.distributed.communicator import Ask, Communicator, Handler
from unickpt.errors import UnickptError, WorkerLostError

_PATIENCE = timedelta(minutes=30)  # for a node that vanishes without closing its connections
_CONNECTING = timedelta(minutes=5)  # less than NCCL's watchdog allows the ranks that gave up at once


@contextmanager
def _reaching_all(rank: int) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if "out of memory" in str(error):
            raise
        raise WorkerLostError(
            f"Worker {rank} lost contact with another, which has died or is cut off ({type(error).__name__}). Run "
            "the job again, with any number of workers. A command keeps the files that it has finished."
        ) from error


class TorchCommunicator(Communicator):
    """The ranks of `group`, which has all those of the default one, and is that if None."""

    def __init__(self, group: Any = None) -> None:
        self._group = group
        self.rank, self.size = dist.get_rank(), dist.get_world_size()

    def gather(self, value: Any) -> list[Any]:
        values = [None] * self.size
        with _reaching_all(self.rank):
            dist.all_gather_object(values, value, group=self._group)
        return values

    def collect(self, value: Any) -> list[Any]:
        values = [None] * self.size if self.rank == 0 else None
        with _reaching_all(self.rank):
            dist.gather_object(value, values, dst=0, group=self._group)
        return values or []

    def broadcast(self, value: Any) -> Any:
        values = [value]
        with _reaching_all(self.rank):
            dist.broadcast_object_list(values, src=0, group=self._group)
        return value if self.rank == 0 else values[0]

    @contextmanager
    def answering(self, handler: Handler) -> Iterator[Ask]:
        """It takes a group of its own, so that its messages never come between those of a collective."""
        from unickpt.distributed.exchange import Exchange

        with _reaching_all(self.rank):
            group = _connect_gloo()
        if group is None:
            raise UnickptError(
                "The ranks see different files, and gloo finds no route to pass them on. Set GLOO_SOCKET_IFNAME to "
                "the cluster's network, or gather the nodes' folders on a shared file system."
            )
        exchange = Exchange(group, handler, _PATIENCE)

        def ask(rank: int, question: Any, into: memoryview | None = None) -> Any:
            with _reaching_all(self.rank):
                return exchange.ask(rank, question, into)

        def leave() -> None:
            self.gather(None)
            with _reaching_all(self.rank):
                exchange.close()
            self.gather(None)
            dist.destroy_process_group(group)

        try:
            yield ask
        except UnickptError as error:
            if not isinstance(error, WorkerLostError):  # then all have raised it
                leave()
            raise
        leave()


def is_in_a_group() -> bool:
    return bool(dist.is_initialized())


@contextmanager
def joining(rank: int, size: int) -> Iterator[Communicator]:
    """The workers that meet at MASTER_ADDR."""
    with _reaching_all(rank):
        dist.init_process_group("gloo", rank=rank, world_size=size, timeout=_PATIENCE)
    try:
        yield TorchCommunicator()
    finally:
        dist.destroy_process_group()


def on_default_group() -> Communicator:
    """The ranks of a running job, over its own group. That costs nothing to set up, and suits short waits."""
    return TorchCommunicator() if is_in_a_group() and dist.get_world_size() > 1 else Communicator()


@contextmanager
def beside_default_group(device: Any = None) -> Iterator[Communicator]:
    """The ranks of a running job, over gloo where that connects. `device` is this rank's own accelerator.

    NCCL's watchdog would end a rank that waits for a slow reader, and its object collectives take device memory.
    """
    if not is_in_a_group() or dist.get_world_size() == 1:
        yield Communicator()
        return
    with _reaching_all(dist.get_rank()):
        group = None if dist.get_backend() == "gloo" else _connect_gloo()
    try:
        # On the job's own group, object collectives use the current device, which a DDP job need not have set.
        with (
            nullcontext() if device is None or device.type == "cpu" else torch.get_device_module(device).device(device)
        ):
            yield TorchCommunicator(group)
    finally:
        if group is not None:
            dist.destroy_process_group(group)


def _connect_gloo() -> Any:
    """None on every rank if it fails on any, as where gloo finds no route between the nodes."""
    group = None
    try:
        group = dist.new_group(backend="gloo", timeout=_CONNECTING)
        dist.all_reduce(torch.zeros(1, device="cpu"), group=group)  # it fails unless every rank has connected
    except RuntimeError:
        if group is not None:
            dist.destroy_process_group(group)
        return None
    set_timeout = getattr(dist, "set_timeout", None) or dist.distributed_c10d._set_pg_timeout  # public since 2.14
    set_timeout(_PATIENCE, group)
    return group
