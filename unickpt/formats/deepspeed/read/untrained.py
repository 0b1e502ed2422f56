"""Sorts the module's values that no optimizer holds: aliases, extra state, buffers and frozen parameters."""

from collections import defaultdict
from dataclasses import dataclass, replace
from math import prod
from typing import Any

from unickpt.containers.rebuild import quantised_error, tensor_class
from unickpt.core.dtypes import FLOATS, itemsize
from unickpt.core.geometry import Shape, ceil_div, is_contiguous
from unickpt.core.index import EXTRA_STATE, Index, Role
from unickpt.core.objects import StoredTensor
from unickpt.core.placement import MASTER, VALUE
from unickpt.core.records import Record, Span, StripedBytes
from unickpt.core.view import Shard
from unickpt.errors import RESTORE, DamagedCheckpointError, Malformed, UnsupportedCheckpointError
from unickpt.formats.deepspeed.read import experts
from unickpt.formats.deepspeed.read.model_file import RankModelFile
from unickpt.formats.deepspeed.read.module_values import ModuleValues
from unickpt.formats.deepspeed.read.rank_files import RankFiles
from unickpt.formats.deepspeed.read.stage_shards import StageShards
from unickpt.frameworks.megatron import preset as megatron


@dataclass(frozen=True)
class _FrozenFragments:
    models: list[RankModelFile]
    name: str
    dtype: str
    size: int

    def __getitem__(self, rank: int) -> Span:
        fragment = self.models[rank].frozen_fragments.get(self.name)
        if not isinstance(fragment, StoredTensor) or (fragment.dtype, fragment.span.size) != (self.dtype, self.size):
            raise DamagedCheckpointError(
                f"{self.models[rank].path}: lacks its part of the frozen parameter {self.name}. {RESTORE}"
            )
        return fragment.span


def sort_untrained(
    index: Index, save: RankFiles, stored: ModuleValues, trained: dict[str, list[StageShards]], has_optimizer: bool
) -> dict[str, StageShards]:
    """Fills in the index's aliases, extra state and absent names, and returns the tensors.

    Without an optimizer to tell by, every float parameter counts as trained, with its value as the master.
    """
    buffers = {name for model in save.models for name in model.buffer_names}
    frozen = {name: mp for mp, model in enumerate(save.models) for name in model.frozen_shapes or ()}
    index.aliases = stored.aliases | _find_aliases(save, stored, trained, buffers)
    held = _stacked_experts(save, stored, trained)
    stacked = experts.autoep_layers(save)
    for name in dict.fromkeys([*stored.values, *frozen]):
        if name in trained or name in index.aliases or name in stacked or name.rpartition(".")[0] in stacked:
            continue
        if experts.parse_expert_name(name) and name not in stored.values:
            continue
        stage = stored.stages.get(name, frozen.get(name, 0) // save.layout.tp)
        values = stored.values.get(name, {})
        if not name.endswith(EXTRA_STATE) and (kind := tensor_class(values.get(0))):
            index.obstacles.append(quantised_error(index.path, name, kind))
        if name.endswith(EXTRA_STATE) or not all(isinstance(value, StoredTensor) for value in values.values()):
            index.extra_state[name] = list(values.values())
            continue
        role: Role = "buffer" if _is_buffer(name, buffers) else "frozen"
        if name in frozen and (save.rank_models or not values):
            shards = {mp % save.layout.tp: _frozen_shard(index, save, mp, name) for mp in save.mp_ranks(stage)}
        elif save.rank_models and role != "buffer" and values[0].shape == (0,):
            index.absent.append(name)  # a placeholder of stage 3
            continue
        else:
            shards = {rank: value.shard for rank, value in values.items()}
        state = VALUE
        if not has_optimizer and role == "frozen" and name not in frozen and shards[0].dtype in FLOATS:
            role, state = "trained", MASTER
        by_rank = {rank: {state: shard} for rank, shard in shards.items()}
        held[name] = StageShards(role, stage, by_rank, is_whole=name in stored.whole_experts)
    known = held.keys() | trained.keys() | index.extra_state.keys()
    orphans = [alias for alias, name in index.aliases.items() if name not in known]
    index.absent = list(dict.fromkeys([*index.absent, *(index.aliases.pop(alias) for alias in orphans), *orphans]))
    unsaved = buffers - known - index.aliases.keys()
    index.absent += sorted(name for name in unsaved if not _is_expert(name) and not megatron.is_never_saved(name))
    return held


def _is_expert(name: str) -> bool:
    return experts.parse_expert_name(name) is not None


def _is_buffer(name: str, buffers: set[str]) -> bool:
    """The list has experts under their local numbers."""
    parsed = experts.parse_expert_name(name)
    return (f"{parsed[0]}0{parsed[2]}" if parsed else name) in buffers


def _find_aliases(
    save: RankFiles, stored: ModuleValues, trained: dict[str, list[StageShards]], buffers: set[str]
) -> dict[str, str]:
    """Only rank 0 records them, by address, which confuses empty tensors. Shared storage shows the rest."""
    aliases = {}
    for alias, name in save.models[0].shared.items():
        value = stored.values.get(alias, {}).get(0)
        is_empty = isinstance(value, StoredTensor) and 0 in value.shape and not save.rank_models
        if alias not in trained and not is_empty and not _is_expert(alias):
            aliases[alias] = name
    owners: dict[Any, str] = {}
    for name in sorted(stored.values, key=lambda name: name not in trained):
        value = stored.values[name].get(0)
        if isinstance(value, StoredTensor) and value.span.size and name not in buffers and name not in aliases:
            owner = owners.setdefault((value.span, value.dtype, value.shape, value.strides), name)
            if owner != name and name not in trained and not name.endswith(EXTRA_STATE):
                aliases[name] = owner
    if save.rank_models:
        aliases = _sharing_a_placeholder(save, stored, trained) | aliases
    cloned = _find_cloned_aliases(save, stored, trained, buffers)
    if save.models[0].frozen_shapes is None:  # a frozen copy would look the same, but AutoEP's routers have two names
        layers = tuple(f"{name.rsplit('.', 2)[0]}." for name in experts.autoep_layers(save))
        cloned = {alias: name for alias, name in cloned.items() if alias.startswith(layers) and name.startswith(layers)}
    aliases = cloned | aliases
    return {alias: aliases.get(name, name) for alias, name in aliases.items()}


def _sharing_a_placeholder(
    save: RankFiles, stored: ModuleValues, trained: dict[str, list[StageShards]]
) -> dict[str, str]:
    """ZeRO-3 leaves each parameter an empty tensor of its own, which all its names share."""
    known = trained.keys() | {name for model in save.models for name in model.frozen_shapes or ()}
    by_storage: dict[Record, list[str]] = defaultdict(list)
    for name, values in stored.values.items():
        if isinstance(value := values.get(0), StoredTensor) and value.shape == (0,):
            by_storage[value.record].append(name)
    aliases: dict[str, str] = {}
    for names in by_storage.values():
        if len(owners := [name for name in names if name in known]) == 1:
            aliases |= {name: owners[0] for name in names if name not in known}
    return aliases


def _find_cloned_aliases(
    save: RankFiles, stored: ModuleValues, trained: dict[str, list[StageShards]], buffers: set[str]
) -> dict[str, str]:
    """A module with two names is not recorded, and a MoE save clones it. Its second name is in no list at all."""
    frozen = {name for model in save.models for name in model.frozen_shapes or ()}
    same: dict[Any, list[str]] = defaultdict(list)
    for name, values in stored.values.items():
        value = values.get(0)
        if isinstance(value, StoredTensor) and value.record.crc and value.span.size == value.record.size:
            if name not in buffers and name not in frozen and not _is_expert(name):
                same[value.record.crc, value.dtype, value.shape].append(name)
    aliases: dict[str, str] = {}
    for names in same.values():
        if len(owners := [name for name in names if name in trained]) == 1:
            aliases |= {name: owners[0] for name in names if name not in trained}
    return aliases


def _frozen_shard(index: Index, save: RankFiles, mp: int, name: str) -> Shard:
    model = save.models[mp]
    shape: Shape = (model.frozen_shapes or {})[name]
    fragment = model.frozen_fragments[name]
    if fragment.shape == shape:
        shard: Shard = fragment.shard
        return shard
    placeholder = model.values.get(name)
    if fragment.dtype == "int8" and getattr(placeholder, "dtype", None) != "int8":
        index.obstacles.append(
            UnsupportedCheckpointError(
                f"{model.path}: the frozen parameter {name} is saved as int8 codes without their scales. Load the "
                "base model again and save with exclude_frozen_parameters=True."
            )
        )
    width = ceil_div(prod(shape), save.layout.dp)
    if prod(fragment.shape) != width or not is_contiguous(fragment.shape, fragment.strides):
        raise Malformed(f"the fragment of {name} does not fit its shape")
    size = width * itemsize(fragment.dtype)
    stream = StripedBytes(_FrozenFragments(save.rank_models[mp], name, fragment.dtype, size), size)
    return Shard.dense(stream, fragment.dtype, shape)


def _stacked_experts(
    save: RankFiles, stored: ModuleValues, trained: dict[str, list[StageShards]]
) -> dict[str, StageShards]:
    """AutoEP's frozen experts, from the files of one expert each."""
    held = {}
    for name, layer in experts.autoep_layers(save).items():
        if name not in trained and f"{name}.0" in stored.values:
            parts = [stored.values[f"{name}.{expert}"][0].shard for expert in range(layer.count)]
            shards = [replace(part, shape=(1, *part.shape), strides=(0, *part.strides)) for part in parts]
            singly = experts.AutoEPLayer([[expert] for expert in range(layer.count)], layer.count)
            held[name] = StageShards(
                "frozen", stored.stages[f"{name}.0"], {at: {VALUE: s} for at, s in enumerate(shards)}
            )
            held[name].expert_tiling = singly.tiling([shard.shape for shard in shards])
    return held
