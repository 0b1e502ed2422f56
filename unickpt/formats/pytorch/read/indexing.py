"""Sorts a nested state dict into the model, its optimizer and the trainer's own state."""

from collections import Counter
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any

from unickpt.containers.rebuild import quantised_error, tensor_class
from unickpt.core import limits
from unickpt.core.builder import IndexBuilder
from unickpt.core.dtypes import FLOATS
from unickpt.core.index import Framework, Index
from unickpt.core.layout import Layout
from unickpt.core.names import is_extra_state, is_parameter_name
from unickpt.core.objects import Inert, StoredTensor, number
from unickpt.core.optimizer_state import STEP, classify, not_element_wise
from unickpt.core.placement import MASTER, VALUE, Placement
from unickpt.core.tensor import Role, Tensor
from unickpt.core.training import Group, RankState
from unickpt.core.view import View
from unickpt.errors import SALVAGE, Malformed, UnsupportedCheckpointError, interpreting, listed, parsing
from unickpt.formats.options import ReadOptions
from unickpt.formats.pytorch.dcp_info import DcpInfo, DcpItem, ExtraStatePart
from unickpt.formats.pytorch.names import TRAINING_STATE
from unickpt.formats.pytorch.read import adapters, exports, optimizers, steps
from unickpt.formats.pytorch.read.model_entries import ModelEntries, find_model
from unickpt.formats.pytorch.read.optimizers import Optimizer
from unickpt.formats.pytorch.read.state_dict import StateDict
from unickpt.formats.pytorch.read.ties import join_ties
from unickpt.formats.pytorch.tree import Path, dotted, is_sharded, is_tensor, leaves, nested, without_views
from unickpt.frameworks.deepspeed.engine_state import rank_state
from unickpt.frameworks.megatron.dist_checkpoint import MASTERS
from unickpt.transforms.placing import apply_rules


def build_index(path: str, saved: StateDict, options: ReadOptions) -> Index:
    """The index of a nested state dict, as the last step of every reader here."""
    index = IndexBuilder(path, saved.format, Framework.PYTORCH, saved.producer, Layout(dp=saved.ranks, zero_stage=None))
    index.files, index.checks, index.doubts, index.obstacles = saved.files, saved.checks, saved.doubts, saved.obstacles
    with interpreting(path, "a state dict"):
        tree = dict(saved.tree)
        own = tree.pop(TRAINING_STATE, {})
        model = _sort_entries(index, dict(leaves(tree, path)), saved, own, options.weights_only)
        items = {} if options.weights_only else _mark_extra_state(index, saved.dcp_items, model)
    sizes: Counter[str] = Counter()
    for tensor in index.tensors.values():
        sizes[tensor.dtype] += tensor.weight.numel * (tensor.dtype in FLOATS)
    index.precision = max(sizes, key=sizes.__getitem__, default="float32")
    with parsing(path, "an export"):
        exports.restore(index, without_views(own))
    index.warnings += options.judge_unsafe(saved.left_out)
    built = index.freeze(*[DcpInfo(items, saved.side_files)] * bool(items))
    return apply_rules(built.with_issues(steps.compare_files(built, saved)), options.rules)


def _sort_entries(
    index: IndexBuilder, entries: dict[Path, Any], saved: StateDict, own: Any, bare: bool
) -> ModelEntries:
    """`own` is what an export recorded."""
    found = optimizers.find_entries(entries)
    candidates = {at: value for at, value in entries.items() if at[0] not in saved.not_model}
    optimized = optimizers.candidate_names(found)
    model = find_model(_without(candidates, {entry.path for each in found.values() for entry in each}), optimized)
    limits.check(index.path, "the number of its tensors", len(model.paths), limits.TENSORS)
    values = {name: entries[at] for name, at in model.paths.items()}
    index.job_names = adapters.parameter_names(values, optimized)
    optimizer = optimizers.read_optimizers(found, values, index.job_names)
    stepped = {key: [entry for entry in each if entry.section == "state"] for key, each in found.items()}
    index.lost = adapters.unsaved(optimizers.candidate_names(stepped), values, index.job_names)
    _report(index, model, optimizer, bare)
    _add_model(index, values, optimizer, own.get("roles", {}), bare)
    if not index.tensors and not index.extra_state and not index.obstacles:
        raise UnsupportedCheckpointError(f"{index.path}: holds no model's tensors. Give the checkpoint of a model.")
    aliases = saved.aliases | {str(alias): str(name) for alias, name in own.get("aliases", {}).items()}
    join_ties(index, aliases, has_optimizer=bool(optimizer.names) and "aliases" not in own)

    rest = _without(entries, {*model.paths.values(), *optimizer.paths})
    sharded = {at: value for at, value in rest.items() if is_sharded(value)}
    _add_strays(index, {} if bare else sharded)
    _add_training_state(index, _without(rest, set(sharded)), saved, own)
    _add_groups(index, optimizer)
    return model


def _add_groups(index: IndexBuilder, optimizer: Optimizer) -> None:
    index.optimizer = "torch.optim" if optimizer.states or optimizer.groups else ""
    trained = {tensor.name for tensor in index.with_role("trained")}
    groups = [Group(without_views(each.options), [n for n in each.names if n in trained]) for each in optimizer.groups]
    index.stage_groups = [groups]


def _without(entries: dict[Path, Any], paths: set[Path]) -> dict[Path, Any]:
    return {path: value for path, value in entries.items() if path not in paths}


def _report(index: IndexBuilder, model: ModelEntries, optimizer: Optimizer, weights_only: bool) -> None:
    """What is not read as the user may expect."""
    if model.others:
        index.warnings.append(
            f"{index.path}: holds several sets of weights. The model is taken from {model.key}; exports of the "
            f"weights leave out {listed(model.others)}."
        )
    if index.lost:
        index.warnings.append(f"{index.path}: the run trained {listed(index.lost, 3)}, but did not save the weights.")
    if flat := [name for name in model.paths if name.rpartition(".")[2] in ("_flat_param", "flat_param")]:
        index.obstacles.append(
            UnsupportedCheckpointError(
                f"{index.path}: holds FSDP's flat parameters ({listed(flat, 3)}), without the names and shapes of "
                "what is in them. Save with SHARDED_STATE_DICT or FULL_STATE_DICT, not LOCAL_STATE_DICT."
            )
        )
    if optimizer.is_flattened and not weights_only:
        index.obstacles.append(
            UnsupportedCheckpointError(
                f"{index.path}: has the flat buckets of Megatron-Core's distributed optimizer, but not the "
                f"metadata.json and the common state of its folder. Copy these too. {SALVAGE} takes the weights."
            )
        )
    if optimizer.unmatched and not weights_only:
        index.warnings.append(
            f"{index.path}: {listed([key or 'its optimizer' for key in optimizer.unmatched])} is saved by position, "
            "or under names that are not this model's alone, so it is carried along but restores no optimizer. It "
            "still loads in the job that saved it, on the same layout."
        )


def _view(name: str, value: View | StoredTensor) -> View:
    return replace(value, name=name) if isinstance(value, View) else View.of(name, value.shard)


def _add_model(
    index: IndexBuilder, model: dict[str, Any], optimizer: Optimizer, roles: dict[str, Any], bare: bool
) -> None:
    """`roles` are those that an export recorded."""
    in_optimizer = optimizer.names
    trained = set(optimizer.states) or in_optimizer or {name for name in model if name not in roles}
    # For a parameter of one element, only the other parameters show which states are not element-wise.
    scalar_states = {STEP} | {
        state
        for name, states in optimizer.states.items()
        for state, value in states.items()
        if is_tensor(value) and prod(value.shape) == 1 < prod(model[name].shape)
    }
    for name, value in model.items():
        if is_extra_state(name) or not is_tensor(value):
            if not is_extra_state(name) and (kind := tensor_class(value)):
                index.obstacles.append(quantised_error(index.path, name, kind))
            index.extra_state[name] = [without_views(value)]
        elif name in trained and value.dtype in FLOATS:
            _add_trained(index, name, value, optimizer.states.get(name, {}), scalar_states, bare)
        else:
            is_frozen = roles[name] == "frozen" if name in roles else name in in_optimizer or is_parameter_name(name)
            _add_untrained(index, name, "frozen" if is_frozen else "buffer", value)


def _add_untrained(index: IndexBuilder, name: str, role: Role, value: View | StoredTensor) -> None:
    index.tensors[name] = Tensor(name, role, {VALUE: _view(name, value)}, Placement(), value.dtype)


def _add_trained(
    index: IndexBuilder, name: str, weight: Any, states: dict[str, Any], scalar_states: set[str], bare: bool
) -> None:
    views, scalars = {MASTER: _view(name, weight)}, {}
    element_wise, _, uncuttable = classify(states, weight.shape)
    for state, value in states.items():
        if state in element_wise and state in MASTERS:
            views[MASTER] = _view(name, value)
        elif bare:
            continue
        elif state in element_wise and state not in scalar_states:
            views[state] = _view(name, value)
        elif not isinstance(value, Inert) and not (state in uncuttable and is_tensor(value)):  # a list stays whole
            scalars[state] = without_views(value)
        elif not index.uncuttable:
            index.uncuttable.append(not_element_wise(index.path, [state]))
    index.tensors[name] = Tensor(name, "trained", views, Placement(), weight.dtype, scalars)


def _add_strays(index: IndexBuilder, sharded: dict[Path, View]) -> None:
    """Client state cannot hold a sharded tensor, such as an average of the weights."""
    names = [dotted(path) for path in sharded]
    for name, view in zip(names, sharded.values(), strict=True):
        if name in index.tensors:
            raise Malformed(f"two of its keys name {name}")
        _add_untrained(index, name, "buffer", view)
    if names:
        index.warnings.append(
            f"{index.path}: has sharded tensors outside its model ({listed(names, 3)}). They are kept as buffers under "
            f"those names; {SALVAGE} leaves them out."
        )


def _add_training_state(index: IndexBuilder, entries: dict[Path, Any], saved: StateDict, own: dict[str, Any]) -> None:
    client = nested({path: without_views(value) for path, value in entries.items()})
    engine = rank_state(client).engine
    client = {key: value for key, value in client.items() if key not in engine}
    if type(count := number(client.get("global_step"))) is int:
        engine.setdefault("global_steps", count)
    own = without_views(own)
    index.ranks = [RankState(engine | dict(own.get("engine", {})), client | dict(own.get("client", {})))]
    index.optimizer_state = dict(own.get("optimizer_state", {}))
    index.dp_clients = {(0, rank): partial(_overlaid, client, state) for rank, state in saved.rank_states.items()}


def _mark_extra_state(index: IndexBuilder, items: dict[str, DcpItem], model: ModelEntries) -> dict[str, DcpItem]:
    """So that a DCP that is written under the same keys can follow --extra-state."""
    names = {path: name for name, path in model.paths.items() if name in index.extra_state}
    marked = dict(items)
    for key, item in items.items() if names else ():
        path = item.path or (key,)
        for end in range(1, len(path) + 1):
            if name := names.get(path[:end]):
                part = ExtraStatePart(name, index.extra_state[name][0], path[end:], item.value)
                marked[key] = DcpItem(item.path, part)
    return marked


def _overlaid(base: dict[Any, Any], changes: dict[Any, Any]) -> dict[Any, Any]:
    """A rank's client state: rank 0's, with what differs on this rank."""
    return base | {
        key: _overlaid(base[key], value) if isinstance(value, dict) and isinstance(base.get(key), dict) else value
        for key, value in changes.items()
    }
