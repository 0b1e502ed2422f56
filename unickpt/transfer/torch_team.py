"""The ranks of torch's default process group, as a team."""

from typing import Any

import torch.distributed as dist

from unickpt.transfer.team import Team


class TorchTeam(Team):
    def __init__(self) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()

    def gather(self, value: Any) -> list[Any]:
        values = [None] * self.size
        dist.all_gather_object(values, value)
        return values

    def collect(self, value: Any) -> list[Any]:
        values = [None] * self.size if self.rank == 0 else None
        dist.gather_object(value, values, dst=0)
        return values or []

    def broadcast(self, value: Any) -> Any:
        values = [value]
        dist.broadcast_object_list(values, src=0)
        return value if self.rank == 0 else values[0]


def current_team() -> Team:
    return TorchTeam() if dist.is_initialized() and dist.get_world_size() > 1 else Team()
