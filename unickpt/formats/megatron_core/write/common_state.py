"""All that Megatron-Core's loader wants beside tensors, and the flags without which it would refuse them."""

import re
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from unickpt.core import limits
from unickpt.core.index import Index
from unickpt.core.objects import Global, Inert, StoredTensor, as_count, fields, number, walk
from unickpt.core.optimizer_state import STEP
from unickpt.core.report import Item, Omission
from unickpt.core.training import SHARDING_INFO, Group
from unickpt.errors import SALVAGE, UnsupportedCheckpointError, UsageError, listed
from unickpt.formats.megatron_core.version import OWN_ITEM, VERSION
from unickpt.frameworks.megatron import dist_checkpoint as core
from unickpt.frameworks.megatron.args import get_megatron, list_decay_flags
from unickpt.frameworks.megatron.dist_checkpoint import FULLY_RESHARDABLE, SHARDING_TYPE, CoreInfo
from unickpt.frameworks.megatron.run_config import SETTINGS_FILES, update_run_config
from unickpt.models.core_groups import FOR_EXPERTS, deduplicate_groups
from unickpt.models.core_keys import is_expert
from unickpt.models.flags import format_flag
from unickpt.models.megatron_training import is_own_entry, make_scheduler_state

_ADAM = {"exp_avg", "exp_avg_sq"}
_DEFAULTS = {"wd_mult": 1.0, "lr_mult": 1.0, "is_decoupled_lr": False, "default_config": True, "bias_correction": True}
_CONTENT = {
    "distrib_optim_sharding_type": core.FULLY_RESHARDABLE,
    "distrib_optim_fully_reshardable_mem_efficient": False,
    "chained_optim_avoid_prefix": True,
}
_OPERATIONS = "num_floating_point_operations_so_far"
_SHARED_RNG = re.compile(r"rng_state/shard_([0-9]+)\.([0-9]+)_([0-9]+)\.([0-9]+)")


class Entry(NamedTuple):
    """`rates` are the flags by whose values the job finds its groups."""

    value: dict[Any, Any]
    has_expert_optimizer: bool
    rates: dict[str, float]


def plan_optimizer_entry(index: Index, scheduler: dict[str, Any], ep: int | None) -> Entry:
    """A job with one optimizer wants its state as it is, and a job with several wants exactly one for each."""
    trained = index.model.with_role("trained")
    if odd := [tensor.name for tensor in trained if tensor.states.keys() != {tensor.weight_state, *_ADAM}]:
        states = listed(list(index.tensors[odd[0]].states))
        raise _refusal(index, f"{odd[0]} has the states {states}, and only Adam's are written for it")
    if len(steps := sorted(set(index.steps.values()))) != 1:
        raise _refusal(index, f"it counts one step for all parameters, and these have {listed(steps) or 'none'}")
    saved = index.training.groups
    rates = {key: scheduler[key] for key in ("max_lr", "min_lr") if key in scheduler}
    groups = [Group(_DEFAULTS | rates | _settings(group) | {STEP: steps[0]}, group.names) for group in saved]
    was_chained = any(group.options.get(FOR_EXPERTS) for group in saved)
    is_chained = any(map(is_expert, index.tensors)) and (was_chained if ep is None else ep > 1)
    for_experts = [group for group in groups if any(map(is_expert, group.names)) or not group.names]
    if was_chained:
        for_experts = [group for group in groups if group.options.get(FOR_EXPERTS)]
    chain = [_mark_groups(groups, False), *([_mark_groups(for_experts, True)] if is_chained else [])]
    entries = [{"optimizer": {"param_groups": own}, SHARDING_TYPE: FULLY_RESHARDABLE} | _scaler(index) for own in chain]
    first = next((group.options for group in groups if group.options["default_config"]), groups[0].options)
    flags = {flag: first[key] for flag, key in (("lr", "max_lr"), ("min-lr", "min_lr")) if first.get(key) is not None}
    return Entry(dict(enumerate(entries)) if entries[1:] else entries[0], is_chained, flags)


def _refusal(index: Index, cause: str) -> UnsupportedCheckpointError:
    return UnsupportedCheckpointError(
        f"{index.path}: its optimizer cannot be written for Megatron-Core: {cause}. {SALVAGE} takes the weights."
    )


def _settings(group: Group) -> dict[str, Any]:
    """CPU offload notes its optimizers' classes in every group. Megatron does not unpickle them, nor need to."""
    return {key: value for key, value in group.options.items() if key not in ("name", "moe") and is_plain(value)}


def is_plain(value: Any) -> bool:
    """Whether every release unpickles it. Each has enums of its own."""
    names = (found for found, _ in walk(value) if isinstance(found, Global))
    return all(name.module == "torch" for name in names)


def _mark_groups(groups: list[Group], for_experts: bool) -> list[dict[str, Any]]:
    return deduplicate_groups(group.options | {FOR_EXPERTS: for_experts} for group in groups)


def _scaler(index: Index) -> dict[str, Any]:
    if own := fields(index.training.client_state.get("optimizer")).get("grad_scaler"):
        return {"grad_scaler": own}
    if (scale := index.progress.loss_scale) is None or (scale == 1 and index.origin.precision != "float16"):
        return {}
    state = {
        "scale": StoredTensor.of(np.array([scale], np.float32)),
        "growth_tracker": index.training.steps_since_rescaling,
        "hysteresis_tracker": index.training.loss_scaler.get("cur_hysteresis", 1),
    }
    return {"grad_scaler": state}


class CommonState:
    """`common` goes in common.pt, and `items` in the DCP."""

    def __init__(self, index: Index, ep: int | None, aliases: dict[str, str]) -> None:
        self._index, self._client = index, dict(index.training.client_state)
        self._args = fields(self._client.get("args"))
        self.has_optimizer = bool(index.state_names)
        self.notes: list[str] = []
        self.omissions: list[Omission] = []
        self._is_reshardable = True
        self._limits: list[str] = []  # the notes that are about this format of the optimizer
        self._scheduler = self._client.get("opt_param_scheduler") or index.training.scheduler
        self._has_experts = any(map(is_expert, index.tensors))
        self.items = {key: value for key, value in self._client.items() if "/shard_" in str(key)} | self._rng_items()
        apart = {*self.items, "train_state", *SETTINGS_FILES}
        rest = {key: value for key, value in self._client.items() if key not in apart}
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
                    "Without the optimizer Megatron loads no scheduler either, so its warm-up begins again."
                )
        if isinstance(args := self._client.get("args"), Inert):
            self.common["args"] = replace(args, state=self._portable_args())

    def take_format_of(self, path: str, common: dict[Any, Any]) -> None:
        """That of another save's optimizer, which holds only for the job that made it."""
        self.common |= {key: common[key] for key in ("optimizer", "content_metadata", "checkpoint_version")}
        self.notes = [note for note in self.notes if note not in self._limits]
        self.notes.append(f"It is for the job that saved {path}, with the same TP, PP, EP, layers and buckets.")
        self._is_reshardable = False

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
        entry, chained, rates = plan_optimizer_entry(self._index, fields(self._scheduler), ep)
        self.common["optimizer"] = entry
        self.flags += ["--use-distributed-optimizer", *(format_flag(flag, rate) for flag, rate in rates.items())]
        counts = {"consumed_train_samples": self._index.progress.samples or 0}
        placeholder = make_scheduler_state(None, self._index.training.groups, counts, None)  # the loader insists on one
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
            self._limits.append(
                f"It loads with an EP {own}. Megatron's loader wants other groups otherwise: convert with --ep "
                f"{1 if chained else 2}."
            )
        if (job := get_megatron(self._index)) and job.args.get("use_precision_aware_optimizer"):
            self._limits.append(
                "Megatron does not load this format into a precision-aware optimizer that keeps remainders. For such "
                "a job convert with --like, or launch it through `python -m unickpt.run`."
            )
        self.notes += self._limits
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
                items |= {core.make_object_key("rng_state", (stage, rank, at), (pp, tp, dp)): value for at in range(dp)}
        return items

    def _portable_args(self) -> dict[str, Any]:
        args = {key: value for key, value in self._args.items() if is_plain(value)}
        if lost := [key for key in self._args if key not in args]:
            self.notes.append(f"Arguments that only one release can unpickle are left out of `args`: {listed(lost)}.")
        if not self._index.detail(CoreInfo):
            # Megatron compares the first, and its default does not depend on the kind of positions.
            args |= {"add_position_embedding": True, "use_distributed_optimizer": True}
        saves = {"no_save_optim": not self.has_optimizer, "no_save_rng": not self._has_rng}
        return args | {"ckpt_format": "torch_dist"} | saves

    @property
    def _has_rng(self) -> bool:
        return any(key.startswith("rng_state/") for key in self.items)

    def list_settings_files(self) -> dict[str, str]:
        """Megatron-Bridge has no `args`, and asks run_config.yaml what the folder holds."""
        texts = {name: text for name in SETTINGS_FILES if isinstance(text := self._client.get(name), str)}
        if core.RUN_CONFIG in texts:
            saves = {"save_optim": self.has_optimizer, "save_rng": self._has_rng, "ckpt_format": "torch_dist"}
            saves |= {"dist_ckpt_optim_fully_reshardable": self._is_reshardable, "fully_parallel_save": True}
            texts[core.RUN_CONFIG] = update_run_config(texts[core.RUN_CONFIG], {"checkpoint": saves})
        return texts

    def train_state(self, is_release: bool) -> dict[str, Any]:
        """Without this file, 0.21 takes the counts from `args`, where its own saves have none."""
        saved = fields(self._client.get("train_state"))
        counts = {"step": self._index.progress.step} | {key: self._args.get(key) or 0 for key in core.COUNTERS}
        counts[core.COUNTERS[0]] = counts[core.COUNTERS[0]] or self._index.progress.samples or 0
        if None in map(as_count, counts.values()):
            raise UnsupportedCheckpointError(f"{self._index.path}: its counts of samples are no numbers.")
        made = {key: StoredTensor.of(np.int64(count)) for key, count in counts.items()}
        operations = StoredTensor.of(np.float64(number(self._client.get(_OPERATIONS)) or 0))
        made[_OPERATIONS.removeprefix("num_")] = operations
        made |= {f"do_{phase}": StoredTensor.of(np.bool_(False)) for phase in ("train", "valid", "test")}  # Bridge's
        return made | saved | {"release": StoredTensor.of(np.bool_(is_release))}
