"""The optimizer's entry in the common state: its groups, its step and its loss scale."""

from typing import Any, NamedTuple

import numpy as np

from unickpt.core.index import Index
from unickpt.core.objects import Global, StoredTensor, fields, walk
from unickpt.core.optimizer_state import STEP
from unickpt.core.training import Group
from unickpt.errors import SALVAGE, UnsupportedCheckpointError, listed
from unickpt.frameworks.megatron.core_groups import FOR_EXPERTS, distinct
from unickpt.frameworks.megatron.dist_checkpoint import FULLY_RESHARDABLE, SHARDING_TYPE
from unickpt.frameworks.megatron.module_order import is_expert

_ADAM = {"exp_avg", "exp_avg_sq"}
_DEFAULTS = {"wd_mult": 1.0, "lr_mult": 1.0, "is_decoupled_lr": False, "default_config": True, "bias_correction": True}


class Entry(NamedTuple):
    """`rates` are the flags by whose values the job finds its groups."""

    value: dict[Any, Any]
    has_expert_optimizer: bool
    rates: dict[str, float]


def optimizer_entry(index: Index, scheduler: dict[str, Any], ep: int | None) -> Entry:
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
    chain = [_marked(groups, False), *[_marked(for_experts, True)] * is_chained]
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


def _marked(groups: list[Group], for_experts: bool) -> list[dict[str, Any]]:
    return distinct(group.options | {FOR_EXPERTS: for_experts} for group in groups)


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
