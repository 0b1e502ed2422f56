"""All that Megatron-Core's loader wants beside tensors, and the flags without which it would refuse them."""

import re
from dataclasses import replace
from typing import Any

import numpy as np

from unickpt.core import limits
from unickpt.core.index import Index
from unickpt.core.objects import Inert, StoredTensor, as_count, fields, number
from unickpt.core.report import Item
from unickpt.core.training import SHARDING_INFO
from unickpt.errors import UnsupportedCheckpointError, UsageError, listed
from unickpt.formats.megatron_core.version import OWN_ITEM, VERSION
from unickpt.formats.megatron_core.write.optimizer import is_plain, optimizer_entry
from unickpt.frameworks.megatron import dist_checkpoint as core
from unickpt.frameworks.megatron.args import list_decay_flags
from unickpt.frameworks.megatron.dist_checkpoint import CoreInfo
from unickpt.frameworks.megatron.flags import format_flag
from unickpt.frameworks.megatron.module_order import is_expert
from unickpt.frameworks.megatron.training import is_own_entry, scheduler_state

_CONTENT = {
    "distrib_optim_sharding_type": core.FULLY_RESHARDABLE,
    "distrib_optim_fully_reshardable_mem_efficient": False,
    "chained_optim_avoid_prefix": True,
}
_OPERATIONS = "num_floating_point_operations_so_far"
_SHARED_RNG = re.compile(r"rng_state/shard_([0-9]+)\.([0-9]+)_([0-9]+)\.([0-9]+)")


class CommonState:
    """`common` goes in common.pt, and `items` in the DCP."""

    def __init__(self, index: Index, ep: int | None, aliases: dict[str, str]) -> None:
        self._index, self._client = index, dict(index.training.client_state)
        self._args = fields(self._client.get("args"))
        self.has_optimizer = bool(index.state_names)
        self.notes: list[str] = []
        self._scheduler = self._client.get("opt_param_scheduler") or index.training.scheduler
        self._has_experts = any(map(is_expert, index.tensors))
        self.items = {key: value for key, value in self._client.items() if "/shard_" in str(key)} | self._rng_items()
        rest = {key: value for key, value in self._client.items() if key not in self.items and key != "train_state"}
        self.common = {key: value for key, value in rest.items() if is_own_entry(key) or is_plain(value)}
        self.items[OWN_ITEM] = [self._own_item({key: value for key, value in rest.items() if key not in self.common})]
        if aliases:  # they share their bytes here, but not in a copy
            self.items[OWN_ITEM][0]["aliases"] = aliases
        self.common["content_metadata"] = {"singleton_local_shards": False} | fields(rest.get("content_metadata"))
        self.common["content_metadata"] |= _CONTENT
        self.common.setdefault("checkpoint_version", 3.0)
        self.common.pop("optimizer", None)
        if ep not in (None, 1) and not self._has_experts:
            raise UsageError(f"{index.path}: has no experts, so --ep does not apply.")
        self.flags = ["--ckpt-format torch_dist"]
        if self.has_optimizer:
            self._add_optimizer(ep)
        else:
            self.flags.append("--no-load-optim" if index.progress.step and self._scheduler_is_own else "--finetune")
            if index.progress.step and self._scheduler_is_own:
                self.notes.append(
                    "Without the optimizer Megatron loads no scheduler either, so its warm-up begins anew."
                )
        if isinstance(args := self._client.get("args"), Inert):
            self.common["args"] = replace(args, state=self._portable_args())

    def _own_item(self, client: dict[Any, Any]) -> dict[str, Any]:
        """What Megatron-Core has no place for, and a way back from it needs."""
        own: dict[str, Any] = {"version": VERSION, "client": client}
        if vocab_size := self._index.vocab_size:
            own["engine"] = {SHARDING_INFO: {"original_vocab_size": vocab_size}}
        if self.has_optimizer and self._index.progress.loss_scale not in (None, 1):
            own["optimizer_state"] = dict(self._index.training.optimizer_state)
        return own

    @property
    def holds(self) -> set[Item]:
        with_optimizer: set[Item] = {"optimizer step", "schedule", "loss scale"} if self.has_optimizer else set()
        return with_optimizer | {"step", "samples", "vocabulary size", "client state", "extra state"}

    @property
    def _scheduler_is_own(self) -> bool:
        """Or else a placeholder from a translation, or one that counts tokens."""
        scheduler = fields(self._scheduler)
        return "start_wd" in scheduler and not any(map(scheduler.get, ("lr_decay_tokens", "lr_warmup_tokens")))

    def _add_optimizer(self, ep: int | None) -> None:
        entry, chained, rates = optimizer_entry(self._index, fields(self._scheduler), ep)
        self.common["optimizer"] = entry
        self.flags += ["--use-distributed-optimizer", *(format_flag(flag, rate) for flag, rate in rates.items())]
        counts = {"consumed_train_samples": self._index.progress.samples or 0}
        placeholder = scheduler_state(None, self._index.training.groups, counts, None)  # the loader insists on one
        self.common["opt_param_scheduler"] = self._scheduler or placeholder
        if not self._scheduler_is_own:
            self.flags += ["--override-opt-param-scheduler", *list_decay_flags(self._index)]
        if rates and not self._scheduler_is_own:
            self.notes.append(
                "Megatron finds its groups by --lr and --min-lr, so keep those below, and add the flags of your "
                "warm-up and decay."
            )
        if self._has_experts:
            own = "above 1, or an expert TP other than TP" if chained else "of 1, and an expert TP equal to TP"
            self.notes.append(
                f"It loads with an EP {own}. Megatron's loader wants other groups otherwise: convert with --ep "
                f"{1 if chained else 2}."
            )
        if self._args.get("overlap_param_gather_with_optimizer_step"):
            self.notes.append("Leave out --overlap-param-gather-with-optimizer-step, which torch_dist does not allow.")
        if frozen := [tensor.name for tensor in self._index.model.with_role("frozen")]:
            self.notes.append(f"It has no optimizer state for {listed(frozen, 3)}, so the job has to freeze these too.")

    def _rng_items(self) -> dict[str, Any]:
        """Since 0.21 each DP rank asks for a state of its own, where earlier they shared one."""
        items: dict[str, Any] = {}
        for key, value in self._client.items():
            if match := _SHARED_RNG.fullmatch(str(key)):
                stage, rank, pp, tp = map(int, match.groups())
                dp = (self._args.get("world_size") or 0) // (pp * tp)
                limits.check(self._index.path, "the world size in its arguments", dp * pp * tp, limits.RANKS)
                items |= {core.object_key("rng_state", (stage, rank, at), (pp, tp, dp)): value for at in range(dp)}
        return items

    def _portable_args(self) -> dict[str, Any]:
        args = {key: value for key, value in self._args.items() if is_plain(value)}
        if lost := [key for key in self._args if key not in args]:
            self.notes.append(f"Arguments that only one release can unpickle are left out of `args`: {listed(lost)}.")
        if not self._index.detail(CoreInfo):
            # Megatron compares the first, and its default does not depend on the kind of positions.
            args |= {"add_position_embedding": True, "use_distributed_optimizer": True}
        has_rng = any(key.startswith("rng_state/") for key in self.items)
        return args | {"ckpt_format": "torch_dist", "no_save_optim": not self.has_optimizer, "no_save_rng": not has_rng}

    def train_state(self, is_release: bool) -> dict[str, Any]:
        """Without this file, 0.21 takes the counts from `args`, where its own saves have none."""
        saved = fields(self._client.get("train_state"))
        counts = {"step": self._index.progress.step} | {key: self._args.get(key) or 0 for key in core.COUNTERS}
        if None in map(as_count, counts.values()):
            raise UnsupportedCheckpointError(f"{self._index.path}: its counts of samples are no numbers.")
        made = {key: StoredTensor.of(np.int64(count)) for key, count in counts.items()}
        operations = StoredTensor.of(np.float64(number(self._client.get(_OPERATIONS)) or 0))
        made[_OPERATIONS.removeprefix("num_")] = operations
        return made | saved | {"release": StoredTensor.of(np.bool_(is_release))}
