"""Sorts a nested state dict into the model, its optimizer and the trainer's own state."""

from collections import Counter
from dataclasses import replace
from functools import partial
from typing import Any

from unickpt.core import limits
from unickpt.core.builder import IndexBuilder
from unickpt.core.dtypes import FLOATS
from unickpt.core.index import Framework, Index
from unickpt.core.layout import Layout
from unickpt.core.names import is_extra_state, is_parameter_name
from unickpt.core.objects import StoredTensor, number
from unickpt.core.report import Issue
from unickpt.core.training import RankState
from unickpt.core.view import View
from unickpt.errors import SALVAGE, Malformed, UnsupportedCheckpointError, interpreting, listed, parsing
from unickpt.formats.options import ReadOptions
from unickpt.formats.pytorch.details import DcpInfo, DcpItem, ExtraStatePart, OptimizerInfo, SavedOptimizer
from unickpt.formats.pytorch.names import TRAINING_STATE
from unickpt.formats.pytorch.read import adapters, exports, optimizers, steps
from unickpt.formats.pytorch.read.dcp import excuse_unused
from unickpt.formats.pytorch.read.model_entries import ModelEntries, find_model
from unickpt.formats.pytorch.read.optimizers import Entry, Optimizer, name_positions
from unickpt.formats.pytorch.read.state_dict import StateDict
from unickpt.formats.pytorch.read.tensors import add_groups, add_model, add_untrained, join_ties
from unickpt.formats.pytorch.tree import (
    Path,
    is_sharded,
    is_tensor,
    join_path,
    list_leaves,
    nest_entries,
    without_views,
)
from unickpt.formats.unread import list_unread_optimizers
from unickpt.frameworks.composer import saves as composer
from unickpt.frameworks.deepspeed.engine_state import split_rank_state
from unickpt.frameworks.deepspeed.loss_scaler import from_grad_scaler
from unickpt.frameworks.torchtitan.state import TitanKeys, get_step
from unickpt.models.torchtitan import forms, fused_optimizer
from unickpt.models.torchtitan.fused_optimizer import Fused, make_stand_in
from unickpt.sharding.rules import apply_rules
from unickpt.training.moving_average import is_average, with_trained_model_first
from unickpt.training.scheduler import as_before_dcp, find_schedulers


def build_index(path: str, saved: StateDict, options: ReadOptions) -> Index:
    """The index of a nested state dict, as the last step of every reader here."""
    index = IndexBuilder(path, saved.format, Framework.PYTORCH, saved.producer, Layout(dp=saved.ranks, zero_stage=None))
    index.files, index.checks, index.suspects, index.errors = saved.files, saved.checks, saved.suspects, saved.errors
    with interpreting(path, "a state dict"):
        tree = composer.with_trained_model_first(with_trained_model_first(dict(saved.tree)), path)
        own = tree.pop(TRAINING_STATE, {})
        entries = dict(list_leaves(tree, path))
        model, optimizer, optimizer_info, fused = _sort_entries(index, entries, saved, own, options)
        items = {} if options.weights_only else _mark_extra_state(index, saved.dcp_items, model)
        items |= _keep_trainer_state(index, saved) if items else {}
    if options.weights_only:
        excuse_unused(saved.dcp_items, index.tensors.values())
    sizes: Counter[str] = Counter()
    for tensor in index.tensors.values():
        sizes[tensor.dtype] += tensor.weight.numel if tensor.dtype in FLOATS else 0
    index.precision = max(sizes, key=sizes.__getitem__, default="float32")
    with parsing(path, "an export"):
        exports.restore(index, without_views(own))
    index.warnings += saved.warnings + options.check_unsafe(saved.left_out)
    built = index.freeze(
        *([DcpInfo(items, saved.side_files)] if items else []), *([optimizer_info] if optimizer_info else [])
    )
    if not built.training.loss_scaler and (
        scaler := from_grad_scaler(built.training.client_state, built.progress.step)
    ):
        built = built.with_training(optimizer_state={**built.training.optimizer_state, **scaler})
    built = built.with_issues([] if options.weights_only else _find_unread_optimizers(built, optimizer))
    built = fused_optimizer.set_aside(built, fused)
    if saved.format == "dcp" and model.is_top_level and forms.are_its_names(built.tensors):
        built = built.with_detail(TitanKeys())
    return apply_rules(built.with_issues(steps.compare_files(built, saved)), options.rules)


def _sort_entries(
    index: IndexBuilder, entries: dict[Path, Any], saved: StateDict, own: Any, options: ReadOptions
) -> tuple[ModelEntries, Optimizer, OptimizerInfo, dict[str, Fused]]:
    """`own` is what an export recorded."""
    found, bare = optimizers.find_entries(entries), options.weights_only
    candidates = {at: value for at, value in entries.items() if at[0] not in saved.not_model}
    optimized = optimizers.list_candidate_names(found)
    model = find_model(_without(candidates, {entry.path for each in found.values() for entry in each}), optimized)
    limits.check(index.path, "the number of its tensors", len(model.paths), limits.TENSORS)
    values = {name: entries[at] for name, at in model.paths.items()}
    fused = fused_optimizer.find_fused(optimized, {name for name, value in values.items() if isinstance(value, View)})
    values |= {name: make_stand_in(each, [values[part] for part in each.parts]) for name, each in fused.items()}
    index.job_names = adapters.find_parameter_names(values, optimized)
    name = partial(name_positions, values, saved.is_ordered, bool(model.others))
    shared = {key: each for key, each in found.items() if not _is_per_rank(each, saved)}
    optimizer = optimizers.read_optimizers(shared, values, index.job_names, name)
    optimizer.unmatched |= dict.fromkeys(found.keys() - shared.keys(), "is saved as each rank's own flat shards")
    info = OptimizerInfo(_describe_optimizer(each, entries, saved) for each in optimizer.saved)
    for_job = [each for each in info if each.is_unnamed and each.root and options.live_names_positions]
    for each in for_job:
        del optimizer.unmatched[join_path(each.root)]
    stepped = {key: [entry for entry in each if entry.section == "state"] for key, each in found.items()}
    index.lost = adapters.list_unsaved(optimizers.list_candidate_names(stepped), values, index.job_names)
    _report(index, model, optimizer, bare)
    _require_whole_weights(index, model, optimized, saved)
    add_model(index, values, optimizer, own.get("roles"), bare)
    if not index.tensors and not index.extra_state and not index.errors:
        raise UnsupportedCheckpointError(f"{index.path}: holds no model's tensors. Give the checkpoint of a model.")
    aliases = saved.aliases | {str(alias): str(name) for alias, name in own.get("aliases", {}).items()}
    join_ties(index, aliases, has_optimizer=bool(optimizer.names) and "aliases" not in own, peek=options.peek)

    rest = _without(entries, {*model.paths.values(), *optimizer.paths})
    sharded = {at: value for at, value in rest.items() if is_sharded(value)}
    strays = {at: view for at, view in sharded.items() if not any(_is_under(at, each.root) for each in for_job)}
    _add_strays(
        index,
        {at: view for at, view in strays.items() if not bare or (options.keeps_average and is_average(str(at[0])))},
    )
    _add_training_state(index, _without(rest, set(sharded)), saved, own)
    add_groups(index, optimizer)
    return model, optimizer, info, fused


def _is_under(path: Path, root: Path) -> bool:
    return path[: len(root)] == root


def _is_per_rank(entries: list[Entry], saved: StateDict) -> bool:
    """Whether the ranks saved different plain tensors in an optimizer's state, as FSDP1 does."""
    plain = {each.path for each in entries if is_tensor(each.value) and each.value.shape}
    return any(path in plain for state in saved.rank_states.values() if plain for path, _ in list_leaves(state, ""))


def _require_whole_weights(index: IndexBuilder, model: ModelEntries, optimized: set[str], saved: StateDict) -> None:
    """A plain weight that differs by rank is some rank's part. A vector of statistics may well differ."""
    names = {path: name for name, path in model.paths.items()} if saved.rank_states else {}
    differing = {
        name: None
        for state in saved.rank_states.values()
        for path, value in list_leaves(state, "")
        if (name := names.get(path)) and isinstance(value, StoredTensor) and not is_extra_state(name)
        if name in optimized or is_parameter_name(name) or (len(value.shape) > 1 and not optimized)
    }
    if differing:
        index.errors.append(
            UnsupportedCheckpointError(
                f"{index.path}: its ranks saved different plain tensors as {listed([*differing], 3)}, and nothing says "
                "how they fit together. Save them as DTensors."
            )
        )


def _find_unread_optimizers(index: Index, optimizer: Optimizer) -> list[Issue]:
    """An optimizer that restores nothing is another model's only if this model's parameters all have one."""
    served = optimizer.names
    if all(name in served for name, each in index.tensors.items() if each.role != "buffer"):
        return []
    causes = [f"{key or 'its optimizer'} {cause}" for key, cause in optimizer.unmatched.items()]
    causes += [f"{name} is not a file that unickpt reads" for name in list_unread_optimizers(index)]
    remedy = "An output would resume without that optimizer. --weights-only leaves it out."
    return Issue.each("unread", [f"{index.path}: {each}. {remedy}" for each in causes])


def _keep_trainer_state(index: IndexBuilder, saved: StateDict) -> dict[str, DcpItem]:
    """What lay beside a DCP goes under our own key, so that the job's keys stay as they are."""
    client = {key: value for key, value in index.ranks[0].client.items() if key in saved.not_model}
    state = {"engine": index.ranks[0].engine, "client": client}
    return {TRAINING_STATE: DcpItem((TRAINING_STATE,), state)} if saved.not_model else {}


def _describe_optimizer(optimizer: SavedOptimizer, entries: dict[Path, Any], saved: StateDict) -> SavedOptimizer:
    root = optimizer.root
    inside = {path[len(root) :]: value for path, value in entries.items() if root and _is_under(path, root)}
    foreign = {
        path: without_views(value)
        for path, value in inside.items()
        if path[0] not in ("state", "param_groups")
        or (len(path) == 2 and path[0] == "state" and _is_loose(path[1], value))
        if not is_sharded(value)
    }
    return replace(
        optimizer, foreign=nest_entries(foreign), has_own_file=root[:1] == ("optim",) and "optim" in saved.not_model
    )


def _is_loose(key: Any, value: Any) -> bool:
    """Whether an entry of an optimizer's state is of no one parameter."""
    return isinstance(key, str) and "." not in key and not isinstance(value, dict)


def _without(entries: dict[Path, Any], paths: set[Path]) -> dict[Path, Any]:
    return {path: value for path, value in entries.items() if path not in paths}


def _report(index: IndexBuilder, model: ModelEntries, optimizer: Optimizer, weights_only: bool) -> None:
    """What is not read as the user may expect."""
    if model.others:
        hint = " --ema takes the average instead." if any(map(is_average, model.others)) else ""
        index.warnings.append(
            f"{index.path}: holds several sets of weights. The model is taken from {model.key}; exports of the "
            f"weights leave out {listed(model.others)}.{hint}"
        )
    if index.lost:
        index.warnings.append(f"{index.path}: the run trained {listed(index.lost, 3)}, but did not save the weights.")
    if flat := [name for name in model.paths if name.rpartition(".")[2] in ("_flat_param", "flat_param")]:
        index.errors.append(
            UnsupportedCheckpointError(
                f"{index.path}: holds FSDP's flat parameters ({listed(flat, 3)}), without the names and shapes of "
                "what is in them. Save with SHARDED_STATE_DICT or FULL_STATE_DICT, not LOCAL_STATE_DICT."
            )
        )
    if optimizer.is_flattened and not weights_only:
        index.errors.append(
            UnsupportedCheckpointError(
                f"{index.path}: has the flat buckets of Megatron-Core's distributed optimizer, but not the "
                f"metadata.json and the common state of its folder. Copy these too. {SALVAGE} takes the weights."
            )
        )
    by_position = {each.positional.key for each in optimizer.saved if each.positional}
    for key, cause in () if weights_only else optimizer.unmatched.items():
        way = (
            "unickpt.load() can name it from a live job's groups"
            if key in by_position
            else "It still loads in the job that saved it, on the same layout"
        )
        index.warnings.append(
            f"{index.path}: {key or 'its optimizer'} {cause}. It is carried along, but restores no optimizer. {way}."
        )


def _add_strays(index: IndexBuilder, sharded: dict[Path, View]) -> None:
    """Client state cannot hold a sharded tensor, such as an average of the weights."""
    names = [join_path(path) for path in sharded]
    for name, view in zip(names, sharded.values(), strict=True):
        if name in index.tensors:
            raise Malformed(f"two of its keys name {name}")
        add_untrained(index, name, "buffer", view)
    index.outside = names
    if names := [name for name in names if not is_average(name.partition(".")[0])]:
        index.warnings.append(
            f"{index.path}: has sharded tensors outside its model ({listed(names, 3)}). They are kept as buffers under "
            f"those names; {SALVAGE} leaves them out."
        )


def _add_training_state(index: IndexBuilder, entries: dict[Path, Any], saved: StateDict, own: dict[str, Any]) -> None:
    client = nest_entries({path: without_views(value) for path, value in entries.items()})
    engine = split_rank_state(client).engine
    client = {key: value for key, value in client.items() if key not in engine}
    if type(count := number(client.get("global_step"))) is int or (count := get_step(client)) is not None:
        engine.setdefault("global_steps", count)
    engine = composer.read_counters(client) | engine
    if len(schedulers := find_schedulers(client)) == 1:
        engine.setdefault("lr_scheduler", schedulers[0])
    if "lr_scheduler" in engine:
        engine["lr_scheduler"] = as_before_dcp(engine["lr_scheduler"])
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
