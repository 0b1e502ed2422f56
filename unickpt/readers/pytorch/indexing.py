"""Sorts a nested state dict into the model, its optimizer and the trainer's own state."""

from collections import Counter, defaultdict
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any

from unickpt.errors import UnsupportedCheckpointError, expecting
from unickpt.files.rebuild import quantised_error, tensor_class
from unickpt.model import limits
from unickpt.model.dtypes import FLOATS
from unickpt.model.index import STEP, Index, Layout, RankState, Role, Tensor, is_extra_state
from unickpt.model.objects import Inert, StoredTensor, number, walk
from unickpt.model.placement import MASTER, VALUE, Placement
from unickpt.model.storage import Record
from unickpt.model.view import View
from unickpt.readers.deepspeed.flats import unusable_states
from unickpt.readers.deepspeed.model_file import rank_state
from unickpt.readers.options import ReadOptions
from unickpt.readers.pytorch import optimizers
from unickpt.readers.pytorch.names import unwrapped
from unickpt.readers.pytorch.optimizers import Optimizer
from unickpt.readers.pytorch.saved import Path, Saved, dotted, leaves, nested
from unickpt.readers.pytorch.ties import find_ties
from unickpt.readers.whole_tensors import apply_rules

TRAINING_STATE = "unickpt"  # where an export keeps what its format has no place for
_MODEL_KEYS = ("model", "module", "state_dict", "model_state_dict", "model_state")


def build_index(path: str, saved: Saved, options: ReadOptions) -> Index:
    index = Index(
        path,
        saved.format,
        saved.producer,
        layout=Layout(dp=saved.ranks, zero_stage=None),
        dcp_items=saved.dcp_items,
        side_files=saved.side_files,
        doubts=saved.doubts,
        obstacles=saved.obstacles,
        files=saved.files,
        audits=saved.audits,
    )
    with expecting(path, "a state dict"):
        tree = dict(saved.tree)
        own = tree.pop(TRAINING_STATE, {})
        entries = dict(leaves(tree, path))
        found = optimizers.find_entries(entries)
        paths = _model_paths(
            {p: v for p, v in entries.items() if p not in found}, optimizers.candidate_names(entries, found)
        )
        model = {name: entries[at] for name, at in paths.items()}
        limits.check(path, "the number of its tensors", len(model), limits.TENSORS)
        optimizer = _usable(index, optimizers.read_optimizer(entries, found, set(model)), options)
        _add_model(index, model, optimizer, own.get("roles", {}), options.weights_only)
        taken = {*paths.values(), *optimizer.paths}
        _add_rest(index, {at: value for at, value in entries.items() if at not in taken}, saved, own)
        if not index.tensors and not index.extra_state and not index.obstacles:
            raise UnsupportedCheckpointError(f"{path}: holds no model's tensors. Give the checkpoint of a model.")
        index.aliases = {alias: name for alias, name in saved.aliases.items() if name in index.tensors}
        index.aliases |= find_ties(index)
    index.spare_copies = [index.tensors.pop(name).weight for name in index.aliases if name in index.tensors]
    for group in optimizer.groups:
        group.names = [name for name in group.names if name in index.tensors and index.tensors[name].role == "trained"]
    index.stage_groups = [optimizer.groups]
    sizes: Counter[str] = Counter()
    for tensor in index.tensors.values():
        sizes[tensor.dtype] += tensor.weight.numel * (tensor.dtype in FLOATS)
    index.precision = max(sizes, key=sizes.__getitem__, default="float32")
    apply_rules(index, options.rules)
    return index


def _is_tensor(value: Any) -> bool:
    return isinstance(value, (View, StoredTensor))


def _model_paths(entries: dict[Path, Any], trained: set[str]) -> dict[str, Path]:
    """The model is the dict whose names the optimizer uses; failing that, by its key, or the largest."""
    members: dict[Path, list[Path]] = defaultdict(list)
    for path in entries:
        at = next((at + 1 for at, key in enumerate(path[:-1]) if key in _MODEL_KEYS), len(path) - 1)
        members[path[:at]].append(path)

    def merit(root: Path) -> tuple[bool, bool, bool, int]:
        values = [entries[path] for path in members[root]]
        is_named = any(unwrapped(dotted(path[len(root) :])) in trained for path in members[root])
        size = sum(prod(value.shape) + 1 for value in values if _is_tensor(value))
        size += sum(
            1
            for path, value in zip(members[root], values, strict=True)
            if tensor_class(value) or is_extra_state(dotted(path))
        )
        return size > 0, is_named, bool(root) and root[-1] in _MODEL_KEYS, size

    root = max(members, key=merit, default=())
    paths = {
        unwrapped(dotted(path[len(root) :])): path
        for path in members[root]
        if (root and root[-1] in _MODEL_KEYS)
        or _is_tensor(entries[path])
        or is_extra_state(dotted(path))
        or tensor_class(entries[path])
    }
    # A job that flattens its own keys leaves the wrapper in them. In a Hugging Face model it is part of the name.
    if trained.isdisjoint(paths) and not trained.isdisjoint(name.removeprefix("model.") for name in paths):
        return {name.removeprefix("model."): path for name, path in paths.items() if name.startswith("model.")}
    return paths


def _usable(index: Index, optimizer: Optimizer, options: ReadOptions) -> Optimizer:
    if optimizer.is_flattened and not options.weights_only:
        index.obstacles.append(
            UnsupportedCheckpointError(
                f"{index.path}: its distributed optimizer is saved in flat buckets, which do not name their "
                "parameters. Save with --dist-ckpt-optim-fully-reshardable, or pass --weights-only."
            )
        )
    if optimizer.is_unnamed:
        index.warnings.append(
            f"{index.path}: its optimizer is saved by position, or under other names than the model's, so it is "
            "carried only as client state."
            " Build the optimizer from named_parameters(), or save get_state_dict()'s result."
        )
        return Optimizer()
    index.optimizer = "torch.optim" if optimizer.states or optimizer.groups else ""
    return optimizer


def _view(name: str, value: View | StoredTensor) -> View:
    return replace(value, name=name) if isinstance(value, View) else View.of(name, value.shard)


def _inert(value: Any) -> Any:
    """Views of one chunk become the tensors that they were."""
    if isinstance(value, View) and len(value.pieces) <= 1:
        if not value.pieces:
            return StoredTensor(Record.of(b""), value.dtype, value.shape, (1,) * len(value.shape))
        shard = value.pieces[0].copies[0].resolve()
        span = next(shard.runs())
        offset = span.start * value.numel // value.nbytes
        return StoredTensor(span.record, shard.dtype, shard.shape, shard.strides, offset)
    if isinstance(value, View):
        raise ValueError(f"{value.name} is sharded, though it belongs to no parameter")
    if type(value) is list and _has_view(value):
        return [_inert(item) for item in value]
    if type(value) is dict and _has_view(value):
        return {key: _inert(item) for key, item in value.items()}
    return value


def _has_view(value: Any) -> bool:
    return any(isinstance(found, View) for found, _ in walk(value))


def _add_model(index: Index, model: dict[str, Any], optimizer: Optimizer, roles: dict[str, Any], bare: bool) -> None:
    listed_names = {name for group in optimizer.groups for name in group.names}
    trained = set(optimizer.states) or listed_names
    scalar_states = {
        state
        for name, states in optimizer.states.items()
        for state, value in states.items()
        if _is_tensor(model[name]) and prod(model[name].shape) > 1 and (not _is_tensor(value) or prod(value.shape) == 1)
    }
    for name, value in model.items():
        if is_extra_state(name) or not _is_tensor(value):
            if not is_extra_state(name) and (kind := tensor_class(value)):
                index.obstacles.append(quantised_error(index.path, name, kind))
            index.extra_state[name] = [_inert(value)]
            continue
        is_parameter = name in listed_names or name.endswith(("weight", "bias"))
        role: Role = "frozen" if is_parameter else "buffer"
        if value.dtype in FLOATS and (name in trained if trained else roles.get(name, "trained") == "trained"):
            role = "trained"
        elif roles.get(name) in ("frozen", "buffer"):
            role = roles[name]
        states = {MASTER if role == "trained" else VALUE: _view(name, value)}
        tensor = index.tensors[name] = Tensor(name, role, states, Placement(), value.dtype)
        if role == "trained":
            _add_states(index, tensor, optimizer.states.get(name, {}), scalar_states | {STEP}, bare)


def _add_states(index: Index, tensor: Tensor, states: dict[str, Any], scalar_states: set[str], bare: bool) -> None:
    for state, value in states.items():
        fits = _is_tensor(value) and value.shape == tensor.shape and value.dtype in FLOATS
        if fits and state in optimizers.MEGATRON_CORE_MASTERS:
            tensor.states[MASTER] = _view(tensor.name, value)
        elif bare:
            continue
        elif fits and state not in scalar_states and state != MASTER:
            tensor.states[state] = _view(tensor.name, value)
        elif not isinstance(value, Inert) and (not _is_tensor(value) or prod(value.shape) == 1):
            tensor.scalars[state] = _inert(value)
        elif not index.obstacles:
            index.obstacles.append(unusable_states(index.path, [state]))


def _add_rest(index: Index, entries: dict[Path, Any], saved: Saved, own: dict[str, Any]) -> None:
    """A sharded tensor outside the model, such as an average of its weights, is kept under its whole key."""
    for path, value in list(entries.items()):
        if isinstance(value, View) and len(value.pieces) > 1:
            name = dotted(path)
            index.tensors[name] = Tensor(
                name, "buffer", {VALUE: _view(name, entries.pop(path))}, Placement(), value.dtype
            )
    client = nested({path: _inert(value) for path, value in entries.items()})
    engine = rank_state(client).engine
    client = {key: value for key, value in client.items() if key not in engine}
    if type(steps := number(client.get("global_step"))) is int:
        engine.setdefault("global_steps", steps)
    index.ranks = [RankState(engine | dict(own.get("engine", {})), client | dict(own.get("client", {})))]
    index.optimizer_state = dict(own.get("optimizer_state", {}))
    index.dp_clients = {(0, rank): partial(_overlaid, client, state) for rank, state in saved.rank_states.items()}


def _overlaid(base: dict[Any, Any], changes: dict[Any, Any]) -> dict[Any, Any]:
    """A rank's client state: rank 0's, with what differs on this rank."""
    return base | {
        key: _overlaid(base[key], value) if isinstance(value, dict) and isinstance(base.get(key), dict) else value
        for key, value in changes.items()
    }
