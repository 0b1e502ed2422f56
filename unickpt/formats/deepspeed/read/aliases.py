"""Finds the further names of tied parameters."""

from collections import defaultdict
from typing import Any

from unickpt.core.names import first_holders, is_extra_state
from unickpt.core.objects import StoredTensor
from unickpt.core.records import Record
from unickpt.core.view import View
from unickpt.formats.deepspeed.read import experts
from unickpt.formats.deepspeed.read.module_values import ModuleValues
from unickpt.formats.deepspeed.read.rank_files import RankFiles
from unickpt.formats.deepspeed.read.stage_shards import StageShards
from unickpt.frameworks.deepspeed.experts import parse_expert_name
from unickpt.transfer.samples import are_equal


def find_aliases(
    save: RankFiles, stored: ModuleValues, trained: dict[str, list[StageShards]], buffers: set[str], peek: bool
) -> dict[str, str]:
    """Each alias's parameter. Rank 0 records them by address, which confuses empty tensors.

    Shared storage shows the rest. Without `peek` no tensor data is read, and checksums alone tell a clone.
    """
    aliases = _recorded_aliases(save, stored, trained)
    values = {name: stored.values[name].get(0) for name in sorted(stored.values, key=lambda name: name not in trained)}
    places = {
        name: (value.span, value.dtype, value.shape, value.strides)
        for name, value in values.items()
        if isinstance(value, StoredTensor) and value.span.size and name not in buffers and name not in aliases
    }
    aliases |= {
        alias: name for alias, name in first_holders(places) if alias not in trained and not is_extra_state(alias)
    }
    if save.rank_models:
        aliases = _sharing_a_placeholder(save, stored, trained) | aliases
    cloned = _find_cloned_aliases(save, stored, trained, buffers)
    if save.models[0].frozen_shapes is None:  # a frozen copy would look the same, but AutoEP's routers have two names
        layers = tuple(f"{name.rsplit('.', 2)[0]}." for name in experts.autoep_layers(save))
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
