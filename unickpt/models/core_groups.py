"""Megatron-Core's parameter groups. It saves no members, and finds a group again by its settings."""

from collections.abc import Iterable, Mapping
from typing import Any

from unickpt.core.geometry import Shape
from unickpt.core.objects import fingerprint
from unickpt.core.optimizer_state import STEP
from unickpt.core.training import Group
from unickpt.models.core_keys import count_stacked_dims, is_expert
from unickpt.models.schemes import EMBEDDING, HEAD, POSITIONS

FOR_EXPERTS = "is_expert_parallel"
OWN_OPTIONS = ("max_lr", "min_lr", "default_config", "is_decoupled_lr", "is_dsa_indexer", FOR_EXPERTS)
_Options = dict[str, Any]


def deduplicate_groups(groups: Iterable[_Options]) -> list[_Options]:
    """All ranks' groups, each once. One that is empty on a rank has no step there."""
    found: dict[bytes, _Options] = {}
    for group in groups:
        options = {key: value for key, value in group.items() if key != "params"}
        kept = found.setdefault(fingerprint(options | {STEP: None}), options)
        if kept.get(STEP) is None and STEP in options:
            kept[STEP] = options[STEP]
    return list(found.values())


def join_expert_groups(groups: Iterable[Group]) -> list[Group]:
    """With EP the experts have twins of the other groups. Another trainer keeps them all together."""
    joined: list[Group] = []
    for group in sorted(groups, key=lambda group: bool(group.options.get(FOR_EXPERTS))):
        settings = fingerprint(group.options | {FOR_EXPERTS: False})
        twins = [each for each in joined if group.options.get(FOR_EXPERTS) and fingerprint(each.options) == settings]
        if twins:
            twins[0].names.extend(group.names)
        else:
            joined.append(Group(group.options, list(group.names)))
    return joined


def with_members(groups: list[_Options], shapes: Mapping[str, Shape], args: Mapping[str, Any]) -> list[Group] | None:
    """By the rules of its stock optimizer. None if these are not the groups that they give."""
    if len(groups) == 1:
        return [Group(groups[0], list(shapes))]
    result = [Group(options, []) for options in groups]
    traits = [_traits(options, args) for options in groups]
    has_experts, is_decoupled = (any(each[at] for each in traits) for at in (1, 2))
    for key, shape in shapes.items():
        ends = (EMBEDDING, HEAD, POSITIONS) if args.get("use_mup") else (EMBEDDING, HEAD)
        wanted = _decay(key, shape, args), has_experts and is_expert(key), is_decoupled and key in ends
        if traits.count(wanted) != 1:
            return None
        result[traits.index(wanted)].names.append(key)
    return result if all(group.names for group in result) else None


def _traits(options: _Options, args: Mapping[str, Any]) -> tuple[float, bool, bool]:
    has_own_rate = options.get("default_config") is False and options.get("max_lr") == args.get("decoupled_lr")
    return options.get("wd_mult", 1.0), bool(options.get(FOR_EXPERTS)), options.get("is_decoupled_lr") or has_own_rate


def _decay(key: str, shape: Shape, args: Mapping[str, Any]) -> float:
    if args.get("rmsnorm_weight_decay_mult") is not None and key.endswith(("norm.weight", "norm_weight")):
        return float(args["rmsnorm_weight_decay_mult"])
    if args.get("apply_wd_to_qk_layernorm") and ("q_layernorm." in key or "k_layernorm." in key):
        return 1.0
    return 0.0 if len(shape) - count_stacked_dims(key) == 1 or key.endswith(".bias") else 1.0
