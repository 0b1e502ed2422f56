"""On the layout that saved it, a rank's optimizer state needs no cutting, and its optimizer can load it as it is."""

from typing import Any

import torch

from unickpt.core.geometry import Shape
from unickpt.core.index import Index
from unickpt.core.objects import StoredTensor, fields
from unickpt.core.optimizer_state import (
    STEP,
    PartitionKey,
    RankOptimizer,
    is_torch_form,
    list_differing_keys,
    without_params,
)
from unickpt.core.payload import Payload
from unickpt.core.tensor import Tensor
from unickpt.core.view import View
from unickpt.live.adapters.base import Adapter
from unickpt.live.fill import Destination
from unickpt.live.model.tensors import LiveTensor
from unickpt.live.objects import ObjectBuilder
from unickpt.live.optim.partitions import Partition
from unickpt.live.optim.probe import counts_in_group, probe_lacking_state
from unickpt.live.optim.state import StatePlanner, make_other_optimizer_error, select_settings


def find_own_optimizer(index: Index, adapter: Adapter, saved: dict[LiveTensor, Tensor]) -> RankOptimizer | None:
    """What the rank in this one's place saved, if it held the very same elements in the same groups."""
    old, new = index.layout, adapter.layout
    is_same_place = (old.tp, old.pp, old.ep) == (new.tp, new.pp, new.ep)
    if (
        not index.training.rank_optimizer
        or not adapter.optimizer.takes_one_state_dict
        or not is_same_place
        or (old.dp != new.dp and not index.training.is_by_position)
    ):
        return None
    own = index.training.rank_optimizer(adapter.mp_rank, adapter.rank.dp, adapter.rank.ep)
    shares = [
        PartitionKey.of([saved[m].name if m in saved else "" for m in part.members], part.flat, part.rank, _shape(part))
        for part in adapter.optimizer.partitions
        if any(member in saved for member in part.members)
    ]
    if own is None or own.shares != shares:
        return None
    counts = [sum(part.group is group for part in adapter.optimizer.partitions) for group in adapter.optimizer.groups]
    is_grouped_alike = not is_torch_form(own.state_dict) or counts == [len(g["params"]) for g in _groups(own)]
    return own if is_grouped_alike else None


def _shape(partition: Partition) -> Shape:
    return tuple(partition.values.shape)


def _groups(own: RankOptimizer) -> list[dict[str, Any]]:
    return list(own.state_dict["param_groups"])


def _states(own: RankOptimizer) -> list[dict[str, Any]]:
    """In the order of the partitions."""
    return [own.state_dict["state"].get(member, {}) for group in _groups(own) for member in group["params"]]


def needs_own_code(index: Index, adapter: Adapter, own: RankOptimizer, planner: StatePlanner) -> bool:
    """Whether the optimizer has to load its state itself. Filling it in place takes less memory.

    Raises for another optimizer.
    """
    if not is_torch_form(own.state_dict):
        return True
    base, by_group = adapter.optimizer.base, dict(zip(map(id, adapter.optimizer.groups), _groups(own), strict=True))
    is_plain = not any(getattr(base, f"_optimizer_load_state_dict_{when}_hooks", None) for when in ("pre", "post"))
    for partition, state in zip(adapter.optimizer.partitions, _states(own), strict=True):
        options = {
            key: value for key, value in by_group[id(partition.group)].items() if isinstance(value, (bool, float))
        }
        expected = planner.expected_of(partition, select_settings(options))
        if expected and state and (lacking := expected.keys - state.keys() - {STEP}):
            raise make_other_optimizer_error(index, partition, [key for key in state if key != STEP], sorted(lacking))
        is_plain &= expected is not None and state.keys() <= expected.keys | {STEP}
    pairs = zip(_groups(own), index.training.stage_groups[adapter.rank.stage], strict=True)
    has_own_values = any(
        any(list_differing_keys(without_params(group), common.options, with_step=True)) for group, common in pairs
    )
    return not is_plain or has_own_values or bool(index.not_reshardable)


def can_step_from(state_dict: Any, adapter: Adapter) -> bool:
    """Whether the job's optimizer finds all the state that a step needs."""
    groups = zip(adapter.optimizer.groups, state_dict["param_groups"], strict=True)
    for group, saved in groups:
        partition = next((each for each in adapter.optimizer.partitions if each.group is group), None)
        if partition and (state := state_dict["state"].get(saved["params"][0])):
            if counts_in_group(partition.optimizer) and STEP in state and STEP not in saved:
                return False
            names = [key for key, value in state.items() if getattr(value, "shape", None) == partition.values.shape]
            scalars = {key: value for key, value in state.items() if key not in names}
            if (
                set(probe_lacking_state(partition.optimizer, group | saved, partition.values, names, scalars))
                - state.keys()
            ):
                return False
    return True


def build_state(own: RankOptimizer, builder: ObjectBuilder) -> tuple[Any, list[Destination]]:
    """The state dict, and those of its tensors that are still to be filled."""
    ready, targets = {}, []
    for state in _states(own) if is_torch_form(own.state_dict) else ():
        for value in fields(state).values():
            if isinstance(value, StoredTensor) and value.record.data is None and id(value) not in ready:
                view = View.of("", value.shard)
                ready[id(value)] = tensor = torch.empty(view.shape, dtype=getattr(torch, view.dtype), device="cpu")
                targets.append(Destination(tensor, Payload.of(view)))
    return builder.build(own.state_dict, "optimizer state", ready), targets
