"""Each target stage's parameter groups, in the order in which the job is going to list them."""

from collections import defaultdict
from itertools import filterfalse, groupby, pairwise
from math import prod
from typing import Any

from unickpt.core.index import Index
from unickpt.core.objects import fingerprint
from unickpt.core.training import Group, Training
from unickpt.errors import UsageError, cannot_reshape, listed
from unickpt.formats.deepspeed.write.stages import Stages
from unickpt.formats.deepspeed.write.target import ZeroTarget
from unickpt.frameworks.deepspeed.experts import count_experts, get_group_ep_size, parse_expert_name
from unickpt.frameworks.deepspeed.group_order import sort_in_job_order
from unickpt.frameworks.deepspeed.info import is_pipeline
from unickpt.frameworks.deepspeed.names import parse_layer, parse_tied_module

_LARGEST_EXPERT_GROUP = 178_956_971  # elements; DeepSpeed's helper starts another group past this


def is_expert_group(group: Group) -> bool:
    return parse_expert_name(group.names[0]) is not None


def get_ep(index: Index, group: Group) -> int:
    return (get_group_ep_size(group.options) or index.layout.ep) if is_expert_group(group) else 1


def plan_stage_groups(index: Index, target: ZeroTarget, stages: Stages) -> list[list[Group]]:
    """Each stage's groups. One of experts lists EP rank 0's, whose global numbers are every rank's local ones."""
    counts = count_experts(list(index.tensors))
    saved = [
        [_as_listed(index, group, counts) for group in groups if group.names] for groups in index.training.stage_groups
    ]
    if not all("lr" in group.options for groups in saved for group in groups) and not target.elastic:
        raise cannot_reshape(
            index.path, "it lacks the groups' hyperparameters, which only elastic_checkpoint can do without"
        )
    if counts:
        return [_with_experts(index, target, saved[0], counts)]
    if not is_pipeline(index) or (target.layout.pp == index.layout.pp and not target.wanted.pp_cuts):
        return saved
    result = _recut(index, saved, stages)
    if empty := [stage for stage, groups in enumerate(result) if not groups]:
        raise UsageError(f"With these cuts, stage {listed(empty)} has nothing to train, which DeepSpeed cannot run.")
    return result


def _as_listed(index: Index, group: Group, counts: dict[str, int]) -> Group:
    ep, names = get_ep(index, group), group.names
    if ep > 1:
        names = [name for name in names if (parsed := parse_expert_name(name)) and parsed[1] < counts[parsed[0]] // ep]
    return Group(group.options, sort_in_job_order(index, names, index.layout.dp // ep))


def _recut(index: Index, saved: list[list[Group]], stages: Stages) -> list[list[Group]]:
    """A PipelineModule lists its tied modules first, then its layers. The job's groups have to follow that."""
    kinds = _kinds_of_groups(index, saved)
    places = {(at, n): i for at, groups in enumerate(saved) for group in groups for i, n in enumerate(group.names)}
    result: list[list[Group]] = [[] for _ in range(stages.count)]
    for group in Training(stage_groups=saved).groups:
        held = defaultdict(list)
        for name in group.names:
            for stage in stages.holding(name):
                held[stage].append(name)
        for stage, names in held.items():
            tied = _tied_in_order(index, list(filter(parse_tied_module, names)), stage, stages, places)
            result[stage].append(Group(group.options, [*tied, *filterfalse(parse_tied_module, names)]))
    for stage, groups in enumerate(result):
        for first, second in pairwise(fingerprint(group.options) for group in groups):
            if not any(first in kind and second in kind[kind.index(first) :] for kind in kinds):
                raise cannot_reshape(index.path, f"no stage shows in which order the groups of stage {stage} come")
    return result


def _kinds_of_groups(index: Index, saved: list[list[Group]]) -> list[list[bytes]]:
    """What tells each stage's groups apart. Raises if they cannot be followed to other stages."""
    for group in (group for groups in saved for group in groups):
        layers = [-1 if parse_tied_module(name) else parse_layer(name) or 0 for name in group.names]
        if layers != sorted(layers):
            raise cannot_reshape(
                index.path, f"the group of {group.names[0]} does not list its parameters layer by layer"
            )
    kinds = [[fingerprint(group.options) for group in groups] for groups in saved]
    if any(len(set(kind)) < len(kind) for kind in kinds) and any(kind != kinds[0] for kind in kinds):
        raise cannot_reshape(index.path, "its stages have different groups, some with the same settings")
    return kinds


def _tied_in_order(
    index: Index, names: list[str], stage: int, stages: Stages, places: dict[tuple[int, str], int]
) -> list[str]:
    """A stage lists its tied modules as it first uses them. `names` are in the whole pipeline's order of first use."""
    if stage == 0:
        return names
    uses = {name: stages.first_use[parse_tied_module(name) or "", stage] for name in names}
    names = sorted(names, key=lambda name: (uses[name].first, places.get((uses[name].saved_stage or 0, name), 0)))
    for one, other in pairwise(names):
        is_shown = uses[one] == uses[other] and uses[one].saved_stage is not None
        if parse_tied_module(one) != parse_tied_module(other) and uses[one].last >= uses[other].first and not is_shown:
            raise cannot_reshape(index.path, f"no file tells in which order stage {stage} first uses {one} and {other}")
    return names


def _with_experts(index: Index, target: ZeroTarget, saved: list[Group], counts: dict[str, int]) -> list[Group]:
    sizes = {get_ep(index, group) for group in saved if is_expert_group(group)}
    for ep in sizes if target.wanted.ep is None else {target.layout.ep}:
        check_ep(ep, target, counts)
    if target.wanted.ep is None or sizes <= {target.layout.ep}:
        return saved
    if len(sizes) > 1:
        raise cannot_reshape(index.path, "its layers have different EP sizes")
    result = []
    for _, run in groupby(saved, lambda group: fingerprint(group.options) if is_expert_group(group) else id(group)):
        groups = list(run)
        if not is_expert_group(groups[0]):
            result += groups
            continue
        names = [name for group in groups for name in group.names]
        if _expert_groups(index, names, counts, min(sizes)) != [group.names for group in groups]:
            raise cannot_reshape(
                index.path, "its experts are not grouped as split_params_into_different_moe_groups does it"
            )
        options: dict[str, Any] = groups[0].options
        options = options | {"name": f"ep_size_{target.layout.ep}"} if get_group_ep_size(options) else options
        result += [Group(options, chunk) for chunk in _expert_groups(index, names, counts, target.layout.ep)]
    return result


def check_ep(ep: int, target: ZeroTarget, counts: dict[str, int]) -> None:
    fitting = [
        n for n in range(1, target.layout.dp + 1) if not any(c % n for c in (target.layout.dp, *counts.values()))
    ]
    if ep not in fitting:
        experts = listed(sorted(set(counts.values())))
        raise UsageError(
            f"EP{ep} does not divide both DP{target.layout.dp} and {experts} experts. --ep can be "
            f"{listed(fitting, 20)}."
        )


def _expert_groups(index: Index, names: list[str], counts: dict[str, int], ep: int) -> list[list[str]]:
    """What one rank lists at this EP, given what one listed before."""
    keys: dict[str, list[str]] = {}
    for prefix, expert, rest in filter(None, map(parse_expert_name, names)):
        if expert == 0:
            keys.setdefault(prefix, []).append(rest)
    groups: list[list[str]] = [[]]
    size = 0
    for name in (f"{prefix}{e}{rest}" for prefix in keys for e in range(counts[prefix] // ep) for rest in keys[prefix]):
        if name not in index.tensors or index.tensors[name].role != "trained":
            raise cannot_reshape(index.path, f"{name} is not trained, unlike the same parameter of other experts")
        numel = prod(index.tensors[name].shape)
        if groups[-1] and size + numel > _LARGEST_EXPERT_GROUP:
            groups.append([])
            size = 0
        groups[-1].append(name)
        size += numel
    return groups
