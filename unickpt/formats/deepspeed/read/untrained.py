"""Sort the module's values that no optimizer holds: aliases of tied ones, extra state, buffers, frozen weights."""

from collections import defaultdict
from dataclasses import dataclass, replace
from math import prod
from typing import Any

from unickpt.containers.rebuild import get_tensor_class, quantised_error
from unickpt.core.builder import IndexBuilder
from unickpt.core.dtypes import FLOATS, itemsize
from unickpt.core.geometry import Shape, ceil_div, is_contiguous
from unickpt.core.names import EXTRA_STATE, find_first_holders, is_extra_state
from unickpt.core.objects import StoredTensor
from unickpt.core.placement import MASTER, VALUE
from unickpt.core.records import Record, Span, StripedBytes
from unickpt.core.tensor import Role
from unickpt.core.view import Shard, View
from unickpt.errors import RESTORE, DamagedCheckpointError, Malformed, UnsupportedCheckpointError
from unickpt.formats.deepspeed.read import experts
from unickpt.formats.deepspeed.read.model_file import RankModelFile
from unickpt.formats.deepspeed.read.module_values import ModuleValues
from unickpt.formats.deepspeed.read.rank_files import RankFiles
from unickpt.formats.deepspeed.read.stage_shards import StageShards
from unickpt.frameworks.deepspeed.experts import AutoEPLayer, parse_expert_name
from unickpt.frameworks.megatron.layers import is_never_saved
from unickpt.transfer.compare import are_equal


def find_aliases(
    save: RankFiles, stored: ModuleValues, trained: dict[str, list[StageShards]], buffers: set[str], peek: bool
) -> dict[str, str]:
    """Each alias's parameter. Rank 0 records them by address, which confuses empty tensors.

    Shared storage shows the rest. Without `peek` no tensor data is read, and checksums alone tell a clone.
    """
    aliases = _recorded_aliases(save, stored, trained)
    if all(name in trained or name in buffers for name in stored.values) and not aliases:
        return {}
    values = {name: stored.values[name].get(0) for name in sorted(stored.values, key=lambda name: name not in trained)}
    places = {
        name: (value.span, value.dtype, value.shape, value.strides)
        for name, value in values.items()
        if isinstance(value, StoredTensor) and value.span.size and name not in buffers and name not in aliases
    }
    aliases |= {
        alias: name for alias, name in find_first_holders(places) if alias not in trained and not is_extra_state(alias)
    }
    if save.rank_models:
        aliases = _sharing_a_placeholder(save, stored, trained) | aliases
    cloned = _find_cloned_aliases(save, stored, trained, buffers)
    if save.models[0].frozen_shapes is None:  # a frozen copy would look the same, but AutoEP's routers have two names
        layers = tuple(f"{name.rsplit('.', 2)[0]}." for name in experts.read_autoep_layers(save))
        cloned = {alias: name for alias, name in cloned.items() if alias.startswith(layers) and name.startswith(layers)}
    aliases = {
        alias: name
        for alias, name in cloned.items()
        if alias not in aliases and (not peek or _are_clones(stored.values[alias], stored.values[name]))
    } | aliases
    return {alias: aliases.get(name, name) for alias, name in aliases.items()}


def _are_clones(one: dict[int, Any], other: dict[int, Any]) -> bool:
    """Whether they are equal on every TP rank."""
    return one.keys() == other.keys() and all(
        are_equal(View.of("", one[rank].shard), View.of("", other[rank].shard)) for rank in one
    )


def _recorded_aliases(save: RankFiles, stored: ModuleValues, trained: dict[str, list[StageShards]]) -> dict[str, str]:
    aliases = {}
    for alias, name in save.models[0].shared.items():
        value = stored.values.get(alias, {}).get(0)
        is_empty = isinstance(value, StoredTensor) and 0 in value.shape and not save.rank_models
        # A view of another parameter's first elements has its address too.
        shapes = {each.shape for each in (value, stored.values.get(name, {}).get(0)) if isinstance(each, StoredTensor)}
        if alias not in trained and not is_empty and len(shapes) < 2 and not parse_expert_name(alias):
            aliases[alias] = name
    return aliases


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
            if name not in buffers and name not in frozen and not parse_expert_name(name):
                same[value.record.crc, value.dtype, value.shape].append(name)
    aliases: dict[str, str] = {}
    for names in same.values():
        if len(owners := [name for name in names if name in trained]) == 1:
            aliases |= {name: owners[0] for name in names if name not in trained}
    return aliases


@dataclass(frozen=True)
class _FrozenFragments:
    models: list[RankModelFile]
    name: str
    dtype: str
    size: int

    def __getitem__(self, rank: int) -> Span:
        fragment = self.models[rank].get().frozen_fragments.get(self.name)
        if not isinstance(fragment, StoredTensor) or (fragment.dtype, fragment.span.size) != (self.dtype, self.size):
            raise DamagedCheckpointError(
                f"{self.models[rank].path}: lacks its part of the frozen parameter {self.name}. {RESTORE}"
            )
        return fragment.span


def sort_untrained(
    index: IndexBuilder,
    save: RankFiles,
    stored: ModuleValues,
    trained: dict[str, list[StageShards]],
    has_optimizer: bool,
    peek: bool = True,
) -> dict[str, StageShards]:
    """Fills in the index's aliases, extra state and absent names, and returns the tensors.

    Without an optimizer to tell by, every float parameter counts as trained, with its value as the master.
    """
    buffers = {name for model in save.models for name in model.buffer_names}
    frozen = {name: mp for mp, model in enumerate(save.models) for name in model.frozen_shapes or ()}
    index.aliases = stored.aliases | find_aliases(save, stored, trained, buffers, peek)
    held = _stacked_experts(save, stored, trained)
    stacked = experts.read_autoep_layers(save)
    placed = {*trained, *index.aliases, *stacked}
    for name in dict.fromkeys([*stored.values, *frozen]):
        if (
            name in placed
            or name.rpartition(".")[0] in stacked
            or (parse_expert_name(name) and name not in stored.values)
        ):
            continue
        role: Role = "buffer" if _is_buffer(name, buffers) else "frozen"
        stage = stored.stages.get(name, frozen.get(name, 0) // save.layout.tp)
        if shards := _shards_of(
            index, save, name, stored.values.get(name, {}), role, stage if name in frozen else None
        ):
            if not has_optimizer and role == "frozen" and name not in frozen and shards[0].dtype in FLOATS:
                role = "trained"
            by_rank = {rank: {MASTER if role == "trained" else VALUE: shard} for rank, shard in shards.items()}
            held[name] = StageShards(role, stage, by_rank, is_whole=name in stored.whole_experts)
    _note_absent(index, held.keys() | trained.keys() | index.extra_state.keys(), buffers)
    return held


def _shards_of(
    index: IndexBuilder, save: RankFiles, name: str, values: dict[int, Any], role: Role, frozen_on: int | None
) -> dict[int, Shard]:
    """By TP rank. All but tensors with data go into the index. `frozen_on` is the stage that lists it as frozen."""
    if not name.endswith(EXTRA_STATE) and (kind := get_tensor_class(values.get(0))):
        index.errors.append(quantised_error(index.path, name, kind))
    if name.endswith(EXTRA_STATE) or not all(isinstance(value, StoredTensor) for value in values.values()):
        index.extra_state[name] = list(values.values())
    elif frozen_on is not None and (save.rank_models or not values):
        return {mp % save.layout.tp: _frozen_shard(index, save, mp, name) for mp in save.mp_ranks(frozen_on)}
    elif save.rank_models and role != "buffer" and values[0].shape == (0,):
        index.absent.append(name)  # a placeholder of stage 3
    else:
        return {rank: value.shard for rank, value in values.items()}
    return {}


def _note_absent(index: IndexBuilder, known: set[str], buffers: set[str]) -> None:
    orphans = [alias for alias, name in index.aliases.items() if name not in known]
    index.absent = list(dict.fromkeys([*index.absent, *(index.aliases.pop(alias) for alias in orphans), *orphans]))
    unsaved = buffers - known - index.aliases.keys()
    index.absent += sorted(name for name in unsaved if not parse_expert_name(name) and not is_never_saved(name))


def _is_buffer(name: str, buffers: set[str]) -> bool:
    """The list has experts under their local numbers."""
    parsed = parse_expert_name(name)
    return (f"{parsed[0]}0{parsed[2]}" if parsed else name) in buffers


def _frozen_shard(index: IndexBuilder, save: RankFiles, mp: int, name: str) -> Shard:
    model = save.models[mp]
    shape: Shape = (model.frozen_shapes or {})[name]
    fragment = model.frozen_fragments[name]
    if fragment.shape == shape:
        shard: Shard = fragment.shard
        return shard
    placeholder = model.values.get(name)
    if fragment.dtype == "int8" and getattr(placeholder, "dtype", None) != "int8":
        index.errors.append(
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
    for name, layer in experts.read_autoep_layers(save).items():
        if name not in trained and f"{name}.0" in stored.values:
            parts = [stored.values[f"{name}.{expert}"][0].shard for expert in range(layer.count)]
            shards = [replace(part, shape=(1, *part.shape), strides=(0, *part.strides)) for part in parts]
            singly = AutoEPLayer([[expert] for expert in range(layer.count)], layer.count)
            held[name] = StageShards(
                "frozen", stored.stages[f"{name}.0"], {at: {VALUE: s} for at, s in enumerate(shards)}
            )
            held[name].expert_tiling = singly.tiling([shard.shape for shard in shards])
    return held
