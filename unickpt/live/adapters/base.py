"""What a load needs to know of a trainer."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

from unickpt.core.index import Index
from unickpt.core.layout import Layout
from unickpt.core.training import RankState
from unickpt.distributed.communicator import Communicator
from unickpt.errors import UnickptError
from unickpt.live.model.tensors import LiveModule, LiveTensor
from unickpt.live.objects import ObjectBuilder
from unickpt.live.optim.partitions import OptimizerAdapter, Partition
from unickpt.live.request import Loaded, Request
from unickpt.sharding.rules import Rules


class RankCoordinates(NamedTuple):
    """This rank's place in its layout."""

    stage: int = 0
    tp: int = 0
    dp: int = 0
    ep: int = 0
    is_first_replica: bool = True  # of its stage and EP rank


class Adapter(ABC):
    """A running job on this rank. The defaults are those of plain torch."""

    def __init__(
        self, layout: Layout, rank: RankCoordinates, live: LiveModule, optimizer: OptimizerAdapter, scheduler: Any
    ) -> None:
        self.layout, self.rank, self.live, self.optimizer, self.scheduler = layout, rank, live, optimizer, scheduler
        self.group_members = optimizer.group_members()
        self.config: dict[str, Any] = {}  # the settings that decide which rank has what, by the trainer's keys
        self.is_sliced = any(tensor.unsliced_shape is not None for tensor in live.tensors.values())
        # Leaving a parameter out of the optimizer freezes it too, and ZeRO-3 then does not save it.
        if stepped := {member for partition in optimizer.partitions for member in partition.members}:
            for tensor in live.tensors.values():
                if tensor.role == "trained" and tensor not in stepped:
                    tensor.role = "frozen"

    def __str__(self) -> str:
        return str(self.layout)

    @property
    def mp_rank(self) -> int:
        return self.rank.stage * self.layout.tp + self.rank.tp

    def has_ranks_of(self, layout: Layout) -> bool:
        return replace(layout, zero_stage=self.layout.zero_stage) == self.layout

    @classmethod
    @abstractmethod
    def of(cls, job: Any, request: Request) -> "Adapter":
        """The job's adapter. Raises UnsupportedEngineError if it keeps its state in a way that is not known."""

    @staticmethod
    def device(job: Any) -> Any:
        """This rank's accelerator, if it may be another than the current one."""
        return None

    @staticmethod
    def load_by_trainer(job: Any, request: Request, comm: Communicator, refusal: UnickptError) -> Loaded:
        """The trainer's own load, for what unickpt cannot do.

        Raises `refusal` unless the trainer's own load is right.
        """
        raise refusal

    def preset(self, index: Index) -> Rules:
        """The placements that the trainer's own layers have."""
        return Rules()

    def adapt_index(self, index: Index) -> Index:
        """The checkpoint, with what the trainer's settings tell of it."""
        return index

    def partition_of(self, tensor: LiveTensor) -> Partition:
        """The partition of a tensor that no optimizer holds."""
        return Partition.whole(tensor.tensor, [tensor])

    def allocate(self, request: Request) -> AbstractContextManager[object]:
        """Gives memory to tensors that have none. An error inside the context takes that back."""
        return nullcontext()

    def synchronize(self) -> None:
        """Waits for the device."""
        return

    def unused_state(self, index: Index, saved: RankState, request: Request) -> dict[str, Any]:
        """What of a trainer's own saved state the caller gets along with the client state."""
        return {}

    def plan_training(
        self, index: Index, saved: RankState, request: Request, builder: ObjectBuilder, notes: list[str]
    ) -> Callable[[], None]:
        """A function that sets the trainer's counters and loss scale. Planning refuses first, and changes nothing."""
        return lambda: None

    def finish(self, index: Index, mp: int, client: dict[Any, Any]) -> Loaded:
        """What the load returns, to a rank that got saved rank `mp`'s state."""
        return index.path, client
