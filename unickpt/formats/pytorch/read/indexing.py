"""Sorts a nested state dict into the model, its optimizer and the trainer's own state."""

from collections import Counter
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any

from unickpt.containers.rebuild import quantised_error, tensor_class
from unickpt.core import limits
from unickpt.core.dtypes import FLOATS
from unickpt.core.index import DcpItem, Group, Index, Layout, RankState, Role, Tensor, is_extra_state
from unickpt.core.names import is_parameter_name
from unickpt.core.objects import Inert, StoredTensor, number
from unickpt.core.optimizer_state import STEP, Uncuttable
from unickpt.core.placement import MASTER, VALUE, Placement
from unickpt.core.view import View
from unickpt.errors import SALVAGE, UnsupportedCheckpointError, interpreting, listed, parsing
from unickpt.formats.deepspeed.read.model_file import rank_state
from unickpt.formats.options import ReadOptions
from unickpt.formats.pytorch.read import adapters, exports, optimizers, steps
from unickpt.formats.pytorch.read.exports import TRAINING_STATE
from unickpt.formats.pytorch.read.model_entries import Model, find_model
from unickpt.formats.pytorch.read.optimizers import Optimizer
from unickpt.formats.pytorch.read.state_dict import (
    ExtraStatePart,
    Path,
    StateDict,
    dotted,
    is_sharded,
    is_tensor,
    leaves,
    nested,
    without_views,
)
from unickpt.formats.pytorch.read.ties import join_ties
from unickpt.transforms.placing import apply_rules


def build_index(path: str, saved: StateDict, options: ReadOptions) -> Index:
    index = Index(
        path,
        saved.format,
        saved.producer,
        layout=Layout(dp=saved.ranks, zero_stage=None),
        side_files=saved.side_files,
        doubts=saved.doubts,
        obstacles=saved.obstacles,
        files=saved.files,
        checks=saved.checks,
        left_out=saved.left_out,
    )
    with interpreting(path, "a state dict"):
        tree = dict(saved.tree)
        own = tree.pop(TRAINING_STATE, {})
        entries = dict(leaves(tree, path))
        found = optimizers.find_entries(entries)
        of_optimizers = {entry.path for each in found.values() for entry in each}
        candidates = {at: value for at, value in entries.items() if at[0] not in saved.not_model}
        model = find_model(_without(candidates, of_optimizers), optimizers.candidate_names(found))
        limits.check(path, "the number of its tensors", len(model.paths), limits.TENSORS)
        values = {name: entries[at] for name, at in model.paths.items()}
        index.job_names = adapters.parameter_names(values, optimizers.candidate_names(found))
        optimizer = optimizers.read_optimizers(found, values, index.job_names)
        _report(index, model, optimizer, options.weights_only)
        _add_model(index, values, optimizer, own.get("roles", {}), options.weights_only)
        if not index.tensors and not index.extra_state and not index.obstacles:
            raise UnsupportedCheckpointError(f"{path}: holds no model's tensors. Give the checkpoint of a model.")
        aliases = saved.aliases | {str(alias): str(name) for alias, name in own.get("aliases", {}).items()}
        join_ties(index, aliases, has_optimizer=bool(optimizer.names) and "aliases" not in own)
        rest = _without(entries, {*model.paths.values(), *optimizer.paths})
        sharded = {at: value for at, value in rest.items() if is_sharded(value)}
        if not options.weights_only:
            _add_strays(index, sharded)
        _add_training_state(index, _without(rest, set(sharded)), saved, own)
        index.dcp_items = _mark_extra_state(index, saved.dcp_items, model)
        index.optimizer = "torch.optim" if optimizer.states or optimizer.groups else ""
        trained = {tensor.name for tensor in index.with_role("trained")}
        index.stage_groups = [
            [
                Group(without_views(group.options), [name for name in group.names if name in trained])
                for group in optimizer.groups
            ]
        ]
    sizes: Counter[str] = Counter()
    for tensor in index.tensors.values():
        sizes[tensor.dtype] += tensor.weight.numel * (tensor.dtype in FLOATS)
    index.precision = max(sizes, key=sizes.__getitem__, default="float32")
    with parsing(path, "an export"):
        exports.restore(index, without_views(own))
    steps.compare_files(index, saved)
    apply_rules(index, options.rules)
    return index


def _without(entries: dict[Path, Any], paths: set[Path]) -> dict[Path, Any]:
    return {path: value for path, value in entries.items() if path not in paths}


def _report(index: Index, model: Model, optimizer: Optimizer, weights_only: bool) -> None:
    """What is not read as the user may expect."""
    if model.others:
        index.warnings.append(
            f"{index.path}: holds several sets of weights. The model is taken from {model.key}; exports of the "
            f"weights leave out {listed(model.others)}."
        )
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
                f"{index.path}: its distributed optimizer is saved in flat buckets, which do not name their "
                f"parameters. Save with --dist-ckpt-optim-fully-reshardable. {SALVAGE} takes the weights."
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


def _add_model(index: Index, model: dict[str, Any], optimizer: Optimizer, roles: dict[str, Any], bare: bool) -> None:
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
            tensor = index.tensors[name] = Tensor(
                name, "trained", {MASTER: _view(name, value)}, Placement(), value.dtype
            )
            _add_states(index, tensor, optimizer.states.get(name, {}), scalar_states, bare)
        else:
            is_frozen = roles[name] == "frozen" if name in roles else name in in_optimizer or is_parameter_name(name)
            _add_untrained(index, name, "frozen" if is_frozen else "buffer", value)


def _add_untrained(index: Index, name: str, role: Role, value: View | StoredTensor) -> None:
    index.tensors[name] = Tensor(name, role, {VALUE: _view(name, value)}, Placement(), value.dtype)


def _add_states(index: Index, tensor: Tensor, states: dict[str, Any], scalar_states: set[str], bare: bool) -> None:
    for state, value in states.items():
        fits = is_tensor(value) and value.shape == tensor.shape and value.dtype in FLOATS
        if fits and state in optimizers.MEGATRON_CORE_MASTERS:
            tensor.states[MASTER] = _view(tensor.name, value)
        elif bare:
            continue
        elif fits and state not in scalar_states and state != MASTER:
            tensor.states[state] = _view(tensor.name, value)
        elif prod(value.shape) == 1 if is_tensor(value) else not isinstance(value, Inert):
            tensor.scalars[state] = without_views(value)
        elif not index.uncuttable:
            index.uncuttable.append(Uncuttable.not_element_wise(index.path, [state]))


def _add_strays(index: Index, sharded: dict[Path, View]) -> None:
    """Client state cannot hold a sharded tensor, such as an average of the weights."""
    names = [dotted(path) for path in sharded]
    for name, view in zip(names, sharded.values(), strict=True):
        if name in index.tensors:
            raise ValueError(f"two of its keys name {name}")
        _add_untrained(index, name, "buffer", view)
    if names:
        index.warnings.append(
            f"{index.path}: has sharded tensors outside its model ({listed(names, 3)}). They are kept as buffers under "
            f"those names; {SALVAGE} leaves them out."
        )


def _add_training_state(index: Index, entries: dict[Path, Any], saved: StateDict, own: dict[str, Any]) -> None:
    client = nested({path: without_views(value) for path, value in entries.items()})
    engine = rank_state(client).engine
    client = {key: value for key, value in client.items() if key not in engine}
    if type(count := number(client.get("global_step"))) is int:
        engine.setdefault("global_steps", count)
    own = without_views(own)
    index.ranks = [RankState(engine | dict(own.get("engine", {})), client | dict(own.get("client", {})))]
    index.optimizer_state = dict(own.get("optimizer_state", {}))
    index.dp_clients = {(0, rank): partial(_overlaid, client, state) for rank, state in saved.rank_states.items()}


def _mark_extra_state(index: Index, items: dict[str, DcpItem], model: Model) -> dict[str, DcpItem]:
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
