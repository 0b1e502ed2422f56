"""Without ZeRO the optimizer is saved by position and without names. Only a live engine can name it."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate
from math import prod
from typing import Any

from unickpt.core.builder import IndexBuilder
from unickpt.core.flat import Flat
from unickpt.core.geometry import Shape, row_major
from unickpt.core.objects import StoredTensor
from unickpt.core.optimizer_state import (
    RankOptimizer,
    Share,
    classify,
    differing_keys,
    differs_by_rank,
    element_wise_options,
    foreign_entries,
    not_element_wise,
    scalar_keys,
    without_params,
)
from unickpt.core.placement import MASTER
from unickpt.core.positions import fits, shapes_in
from unickpt.core.training import Group
from unickpt.core.view import Shard
from unickpt.errors import UnsupportedCheckpointError, interpreting
from unickpt.formats.deepspeed.read.module_values import ModuleValues
from unickpt.formats.deepspeed.read.positional import PositionalOptimizer
from unickpt.formats.deepspeed.read.rank_files import RankFiles
from unickpt.formats.deepspeed.read.stage_shards import StageShards
from unickpt.formats.options import GroupNames

_Named = dict[str, tuple[StoredTensor, dict[str, Any]]]  # each parameter's master and state


def unnamed_optimizer(save: RankFiles) -> UnsupportedCheckpointError:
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
                    if keys := list(differing_keys(group.options, other.options, with_step=True)):
                        self._index.uncuttable.append(differs_by_rank(optimizer.path, keys))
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
        scalar_states = scalar_keys((state, master.shape) for master, state in everything.values())
        for name in (name for group in groups for name in group.names):
            shards, scalars = self._split(optimizer, name, *everything[name], scalar_states)
            copy = held.setdefault(
                name, StageShards("trained", stage, scalars=scalars, is_whole=name in self._whole_experts)
            )
            copy.shards.setdefault(ranks[name], shards)
        if foreign := _foreign_state(base, groups, shares):
            self._index.uncuttable.append(not_element_wise(optimizer.path, foreign))
        self.optimizers.by_rank[mp, ep] = RankOptimizer(shares, base, optimizer.path)
        return groups

    def _split(
        self, optimizer: PositionalOptimizer, name: str, master: StoredTensor, state: dict[str, Any], keys: set[Any]
    ) -> tuple[dict[str, Shard], dict[str, Any]]:
        tensors, scalars, uncuttable = classify(state, master.shape, scalars=keys)
        if uncuttable and self._index.layout.tp == 1 and "fp32_groups_flat" not in optimizer.saved:
            self._index.add_whole_state(name, state, not_element_wise(optimizer.path, uncuttable))
        elif uncuttable:
            self._index.uncuttable.append(not_element_wise(optimizer.path, uncuttable))
        return {key: tensor.shard for key, tensor in ({MASTER: master} | tensors).items()}, scalars


def _foreign_state(base: Any, groups: list[Group], shares: list[Share]) -> list[str]:
    numels = {prod(share.shape) for share in shares}
    return foreign_entries(base) + [key for group in groups for key in element_wise_options(group.options, numels)]


def _misfit(optimizer: PositionalOptimizer, cause: str) -> UnsupportedCheckpointError:
    return UnsupportedCheckpointError(
        f"{optimizer.path}: its optimizer (stage 0) is saved by position, and does not fit the engine's: {cause}. "
        "Build the same parameter groups as the job that saved it, or load with load_optimizer_states=False."
    )


def _shares(named: _Named, is_flat: bool) -> list[Share]:
    numels = {name: prod(master.shape) for name, (master, _) in named.items()}
    if is_flat:
        return [Share.of(list(numels), Flat.stage3(list(numels.values()), 1), 0, (sum(numels.values()),))]
    return [Share.of([name], Flat.stage3([numels[name]], 1), 0, master.shape) for name, (master, _) in named.items()]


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
    in_place = {name for name, (_, state) in named.items() if fits(shapes_in(state), values[name].shape)}
    for key, by_name in shapes.items():
        differing = [name for name, shape in by_name.items() if shape != values[name].shape]
        moved = [name for name in differing if key == MASTER or name not in in_place]
        if moved and (key == MASTER or Counter(by_name.values()) <= available):
            raise _misfit(optimizer, f"the state at the position of {moved[0]} has shape {by_name[moved[0]]}")


def _is_like(value: Any, flat: StoredTensor) -> bool:
    return isinstance(value, StoredTensor) and value.shape == flat.shape


def _slice(flat: StoredTensor, start: int, shape: Shape) -> StoredTensor:
    return replace(flat, shape=shape, strides=row_major(shape), offset=flat.offset + start)
