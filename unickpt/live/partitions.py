"""Where an optimizer keeps this rank's part of the parameters."""

from dataclasses import dataclass, field
from math import prod
from typing import Any

from unickpt.core.flat import Flat
from unickpt.live.module import LiveModule, LiveTensor


@dataclass(eq=False)
class Partition:
    """One tensor on this rank, which holds `rank`'s part of `flat`."""

    values: Any
    members: list[LiveTensor]
    flat: Flat
    rank: int = 0
    optimizer: Any = None  # which keeps its state under `values`
    group: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def whole(cls, values: Any, members: list[LiveTensor], optimizer: Any = None, group: Any = None) -> "Partition":
        return cls(values, members, Flat.stage3(numels_of(members), 1), 0, optimizer, group or {})


def numels_of(members: list[LiveTensor]) -> list[int]:
    return [prod(member.shape) for member in members]


class OptimizerAdapter:
    """No optimizer, or a plain one that steps the parameters themselves. Subclasses have fp32 masters."""

    def __init__(self, wrapper: Any, live: LiveModule) -> None:
        self.wrapper = wrapper
        self.base = getattr(wrapper, "optimizer", wrapper)
        self._live = live
        self.groups: list[dict[str, Any]] = list(getattr(self.base, "param_groups", ()))
        self.partitions = self._partitions()
        if any(partition.values.numel() != partition.flat.width for partition in self.partitions):
            raise ValueError("a partition does not have the size that its parameters give")

    def _members(self, parameters: list[Any]) -> list[LiveTensor]:
        if any(id(parameter) not in self._live.tensors for parameter in parameters):
            raise ValueError("the optimizer has a parameter that is not in the module")
        return [self._live.tensors[id(parameter)] for parameter in parameters]

    def _partitions(self) -> list[Partition]:
        return [
            Partition.whole(parameter, self._members([parameter]), self.base, group)
            for group in self.groups
            for parameter in group["params"]
        ]

    def group_members(self) -> list[list[LiveTensor]]:
        """Each group's tensors, in the order in which the job listed them."""
        return [self._members(group["params"]) for group in self.groups]

    def obstacle(self, partition: Partition, options: dict[str, Any]) -> str | None:
        """Why the partition cannot take state that is cut element by element, if it cannot."""
        return None

    def before_load(self) -> None:
        """Called before any tensor changes."""

    def load_state(self, state_dict: Any) -> None:
        """Loads by the inner optimizer's own code. Settings that the saving one did not have stay the job's."""
        before = [dict(group) for group in self.groups]
        self.base.load_state_dict(state_dict)
        for old, new in zip(before, self.base.param_groups, strict=False):
            new |= {key: old[key] for key in getattr(self.base, "defaults", ()) if key in old and key not in new}

    def publish(self) -> None:
        """Make the model's weights follow the masters."""

    def adopt(self) -> None:
        """Make the masters follow the model's weights."""
