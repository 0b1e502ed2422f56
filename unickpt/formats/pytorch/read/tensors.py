"""The model's entries and their optimizer state, as tensors of the index. A tied one is kept once."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from unickpt.containers.rebuild import get_tensor_class, quantised_error
from unickpt.core.builder import IndexBuilder
from unickpt.core.dtypes import FLOATS
from unickpt.core.index import Index
from unickpt.core.names import find_first_holders, is_extra_state, is_parameter_name
from unickpt.core.objects import Inert, StoredTensor
from unickpt.core.optimizer_state import UnshardedStates, classify, list_scalar_keys, report_not_element_wise
from unickpt.core.placement import MASTER, VALUE, Placement
from unickpt.core.tensor import Role, Tensor
from unickpt.core.training import Group
from unickpt.core.view import Deferred, View
from unickpt.errors import SALVAGE, UnsupportedCheckpointError
from unickpt.formats.pytorch.read.optimizers import Optimizer
from unickpt.formats.pytorch.tree import is_sharded, is_tensor, without_views
from unickpt.frameworks.megatron.dist_checkpoint import MASTERS
from unickpt.transfer.compare import are_equal


def _view(name: str, value: View | StoredTensor) -> View:
    return replace(value, name=name) if isinstance(value, View) else View.of(name, value.shard)


def add_model(
    index: IndexBuilder, model: dict[str, Any], optimizer: Optimizer, roles: dict[str, Any] | None, bare: bool
) -> None:
    """`roles` are those of an export's untrained tensors. Elsewhere only having state shows that one is trained."""
    in_optimizer = optimizer.names
    known = set(optimizer.states) if roles is None else set(optimizer.states) | (in_optimizer - roles.keys())
    roles = roles or {}
    trained = known or in_optimizer or {name for name in model if name not in roles}
    scalar_states = list_scalar_keys((states, model[name].shape) for name, states in optimizer.states.items() if states)
    for name, value in model.items():
        if is_extra_state(name) or not is_tensor(value):
            if not is_extra_state(name) and (kind := get_tensor_class(value)):
                index.errors.append(quantised_error(index.path, name, kind))
            index.extra_state[name] = [without_views(value)]
        elif name in trained and value.dtype in FLOATS:
            _add_trained(index, name, value, optimizer.states.get(name, {}), scalar_states, bare)
        else:
            if optimizer.states.get(name) and not bare:
                problem = f"{index.path}: {name} is {value.dtype}, and unickpt reads no optimizer state of that type."
                index.errors.append(UnsupportedCheckpointError(f"{problem} {SALVAGE} takes the weights."))
            is_frozen = roles[name] == "frozen" if name in roles else name in in_optimizer or is_parameter_name(name)
            add_untrained(index, name, "frozen" if is_frozen else "buffer", value)


def add_untrained(index: IndexBuilder, name: str, role: Role, value: View | StoredTensor) -> None:
    index.tensors[name] = Tensor(name, role, {VALUE: _view(name, value)}, Placement(), value.dtype)


def _add_trained(
    index: IndexBuilder, name: str, weight: Any, states: dict[str, Any], scalar_states: set[str], bare: bool
) -> None:
    views, scalars = {MASTER: _view(name, weight)}, {}
    element_wise, _, not_reshardable = classify(states, weight.shape, scalars=scalar_states)
    for state, value in states.items():
        if state in element_wise and state in MASTERS:
            views[MASTER] = _view(name, value)
        elif bare:
            continue
        elif state in element_wise:
            views[state] = _view(name, value)
        elif not isinstance(value, Inert) and not (
            state in not_reshardable and (is_tensor(value) or type(value) is dict)
        ):
            scalars[state] = without_views(value)  # a list stays whole
        else:
            whole = {key: each if is_sharded(each) else without_views(each) for key, each in states.items()}
            index.add_whole_state(name, whole, report_not_element_wise(index.path, [state]))
    index.tensors[name] = Tensor(name, "trained", views, Placement(), weight.dtype, scalars)


def add_groups(index: IndexBuilder, optimizer: Optimizer) -> None:
    index.optimizer = "torch.optim" if optimizer.states or optimizer.groups else ""
    trained = {tensor.name for tensor in index.with_role("trained")}
    groups = [Group(without_views(each.options), [n for n in each.names if n in trained]) for each in optimizer.groups]
    index.stage_groups = [groups]


def with_optimizer(index: Index, optimizer: Optimizer) -> Index:
    """The index with a further optimizer, whose names a live job has given."""
    known = {name for group in index.training.groups for name in group.names}
    added = IndexBuilder(index.path, index.origin.format, index.origin.framework)
    add_model(
        added, {name: each.weight for name, each in index.tensors.items() if name not in known}, optimizer, None, False
    )
    add_groups(added, optimizer)
    built, whole = added.freeze(), index.detail(UnshardedStates) or UnshardedStates({}, ())
    tensors = {
        name: replace(old, role=new.role, states=new.states, scalars=new.scalars)
        if (new := built.tensors.get(name)) and (old.role == "trained" or new.role == "trained")
        else old
        for name, old in index.tensors.items()
    }
    if more := built.detail(UnshardedStates):
        index = index.with_detail(UnshardedStates({**whole.by_name, **more.by_name}, (*whole.issues, *more.issues)))
    index = index.with_training(optimizer=added.optimizer, stage_groups=[index.training.groups + added.stage_groups[0]])
    return index.with_model(tensors=tensors).with_issues(built.issues)


def join_ties(index: IndexBuilder, recorded: dict[str, str], has_optimizer: bool, peek: bool) -> None:
    """Keeps one tensor for all the names of a parameter. `recorded` are the aliases that an export wrote down.

    Without `peek` no tensor data is read, and checksums alone decide.
    """
    _join(index, {alias: name for alias, name in recorded.items() if name in index.tensors and name not in recorded})
    _join(index, _sharing_storage(index))
    if has_optimizer:
        _join(index, _equal_to_a_trained_one(index, peek))


def _join(index: IndexBuilder, aliases: dict[str, str]) -> None:
    index.aliases = {alias: aliases.get(name, name) for alias, name in index.aliases.items()} | aliases
    index.spare_copies += [index.tensors.pop(alias).weight for alias in aliases if alias in index.tensors]


def _sharing_storage(index: IndexBuilder) -> dict[str, str]:
    tensors = sorted(index.tensors.values(), key=lambda tensor: (-len(tensor.states), tensor.role != "trained"))
    places = {t.name: tuple(_addresses(t)) for t in tensors if t.weight.numel and t.role != "buffer"}
    return {alias: name for alias, name in find_first_holders(places) if len(index.tensors[alias].states) == 1}


def _equal_to_a_trained_one(index: IndexBuilder, peek: bool) -> dict[str, str]:
    """FSDP saves each name apart. A matrix that the optimizer does not update follows a trained one by being it."""
    trained: dict[Any, list[Tensor]] = defaultdict(list)
    for tensor in index.with_role("trained"):
        trained[tensor.shape, tensor.dtype].append(tensor)
    aliases = {}
    for tensor in index.with_role("frozen"):
        if len(tensor.shape) > 1 and tensor.weight.numel:
            same = [other for other in trained[tensor.shape, tensor.dtype] if _have_same_checksums(tensor, other)]
            if len(same) == 1 and (not peek or are_equal(tensor.weight, same[0].weight)):
                aliases[tensor.name] = same[0].name
    return aliases


def _addresses(tensor: Tensor) -> Iterator[Any]:
    for box, (copy, *_) in tensor.weight.pieces:
        if isinstance(copy, Deferred):
            yield box, id(copy.chunk)
        else:
            record, start, _ = next(copy.runs())
            yield box, id(record), start, copy.resolve().strides, copy.dtype


def _have_same_checksums(one: Tensor, other: Tensor) -> bool:
    """It stops at the first that differs, so it opens few chunks."""
    if [piece.box for piece in one.weight.pieces] != [piece.box for piece in other.weight.pieces]:
        return False
    for pieces in zip(one.weight.pieces, other.weight.pieces, strict=True):
        shards = [piece.copies[0].resolve() for piece in pieces]
        first, second = (next(shard.runs()) for shard in shards)
        if first.record.crc is None or shards[0].strides != shards[1].strides:
            return False
        if (first.record.crc, *first[1:]) != (second.record.crc, *second[1:]):
            return False
    return True
