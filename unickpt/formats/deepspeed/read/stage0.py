"""The optimizers of a save without ZeRO. They are in the model files, by position and without names."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate
from math import prod
from typing import Any

from unickpt.containers import torch_load
from unickpt.core.builder import IndexBuilder
from unickpt.core.flat import Flat
from unickpt.core.geometry import Shape, row_major
from unickpt.core.layout import Layout
from unickpt.core.objects import StoredTensor, as_count, fields, number
from unickpt.core.optimizer_state import (
    STEP,
    PartitionKey,
    RankOptimizer,
    classify,
    is_torch_form,
    list_differing_keys,
    list_element_wise_options,
    list_foreign_entries,
    list_scalar_keys,
    report_differing_ranks,
    report_not_element_wise,
    without_params,
)
from unickpt.core.placement import MASTER
from unickpt.core.training import Group
from unickpt.core.view import Shard
from unickpt.errors import SALVAGE, DamagedCheckpointError, UnsupportedCheckpointError, interpreting, listed, parsing
from unickpt.formats.deepspeed.read.module_values import ModuleValues
from unickpt.formats.deepspeed.read.rank_files import RankFiles
from unickpt.formats.deepspeed.read.stage_shards import StageShards
from unickpt.formats.options import GroupNames
from unickpt.frameworks.deepspeed.experts import get_group_ep_size, parse_expert_name
from unickpt.frameworks.deepspeed.names import check_inner_name
from unickpt.training.positional import fits, list_shapes
from unickpt.training.step_checks import SavedStep

_Named = dict[str, tuple[StoredTensor, dict[str, Any]]]  # each parameter's master and state


@dataclass
class PositionalOptimizer:
    """One rank's optimizer, whose state has no names."""

    path: str
    saved: dict[str, Any]  # a 16-bit wrapper's state dict, or the optimizer's own
    suspects: list[str]

    @property
    def base(self) -> Any:
        return self.saved.get("optimizer_state_dict", self.saved)

    @property
    def progress(self) -> SavedStep:
        holders = [*self.base["state"].values(), *self.base["param_groups"]] if is_torch_form(self.base) else []
        steps = [as_count(fields(holder).get(STEP)) for holder in holders]
        rates = [number(group.get("lr")) for group in fields(self.base).get("param_groups", ())]
        return SavedStep(self.path, max((step for step in steps if step is not None), default=None), rates)


def open_optimizers(save: RankFiles) -> dict[tuple[int, int], PositionalOptimizer]:
    """The optimizers, by MP rank and EP rank."""
    found = {(mp, 0): PositionalOptimizer(model.path, model.optimizer, []) for mp, model in enumerate(save.models)}
    for place, path in sorted(save.folder.expert_optimizers.items()):
        file = torch_load.load(path)
        with parsing(path, "an EP rank's optimizer"):
            found[place] = PositionalOptimizer(path, file.root["optimizer"], check_inner_name(file))
    return {place: optimizer for place, optimizer in found.items() if isinstance(optimizer.saved, dict)}


def require_every_ep_rank(
    save: RankFiles, optimizers: dict[tuple[int, int], PositionalOptimizer], stored: ModuleValues
) -> int:
    """The number of EP ranks. The last ranks' files leave no gap, but the first shows how many experts it has."""
    found, ranks = 1 + max(ep for _, ep in optimizers), save.layout.dp * save.layout.tp
    first = next(iter(optimizers.values()))
    if not save.folder.expert_optimizers or not is_torch_form(first.base):
        return found
    named = [get_group_ep_size(group) or 0 for group in first.base["param_groups"]]
    least = max(found, *named) if any(named) else max(found, _ep_by_shapes(first, stored, save.layout))
    ep = next((size for size in range(least, ranks + 1) if ranks % size == 0), found)
    if missing := [save.folder.expert_optimizer_name(0, rank) for rank in range(found, ep)]:
        raise DamagedCheckpointError(
            f"{save.folder.path}: is incomplete. {first.path} holds the optimizer of one of {ep} EP ranks, and "
            f"{listed(missing)} is missing. Restore it, or use an earlier checkpoint. {SALVAGE} takes the weights."
        )
    return ep


def _ep_by_shapes(optimizer: PositionalOptimizer, stored: ModuleValues, layout: Layout) -> int:
    """How many times the model has the experts that this optimizer has state for. 0 if that is unclear."""
    of_experts, dense = Counter[Shape](), Counter[Shape]()
    for name, values in stored.values.items():
        if isinstance(value := values.get(0), StoredTensor) and stored.stages[name] == 0:
            (of_experts if parse_expert_name(name) else dense)[value.shape] += 1
    held = Counter(
        shape
        for state in optimizer.base["state"].values()
        for shape in {value.shape for value in fields(state).values() if isinstance(value, StoredTensor)}
    )
    ratios = [count / (held[shape] - dense[shape]) for shape, count in of_experts.items() if held[shape] > dense[shape]]
    ep = min(ratios, default=0.0)
    return int(ep) if ep.is_integer() and ep and layout.dp * layout.tp % ep == 0 else 0


def make_unnamed_optimizer_error(save: RankFiles) -> UnsupportedCheckpointError:
    return UnsupportedCheckpointError(
        f"{save.models[0].path}: was saved without ZeRO (stage 0), so its optimizer state is listed by position, and "
        "no file names the parameters. It loads on any DP size as it is, and unickpt.load() can name it from a live "
        "engine with the same groups, pipeline stages and EP. To go without the optimizer, use `unickpt convert "
        "--weights-only`, or load_optimizer_states=False in the job."
    )


@dataclass
class NamedOptimizers:
    """Gives each rank's optimizer as it was saved."""

    by_rank: dict[tuple[int, int], RankOptimizer] = field(default_factory=dict)

    def __call__(self, mp: int, dp: int, ep: int) -> RankOptimizer | None:
        return self.by_rank.get((mp, ep))


class Namer:
    """Names the state at each position. `weights` are the module's values, by name and TP rank."""

    def __init__(self, index: IndexBuilder, stored: ModuleValues, weights: dict[str, dict[int, Any]]) -> None:
        self._index, self._weights, self._whole_experts = index, weights, stored.whole_experts
        self.optimizers = NamedOptimizers()

    def read_stage(
        self,
        stage: int,
        saved: dict[tuple[int, int], PositionalOptimizer],
        live: dict[tuple[int, int], list[GroupNames]],
    ) -> tuple[dict[str, StageShards], list[Group]]:
        held: dict[str, StageShards] = {}
        groups: list[Group] = []
        for (mp, ep), optimizer in sorted(saved.items()):
            if mp // self._index.layout.tp == stage:
                with interpreting(optimizer.path, "an optimizer's state dict"):
                    own = self._read_rank(mp, ep, optimizer, live[stage, ep], held)
                groups = groups or own
                for group, other in zip(groups, own, strict=True):
                    group.names[:] = dict.fromkeys(group.names + other.names)
                    if keys := list(list_differing_keys(group.options, other.options, with_step=True)):
                        self._index.not_reshardable.append(report_differing_ranks(optimizer.path, keys))
        return held, groups

    def _read_rank(
        self, mp: int, ep: int, optimizer: PositionalOptimizer, live: list[GroupNames], held: dict[str, StageShards]
    ) -> list[Group]:
        base, (stage, tp) = optimizer.base, divmod(mp, self._index.layout.tp)
        if len(base["param_groups"]) != len(live):
            raise _misfit(optimizer, f"it has {len(base['param_groups'])} groups and the engine has {len(live)}")
        ranks = {name: 0 if name in self._whole_experts else tp for members in live for name, _ in members}
        values = {name: self._weights[name][rank] for name, rank in ranks.items() if name in self._weights}
        groups, shares = [], []
        everything: _Named = {}
        for at, (saved_group, members) in enumerate(zip(base["param_groups"], live, strict=True)):
            states = [base["state"].get(member, {}) for member in saved_group["params"]]
            is_flat = "fp32_groups_flat" in optimizer.saved
            named = (_name_flat if is_flat else _name_each)(optimizer, at, states, members, values)
            shares += _shares(named, is_flat)
            everything |= named
            trainable = {name for name, is_trainable in members if is_trainable}
            kept = [name for name, (_, state) in named.items() if name in trainable or (state and not is_flat)]
            groups.append(Group(without_params(saved_group), kept))
        _check_positions(optimizer, everything, values)
        scalar_states = list_scalar_keys((state, master.shape) for master, state in everything.values())
        for name in (name for group in groups for name in group.names):
            shards, scalars = self._split(optimizer, name, *everything[name], scalar_states)
            copy = held.setdefault(
                name, StageShards("trained", stage, scalars=scalars, is_whole=name in self._whole_experts)
            )
            copy.shards.setdefault(ranks[name], shards)
        if foreign := _foreign_state(base, groups, shares):
            self._index.not_reshardable.append(report_not_element_wise(optimizer.path, foreign))
        self.optimizers.by_rank[mp, ep] = RankOptimizer(shares, base, optimizer.path)
        return groups

    def _split(
        self, optimizer: PositionalOptimizer, name: str, master: StoredTensor, state: dict[str, Any], keys: set[Any]
    ) -> tuple[dict[str, Shard], dict[str, Any]]:
        tensors, scalars, not_reshardable = classify(state, master.shape, scalars=keys)
        if not_reshardable and self._index.layout.tp == 1 and "fp32_groups_flat" not in optimizer.saved:
            self._index.add_whole_state(name, state, report_not_element_wise(optimizer.path, not_reshardable))
        elif not_reshardable:
            self._index.not_reshardable.append(report_not_element_wise(optimizer.path, not_reshardable))
        return {key: tensor.shard for key, tensor in ({MASTER: master} | tensors).items()}, scalars


def _foreign_state(base: Any, groups: list[Group], shares: list[PartitionKey]) -> list[str]:
    numels = {prod(share.shape) for share in shares}
    return list_foreign_entries(base) + [
        key for group in groups for key in list_element_wise_options(group.options, numels)
    ]


def _misfit(optimizer: PositionalOptimizer, cause: str) -> UnsupportedCheckpointError:
    return UnsupportedCheckpointError(
        f"{optimizer.path}: its optimizer (stage 0) is saved by position, and does not fit the engine's: {cause}. "
        "Build the same parameter groups as the job that saved it, or load with load_optimizer_states=False."
    )


def _shares(named: _Named, is_flat: bool) -> list[PartitionKey]:
    numels = {name: prod(master.shape) for name, (master, _) in named.items()}
    if is_flat:
        return [PartitionKey.of(list(numels), Flat.stage3(list(numels.values()), 1), 0, (sum(numels.values()),))]
    return [
        PartitionKey.of([name], Flat.stage3([numels[name]], 1), 0, master.shape) for name, (master, _) in named.items()
    ]


def _orders(members: GroupNames) -> list[list[str]]:
    """The saved group may or may not list the frozen parameters."""
    return [[name for name, _ in members], [name for name, is_trainable in members if is_trainable]]


def _name_flat(
    optimizer: PositionalOptimizer, at: int, states: list[Any], members: GroupNames, values: dict[str, StoredTensor]
) -> _Named:
    flat, named = optimizer.saved["fp32_groups_flat"][at], {}
    for names in _orders([member for member in members if member[0] in values]):
        starts = list(accumulate((prod(values[name].shape) for name in names), initial=0))
        if (starts[-1],) == flat.shape:
            for name, start in zip(names, starts, strict=False):
                part = partial(_slice, start=start, shape=values[name].shape)
                state = {key: part(value) if _is_like(value, flat) else value for key, value in states[0].items()}
                named[name] = part(flat), state
            return named
    raise _misfit(optimizer, f"group {at} has {flat.shape[0]} elements")


def _name_each(
    optimizer: PositionalOptimizer, at: int, states: list[Any], members: GroupNames, values: dict[str, StoredTensor]
) -> _Named:
    masters = optimizer.saved["fp32_groups"][at] if "fp32_groups" in optimizer.saved else None
    orders = [*_orders(members), *_orders([member for member in members if member[0] in values])]
    names = next((names for names in orders if len(names) == len(states)), orders[-1])
    positions = [position for position, state in enumerate(states) if state or len(names) == len(states)]
    if len(names) != len(positions):
        raise _misfit(optimizer, f"group {at} has {len(states)} parameters and the engine's has {len(members)}")
    return {
        name: (masters[position] if masters else values[name], states[position])
        for name, position in zip(names, positions, strict=True)
        if name in values
    }


def _check_positions(optimizer: PositionalOptimizer, named: _Named, values: dict[str, StoredTensor]) -> None:
    """A state whose shapes are the parameters' own, but in another order, shows that the order has changed."""
    available = Counter(value.shape for value in values.values())
    shapes: dict[str, dict[str, Shape]] = defaultdict(dict)
    for name, (master, state) in named.items():
        for key, value in (state | {MASTER: master}).items():
            if isinstance(value, StoredTensor) and (value.shape or key == MASTER):
                shapes[key][name] = value.shape
    # A factor or a table of quantiles can have a bias's shape by chance.
    in_place = {name for name, (_, state) in named.items() if fits(list_shapes(state), values[name].shape)}
    for key, by_name in shapes.items():
        differing = [name for name, shape in by_name.items() if shape != values[name].shape]
        moved = [name for name in differing if key == MASTER or name not in in_place]
        if moved and (key == MASTER or Counter(by_name.values()) <= available):
            raise _misfit(optimizer, f"the state at the position of {moved[0]} has shape {by_name[moved[0]]}")


def _is_like(value: Any, flat: StoredTensor) -> bool:
    return isinstance(value, StoredTensor) and value.shape == flat.shape


def _slice(flat: StoredTensor, start: int, shape: Shape) -> StoredTensor:
    return replace(flat, shape=shape, strides=row_major(shape), offset=flat.offset + start)
