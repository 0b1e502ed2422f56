"""One rank's optimizer shard. Stages 1, 2, 3 and BF16_Optimizer come out alike, as a list of partitions."""

from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import Any

from unickpt.containers import torch_load
from unickpt.core.dtypes import FLOATS
from unickpt.core.geometry import Shape, is_contiguous
from unickpt.core.objects import Inert, StoredTensor, fields, number, walk
from unickpt.core.optimizer_state import STEP
from unickpt.core.placement import MASTER
from unickpt.errors import parsing
from unickpt.formats.deepspeed.read.folder import misnamed

WHAT = "a ZeRO shard"
OPTIMIZER_KEYS = ("loss_scaler", "dynamic_loss_scale", "overflow", "clip_grad")


@dataclass
class SavedPartition:
    """This rank's part of one flat buffer."""

    states: dict[str, StoredTensor]
    scalars: dict[str, Any]
    unusable: list[str]  # states that are not one float for each element
    group: int
    ranks: int
    paddings: list[int] | None


@dataclass
class ShardHeader:
    stage: int | None  # None for BF16_Optimizer
    partitions: list[SavedPartition]
    group_options: list[dict[str, Any]]
    optimizer_state: dict[str, Any]
    version: Any
    doubts: list[str]
    base_state: Any  # the inner optimizer's state dict

    @property
    def learning_rates(self) -> list[Any]:
        return [number(options.get("lr")) for options in self.group_options]

    @cached_property
    def facts(self) -> dict[str, Any]:
        """What all shards of one save have in common."""
        steps = [number(partition.scalars.get(STEP)) for partition in self.partitions]
        return {
            "optimizer step": steps + [number(options[STEP]) for options in self.group_options if STEP in options],
            # Only stage 3 has no weights to tell another run by. Elsewhere it may be a value of the rank's own.
            "learning rate": self.learning_rates if self.stage == 3 else None,
            "loss scale": number(fields(self.optimizer_state.get("loss_scaler")).get("cur_scale")),
            "DeepSpeed version": self.version,
        }


def split_state(state: dict[str, Any], shape: Shape) -> tuple[dict[str, StoredTensor], dict[str, Any], list[str]]:
    """Sort an optimizer's state for one tensor into element-wise states, scalars, and the unusable rest."""
    states, scalars, unusable = {}, {}, []
    for name, value in state.items():
        inside = [found for found, _ in walk(value)]
        tensors = [found for found in inside if isinstance(found, StoredTensor)]
        has_array = any(isinstance(found, Inert) and found.kind.endswith("._reconstruct") for found in inside)
        is_scalar = all(prod(tensor.shape) == 1 and tensor.shape != shape for tensor in tensors) and not has_array
        if name == STEP or is_scalar:
            scalars[name] = value
        elif isinstance(value, StoredTensor) and value.dtype in FLOATS and name != MASTER and isinstance(name, str):
            states[name] = value
        else:
            unusable.append(str(name))
    return states, scalars, unusable


def stage_of(saved: Any) -> int | None:
    return None if saved is None else int(saved.args[0] if isinstance(saved, Inert) else saved)


def without_params(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key != "params"}


class ZeroShard:
    """It is opened when first needed."""

    def __init__(self, path: str) -> None:
        self.path = path

    @cached_property
    def contents(self) -> ShardHeader:
        file = torch_load.load(self.path)
        with parsing(self.path, WHAT):
            saved = file.root["optimizer_state_dict"]
            is_stage3 = "fp32_flat_groups" in saved
            masters = saved["fp32_flat_groups" if is_stage3 else "single_partition_of_fp32_groups"]
            base = saved["optimizer_state_dict" if is_stage3 else "base_optimizer_state"]
            states, groups, options = _base_state(saved, base, len(masters))
            counts = saved["partition_count"]
            counts = list(counts) if isinstance(counts, list) else [counts] * len(masters)
            for entry in saved.get("ds_zero_partition_groups") or ():
                counts[entry["sub_group"]] = entry["partition_count"]
            paddings = saved.get("param_alignment_paddings") or [None] * len(masters)
            partitions = [_partition(*parts) for parts in zip(masters, states, groups, counts, paddings, strict=True)]
            kept = {key: saved[key] for key in OPTIMIZER_KEYS if key in saved}
            version = file.root.get("ds_version", saved.get("ds_version"))
            if not isinstance(base, list) and (foreign := foreign_entries(base)):
                partitions = [replace(partition, unusable=foreign) for partition in partitions]
            return ShardHeader(
                stage_of(saved.get("zero_stage")), partitions, options, kept, version, misnamed(file), base
            )

    def mapped_sizes(self) -> list[dict[str, int]]:
        """How many elements of each parameter the shard claims. Not to be trusted where `param_shapes` exists."""
        with parsing(self.path, WHAT):
            mappings = torch_load.load(self.path).root["optimizer_state_dict"].get("param_slice_mappings") or []
            return [{name: int(fields(address)["numel"]) for name, address in group.items()} for group in mappings]


def is_torch_form(base: Any) -> bool:
    return isinstance(base, dict) and "state" in base and "param_groups" in base


def foreign_entries(base: Any) -> list[str]:
    """What an optimizer's state dict has beside its groups and each parameter's state."""
    if not is_torch_form(base):
        return [str(key) for key in base]
    listed_ids = {member for group in base["param_groups"] for member in group["params"]}
    loose = [key for key in base["state"] if key not in listed_ids and isinstance(key, str)]
    return [*loose, *(str(key) for key, value in base.items() if key not in ("state", "param_groups") and value)]


def _base_state(
    saved: dict[str, Any], base: Any, count: int
) -> tuple[list[dict[str, Any]], list[int], list[dict[str, Any]]]:
    """Each flat buffer's state and group, and each group's options."""
    if isinstance(base, list):  # elastic_checkpoint saves no groups
        options = {STEP: saved["base_optimizer_state_step"]} if "base_optimizer_state_step" in saved else {}
        return base, list(range(len(base))), [dict(options) for _ in base]
    if not is_torch_form(base):
        return [{}] * count, list(range(count)), [{} for _ in range(count)]
    members = [(at, member) for at, group in enumerate(base["param_groups"]) for member in group["params"]]
    states = [base["state"].get(member, {}) for _, member in members]
    return states, [at for at, _ in members], [without_params(group) for group in base["param_groups"]]


def _partition(master: Any, state: dict[str, Any], group: int, ranks: int, paddings: Any) -> SavedPartition:
    if not isinstance(master, StoredTensor) or master.dtype not in FLOATS or type(ranks) is not int or ranks < 1:
        raise ValueError("a partition is no float tensor")
    states, scalars, unusable = split_state(state, master.shape)
    if not is_contiguous(master.shape, master.strides):
        raise ValueError("a partition is not contiguous")
    flat = {
        name: each for name, each in states.items() if len(each.shape) == 1 and is_contiguous(each.shape, each.strides)
    }
    states, unusable = {MASTER: master} | flat, unusable + [name for name in states if name not in flat]
    return SavedPartition(
        states, scalars, unusable, group, ranks, None if paddings is None else [int(n) for n in paddings]
    )
