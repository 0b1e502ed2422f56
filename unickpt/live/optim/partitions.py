"""Where an optimizer keeps this rank's part of the parameters."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from math import prod
from typing import Any

from unickpt.core.flat import Flat
from unickpt.core.optimizer_state import find_blank_entries
from unickpt.live.model.tensors import LiveModule, LiveTensor, to_local
from unickpt.live.optim.probe import has_own_loader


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
        return cls(values, members, Flat.stage3(list_numels(members), 1), 0, optimizer, group or {})


def list_numels(members: list[LiveTensor]) -> list[int]:
    return [prod(member.shape) for member in members]


class OptimizerAdapter:
    """No optimizer, or a plain one that steps the parameters themselves. Subclasses may have fp32 masters."""

    takes_one_state_dict = True  # of the form that one rank saved

    def __init__(self, wrapper: Any, live: LiveModule) -> None:
        self.wrapper = wrapper
        self.base = getattr(wrapper, "optimizer", wrapper)
        self._live = live
        self.groups: list[dict[str, Any]] = list(getattr(self.base, "param_groups", ()))
        self.partitions = self._partitions()
        if any(to_local(partition.values).numel() != partition.flat.width for partition in self.partitions):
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

    def group_counts(self) -> list[int]:
        """How many of the groups each of the job's optimizers has."""
        return [len(self.groups)]

    def whole_matrices(self, partition: Partition, options: dict[str, Any]) -> list[LiveTensor] | None:
        """The tensors whose state this rank keeps whole and end to end, if it does not follow the partition."""
        return None

    def before_load(self) -> None:
        """Called before any tensor changes."""

    def list_turns(self) -> Iterator[AbstractContextManager[tuple[Any, Any]]]:
        """For partitions that cannot all be in memory: a context for each, with its `values` and the real tensor."""
        return iter(())

    def is_in_memory(self, values: Any) -> bool:
        return True

    def settle(self, foreign: dict[Any, Any]) -> None:
        """Lets an optimizer with a loader of its own load the state that was put in place, with `foreign` entries."""
        if has_own_loader(self.base):
            members = [[each.values for each in self.partitions if each.group is group] for group in self.groups]
            self.load_state(take_out_state(self.base, self.partitions, members, foreign))

    def load_state(self, state_dict: Any) -> None:
        load_by_own_code(self.base, state_dict)

    def publish(self) -> None:
        """Make the model's weights follow the masters."""

    def adopt(self) -> None:
        """Make the masters follow the model's weights."""


def take_out_state(
    optimizer: Any, partitions: list[Partition], members: list[list[Any]], foreign: dict[Any, Any]
) -> dict[str, Any]:
    """Takes the installed state out again, as a state dict. `members` are each group's tensors."""
    numbers = {id(values): at for at, values in enumerate(values for group in members for values in group)}
    installed = {numbers[id(each.values)]: each.optimizer.state.pop(each.values, None) for each in partitions}
    numbered = [
        group | {"params": [numbers[id(values)] for values in own]}
        for group, own in zip(optimizer.param_groups, members, strict=True)
    ]
    states = foreign.get("state", {}) | {at: state for at, state in installed.items() if state}
    return _own_blank_entries(optimizer) | foreign | {"state": states, "param_groups": numbered}


def _own_blank_entries(optimizer: Any) -> dict[Any, Any]:
    """Blank entries are not carried over, but the optimizer's loader may look them up."""
    try:
        return find_blank_entries(optimizer.state_dict())
    except Exception:
        # Some cannot be saved while they have no state. A loader that then misses an entry says so itself.
        return {}


def load_by_own_code(optimizer: Any, state_dict: Any) -> None:
    """Settings that the saving optimizer did not have stay the job's."""
    before = [dict(group) for group in optimizer.param_groups]
    optimizer.load_state_dict(state_dict)
    for old, new in zip(before, optimizer.param_groups, strict=False):
        new |= {key: old[key] for key in getattr(optimizer, "defaults", ()) if key in old and key not in new}
