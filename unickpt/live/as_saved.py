"""On the layout that saved it, a rank's optimizer state needs no cutting, and its optimizer can load it as it is."""

from typing import Any

import torch

from unickpt.core.geometry import Shape
from unickpt.core.index import Index, Tensor
from unickpt.core.objects import StoredTensor, fields
from unickpt.core.optimizer_state import STEP, RankOptimizer, Share, differing_keys
from unickpt.core.payload import Fragment
from unickpt.core.view import View
from unickpt.formats.deepspeed.read import stage0
from unickpt.formats.deepspeed.read.zero_shard import is_torch_form, without_params
from unickpt.live.deepspeed.engine import Engine
from unickpt.live.deepspeed.module import LiveTensor
from unickpt.live.deepspeed.partitions import Partition
from unickpt.live.filling import Contents
from unickpt.live.objects import ObjectBuilder
from unickpt.live.optimizer import StatePlanner, other_optimizer, settings_of
from unickpt.live.probing import lacking_state


def find_own_optimizer(index: Index, engine: Engine, saved: dict[LiveTensor, Tensor]) -> RankOptimizer | None:
    """What the rank in this one's place saved, if it held the very same elements in the same groups."""
    old, new = index.layout, engine.layout
    is_same_place = (old.tp, old.pp, old.ep) == (new.tp, new.pp, new.ep)
    if not index.rank_optimizer or not is_same_place or (old.dp != new.dp and index.optimizer != stage0.WRAPPER):
        return None
    own = index.rank_optimizer(engine.mp_rank, engine.dp_rank, engine.ep_rank)
    shares = [
        Share.of([saved[m].name if m in saved else "" for m in part.members], part.flat, part.rank, _shape(part))
        for part in engine.optimized.partitions
        if any(member in saved for member in part.members)
    ]
    if own is None or own.shares != shares:
        return None
    counts = [sum(part.group is group for part in engine.optimized.partitions) for group in engine.optimized.groups]
    is_grouped_alike = not is_torch_form(own.state_dict) or counts == [len(g["params"]) for g in _groups(own)]
    return own if is_grouped_alike else None


def _shape(partition: Partition) -> Shape:
    return tuple(partition.values.shape)


def _groups(own: RankOptimizer) -> list[dict[str, Any]]:
    return list(own.state_dict["param_groups"])


def _states(own: RankOptimizer) -> list[dict[str, Any]]:
    """In the order of the partitions."""
    return [own.state_dict["state"].get(member, {}) for group in _groups(own) for member in group["params"]]


def needs_own_code(index: Index, engine: Engine, own: RankOptimizer, planner: StatePlanner) -> bool:
    """False where filling the state in place, which takes less memory, gives the same. Raises for another optimizer."""
    if not is_torch_form(own.state_dict):
        return True
    base, by_group = engine.optimized.base, dict(zip(map(id, engine.optimized.groups), _groups(own), strict=True))
    is_plain = not any(getattr(base, f"_optimizer_load_state_dict_{when}_hooks", None) for when in ("pre", "post"))
    for partition, state in zip(engine.optimized.partitions, _states(own), strict=True):
        options = {
            key: value for key, value in by_group[id(partition.group)].items() if isinstance(value, (bool, float))
        }
        expected = planner.expected_of(partition, settings_of(options))
        if expected and state and (lacking := expected.keys - state.keys() - {STEP}):
            raise other_optimizer(index, partition, [key for key in state if key != STEP], sorted(lacking))
        is_plain &= expected is not None and state.keys() <= expected.keys | {STEP}
    pairs = zip(_groups(own), index.stage_groups[engine.stage], strict=True)
    has_own_values = any(any(differing_keys(without_params(group), common.options)) for group, common in pairs)
    return not is_plain or has_own_values or bool(index.uncuttable)


def can_step_from(state_dict: Any, engine: Engine) -> bool:
    """False if the job's optimizer fails for want of state that is not in it."""
    groups = zip(engine.optimized.groups, state_dict["param_groups"], strict=True)
    for group, saved in groups:
        partition = next((each for each in engine.optimized.partitions if each.group is group), None)
        if partition and (state := state_dict["state"].get(saved["params"][0])):
            names = [key for key, value in state.items() if getattr(value, "shape", None) == partition.values.shape]
            scalars = {key: value for key, value in state.items() if key not in names}
            if set(lacking_state(partition.optimizer, group | saved, partition.values, names, scalars)) - state.keys():
                return False
    return True


def build_state(own: RankOptimizer, builder: ObjectBuilder) -> tuple[Any, list[tuple[Any, Contents]]]:
    """The state dict, and those of its tensors that are still to be filled."""
    ready, targets = {}, []
    for state in _states(own) if is_torch_form(own.state_dict) else ():
        for value in fields(state).values():
            if isinstance(value, StoredTensor) and value.record.data is None and id(value) not in ready:
                view = View.of("", value.shard)
                ready[id(value)] = tensor = torch.empty(view.shape, dtype=getattr(torch, view.dtype), device="cpu")
                targets.append((tensor, Contents([Fragment(view, range(view.numel), 0)] if view.numel else [])))
    return builder.build(own.state_dict, "optimizer state", ready), targets
