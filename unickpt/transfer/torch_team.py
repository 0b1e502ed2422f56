"""The ranks of a torch process group, as a team."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from unickpt.errors import WorkerLostError
from unickpt.transfer.team import Team

_PATIENCE = timedelta(minutes=30)  # for a node that vanishes without closing its connections


@contextmanager
def _reaching_all(rank: int) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise WorkerLostError(
            f"Worker {rank} lost contact with another, which has died or cannot be reached ({str(error)[:200]}). Run "
            "the job again, with any number of workers; finished files are kept."
        ) from error


class TorchTeam(Team):
    """`group` has all ranks of the default one, which it is if None."""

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


def current_team() -> Team:
    return TorchTeam() if dist.is_initialized() and dist.get_world_size() > 1 else Team()


def is_in_a_group() -> bool:
    return bool(dist.is_initialized())


@contextmanager
def gloo_team(rank: int = 0, size: int = 0) -> Iterator[Team]:
    """Joins the workers at MASTER_ADDR, unless this process is in a group already, which it then leaves as it is."""
    if is_in_a_group() and dist.get_backend() == "gloo":
        yield TorchTeam()
        return
    with _reaching_all(rank):
        if is_in_a_group():
            group = dist.new_group(backend="gloo", timeout=_PATIENCE)
        else:
            group = dist.init_process_group("gloo", rank=rank, world_size=size, timeout=_PATIENCE)
    try:
        yield TorchTeam(group)
    finally:
        dist.destroy_process_group(group)
