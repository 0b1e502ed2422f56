"""The order in which the job listed each group's parameters. Loaders that match by position depend on it."""

from collections.abc import Sequence
from typing import TypeVar

from unickpt.core.index import Index
from unickpt.core.training import Group
from unickpt.frameworks.deepspeed.config import get_zero_options
from unickpt.frameworks.deepspeed.info import Wrapper, get_deepspeed_info

Item = TypeVar("Item")


def round_robin(items: Sequence[Item], ranks: int) -> list[Item]:
    """How `round_robin_gradients` shuffles a group."""
    return [item for rank in range(ranks) for item in items[rank::ranks]]


def without_round_robin(items: Sequence[Item], ranks: int) -> list[Item]:
    return [item for _, item in sorted(zip(round_robin(range(len(items)), ranks), items, strict=True))]


def _is_shuffled(index: Index) -> bool:
    is_stage2 = index.layout.zero_stage in (1, 2) and get_deepspeed_info(index).wrapper is not Wrapper.BF16
    return is_stage2 and bool(get_zero_options(index).get("round_robin_gradients"))


def sort_in_job_order(index: Index, names: list[str], ranks: int) -> list[str]:
    """The members of one saved group, whose flat buffer was cut for `ranks` ranks."""
    if _is_shuffled(index):
        return without_round_robin(names, ranks)
    if index.layout.zero_stage == 3 and len({index.tensors[name].dtype for name in names}) > 1:  # it sorts them by type
        members = set(names)
        return [name for name in index.tensors if name in members]
    return names


def as_saved(index: Index, names: list[str]) -> list[str]:
    """A group that a job lists so, in the order in which this index's saving job would have had it."""
    return round_robin(names, index.layout.dp) if _is_shuffled(index) else names


def list_groups_in_job_order(index: Index) -> list[Group]:
    """The whole model's groups. Across a pipeline's stages or EP ranks there is only the model's own order to go by."""
    if index.layout.pp == index.layout.ep == 1:
        return [
            Group(group.options, sort_in_job_order(index, group.names, index.layout.dp))
            for group in index.training.groups
        ]
    position = {name: at for at, name in enumerate(index.tensors)}
    return [Group(group.options, sorted(group.names, key=position.__getitem__)) for group in index.training.groups]
