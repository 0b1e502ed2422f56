"""Names the positions of a saved optimizer by the live job's groups, and checks what the model's file made of them."""

from dataclasses import replace
from functools import partial
from typing import Any

from unickpt.core.geometry import Shape
from unickpt.core.index import Index
from unickpt.core.objects import number
from unickpt.core.tensor import Tensor
from unickpt.errors import UnsupportedCheckpointError
from unickpt.formats.pytorch.details import OptimizerInfo, SavedOptimizer
from unickpt.formats.pytorch.read.optimizers import Optimizer
from unickpt.formats.pytorch.read.tensors import with_optimizer
from unickpt.formats.pytorch.tree import Path
from unickpt.live.adapters.base import Adapter
from unickpt.live.model.tensors import LiveTensor
from unickpt.training.positional import Names, Positional, Unmatched, fits, list_matched, list_shapes, match_by_order
from unickpt.training.steps import settle_steps

_Group = tuple[dict[str, Any], list[LiveTensor]]


def with_named_positions(index: Index, adapter: Adapter, saved: dict[LiveTensor, Tensor], is_same_model: bool) -> Index:
    """The index with those optimizers that are this job's. Raises if one may be, and no single match fits."""
    info = index.detail(OptimizerInfo) or OptimizerInfo()
    matcher, layout = _Matcher(index, adapter, saved), adapter.layout
    can_tell = is_same_model and layout.tp * layout.pp * layout.ep == 1
    found = matcher.by_groups(info) if can_tell else {}
    for at, each in enumerate(info):
        if at in found and each.positional and not isinstance(each.names, str):
            _require_agreement(index, each.positional, each.names, found.pop(at))
    for at, each in enumerate(info):
        lacking = matcher.lacking(found)
        if each.positional and each.is_unnamed and at not in found and lacking:
            try:
                if not can_tell:
                    raise Unmatched(f"{each.names}; and this job has other parameters than the one that saved it")
                found[at] = matcher.by_module(each, lacking)
            except Unmatched as error:
                matcher.causes[each.positional.key] = str(error)
    if matcher.causes and matcher.lacking(found):
        raise _refusal(index, *next(iter(matcher.causes.items())))
    optimizer = Optimizer()
    for at, names in found.items():
        optimizer.add_positional(info[at].positional or Positional("", [], []), names)
        index = without_entry(index, info[at].root)
    named = OptimizerInfo(replace(each, names=found.get(at, each.names)) for at, each in enumerate(info))
    return settle_steps(with_optimizer(index, optimizer)).with_detail(named) if found else index


class _Matcher:
    def __init__(self, index: Index, adapter: Adapter, saved: dict[LiveTensor, Tensor]) -> None:
        self._index, self._adapter, self._saved = index, adapter, saved
        self._shapes = {tensor.weight.shape for tensor in saved.values()}
        self.causes: dict[str, str] = {}  # by key

    def lacking(self, found: dict[int, Names]) -> dict[str, Shape]:
        """The job's trained parameters that no saved optimizer has so far, in the module's order."""
        taken = {name for group in self._index.training.groups for name in group.names}
        taken.update(name for names in found.values() for name in list_matched(names))
        stepped = {member for members in self._adapter.group_members for member in members}
        return {
            t.name: t.weight.shape
            for m, t in self._saved.items()
            if m in stepped and m.role != "buffer" and m.tensor.requires_grad and t.name not in taken
        }

    def by_groups(self, info: OptimizerInfo) -> dict[int, Names]:
        """For each of the job's optimizers, the one saved optimizer that has its groups."""
        groups = iter(zip(self._adapter.optimizer.groups, self._adapter.group_members, strict=True))
        found: dict[int, Names] = {}
        for count in self._adapter.optimizer.group_counts():
            own = [group for group in (next(groups) for _ in range(count)) if group[1]]
            fitting = {at: names for at, each in enumerate(info) if (names := self._fit(each.positional, own))}
            if len(fitting) > 1 or fitting.keys() & found.keys():
                keys = " and ".join(
                    each.positional.key for at, each in enumerate(info) if at in fitting and each.positional
                )
                raise _refusal(self._index, keys, "more than one match fits: several optimizers have the same shapes")
            found |= fitting
        return found

    def _fit(self, optimizer: Positional | None, live: list[_Group]) -> Names | None:
        if optimizer is None or len(filled := [at for at, each in enumerate(optimizer.states) if each]) != len(live):
            return None
        names: Names = [[] for _ in optimizer.states]
        for at, (_, members) in zip(filled, live, strict=True):
            if (group := self._fit_group(optimizer.states[at], members)) is None:
                return None
            names[at] = group
        for at, (options, _) in zip(filled, live, strict=True):
            if (mark := _mark(optimizer.options[at])) != _mark(options):
                if any(mark == _mark(other) and self._fit_group(optimizer.states[at], own) for other, own in live):
                    cause = f"more than one match fits: its group {at} has the settings of another of the job's groups"
                    raise _refusal(self._index, optimizer.key, cause)
        return names

    def _fit_group(self, states: list[dict[Any, Any]], members: list[LiveTensor]) -> list[str | None] | None:
        """Either side may list frozen parameters where the other does not."""
        trainable = [member for member in members if member.tensor.requires_grad]
        for own in (members, trainable):
            for positions in (range(len(states)), [at for at, state in enumerate(states) if state]):
                if len(own) == len(positions):
                    tensors = dict(zip(positions, map(self._saved.get, own), strict=True))
                    if all(self._may_own(tensor, states[at]) for at, tensor in tensors.items()):
                        return [tensor.name if (tensor := tensors.get(at)) else None for at in range(len(states))]
        return None

    def _may_own(self, tensor: Tensor | None, state: dict[Any, Any]) -> bool:
        """State in shapes that no parameter has, such as a projection's, tells nothing."""
        if tensor is None:
            return not state
        shapes = list_shapes(state)
        return fits(shapes, tensor.weight.shape) or not any(fits(shapes, other) for other in self._shapes)

    def by_module(self, optimizer: SavedOptimizer, lacking: dict[str, Shape]) -> Names:
        """The job has other groups. Its module has the order that the model's file would have had."""
        assert optimizer.positional
        try:
            names = match_by_order(optimizer.positional, lacking)
        except Unmatched as error:
            raise Unmatched(f"this job has other groups, and {error}") from None
        if not optimizer.has_own_file and len(list_matched(names)) < len(lacking):
            raise Unmatched("this job has other groups, so it may be another model's")
        return names


def _mark(options: dict[str, Any]) -> tuple[Any, ...]:
    """What tells a group from its fellows all through a run."""
    return number(options.get("initial_lr", options.get("lr"))), options.get("weight_decay"), options.get("name")


def _require_agreement(index: Index, optimizer: Positional, by_file: Names, by_job: Names) -> None:
    for states, ones, others in zip(optimizer.states, by_file, by_job, strict=True):
        for state, one, other in zip(states, ones, others, strict=True):
            if state and index.model.aliases.get(one or "", one) != other:
                cause = (
                    f"more than one match fits: the model's file gives {one} a state that the job's groups give {other}"
                )
                raise _refusal(index, optimizer.key, cause)


def _refusal(index: Index, key: str, cause: str) -> UnsupportedCheckpointError:
    return UnsupportedCheckpointError(
        f"{index.path}: {key} is saved by position, and {cause}. Nothing was loaded. Build the parameter groups as the "
        "job that saved it did, each in the model's order; or resume once by the optimizer's own load_state_dict, and "
        "save with names (optimizers take named_parameters()). load_optimizer_states=False resets the optimizer."
    )


def without_entry(index: Index, root: Path) -> Index:
    """The index without an optimizer that was carried in its client state."""
    ranks = [replace(rank, client=_without(rank.client, root)) for rank in index.training.ranks]
    clients = {rank: partial(_read_without, read, root) for rank, read in index.training.dp_clients.items()}
    return index.with_training(ranks=ranks, dp_clients=clients)


def _read_without(read: Any, root: Path) -> Any:
    return _without(read(), root)


def _without(tree: Any, path: Path) -> Any:
    """In a list it leaves None, so that the others keep their places."""
    if not path or not isinstance(tree, (dict, list)):
        return tree
    key, rest = path[0], path[1:]
    if isinstance(tree, list):
        return [(_without(item, rest) if rest else None) if at == key else item for at, item in enumerate(tree)]
    return {own: _without(item, rest) if own == key else item for own, item in tree.items() if own != key or rest}
