"""The order in which the job listed each group's parameters. Loaders that match by position depend on it."""

from collections.abc import Sequence
from typing import TypeVar

from unickpt.model.index import Group, Index
from unickpt.model.objects import fields

Item = TypeVar("Item")


def round_robin(items: Sequence[Item], ranks: int) -> list[Item]:
    """How `round_robin_gradients` shuffles a group."""
    return [item for rank in range(ranks) for item in items[rank::ranks]]


def without_round_robin(items: Sequence[Item], ranks: int) -> list[Item]:
    return [item for _, item in sorted(zip(round_robin(range(len(items)), ranks), items, strict=True))]


def groups_in_job_order(index: Index) -> list[Group]:
    """Of the whole model. A pipeline's stages, EP ranks and a shuffle leave only the model's own order to go by."""
    zero = fields(fields(index.engine_value("ds_config")).get("zero_optimization"))
    position = {name: at for at, name in enumerate(index.tensors)}
    groups = [Group(group.options, [name for name in group.names if name in position]) for group in index.groups]
    for group in groups:
        in_model_order = sorted(group.names, key=position.__getitem__)
        is_shuffled = zero.get("round_robin_gradients") and index.layout.zero_stage in (1, 2)
        if index.layout.pp > 1 or index.layout.ep > 1 or group.names == round_robin(in_model_order, index.layout.dp):
            group.names = in_model_order
        elif is_shuffled and index.optimizer != "BF16_Optimizer":
            group.names = without_round_robin(group.names, index.layout.dp)
    return groups
