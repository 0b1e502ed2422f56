"""One rank's optimizer shard. Stages 1, 2, 3 and BF16_Optimizer come out alike, as a list of partitions."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from unickpt.containers import torch_load
from unickpt.core.checks import Lazy
from unickpt.core.dtypes import FLOATS
from unickpt.core.geometry import is_contiguous
from unickpt.core.objects import Inert, StoredTensor, fields, number
from unickpt.core.optimizer_state import STEP, classify, is_torch_form, list_foreign_entries, without_params
from unickpt.core.placement import MASTER
from unickpt.errors import blaming, parsing
from unickpt.frameworks.deepspeed.engine_state import OPTIMIZER_KEYS
from unickpt.frameworks.deepspeed.names import check_inner_name

WHAT = "a ZeRO shard"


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
    """All that a shard holds beside its tensors' bytes."""

    stage: int | None  # None for BF16_Optimizer
    partitions: list[SavedPartition]
    group_options: list[dict[str, Any]]
    optimizer_state: dict[str, Any]
    version: Any
    suspects: list[str]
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


def read_zero_stage(saved: Any) -> int | None:
    return None if saved is None else int(saved.args[0] if isinstance(saved, Inert) else saved)


class ZeroShard(Lazy[ShardHeader]):
    """One rank's optimizer file."""

    def __init__(self, path: str) -> None:
        self.path = path

    @property
    def header(self) -> ShardHeader:
        return self.get()

    def parse(self) -> ShardHeader:
        with blaming(self.path):
            file = torch_load.load(self.path)
        with blaming(self.path), parsing(self.path, WHAT):
            saved = file.root["optimizer_state_dict"]
            is_stage3 = "fp32_flat_groups" in saved
            self.swap_in(saved)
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
            if not isinstance(base, list) and (foreign := list_foreign_entries(base)):
                partitions = [replace(partition, unusable=foreign) for partition in partitions]
            return ShardHeader(
                stage=read_zero_stage(saved.get("zero_stage")),
                partitions=partitions,
                group_options=options,
                optimizer_state=kept,
                version=version,
                suspects=check_inner_name(file),
                base_state=base,
            )

    def swap_in(self, saved: dict[str, Any]) -> None:
        """Puts in the tensors that the file only names."""

    def mapped_sizes(self) -> list[dict[str, int]]:
        """How many elements of each parameter the shard claims. Not to be trusted where `param_shapes` exists."""
        with blaming(self.path), parsing(self.path, WHAT):
            mappings = torch_load.load(self.path).root["optimizer_state_dict"].get("param_slice_mappings") or []
            return [{name: int(fields(address)["numel"]) for name, address in group.items()} for group in mappings]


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
        raise ValueError("a partition is not a float tensor")
    if not is_contiguous(master.shape, master.strides):
        raise ValueError("a partition is not contiguous")
    states, scalars, unusable = classify(state, master.shape, is_partition=True)
    states = {MASTER: master} | states
    return SavedPartition(
        states, scalars, unusable, group, ranks, None if paddings is None else [int(n) for n in paddings]
    )
