"""What all transforms have in common."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import reduce

from unickpt.core.details import AsSaved
from unickpt.core.index import Index
from unickpt.core.tensor import Tensor
from unickpt.core.training import Group
from unickpt.errors import UnsupportedCheckpointError, listed
from unickpt.transforms.placing import fits

Transform = Callable[[Index], Index]


def transformed(index: Index, transforms: Iterable[Transform]) -> Index:
    """Applies them in turn. Once the tensors have changed, no shortcut through the state as it was saved is left."""
    result = reduce(lambda index, transform: transform(index), transforms, index)
    if result.tensors is index.tensors and result.model.aliases == index.model.aliases:
        return result
    details = {kind: detail for kind, detail in result.details.items() if not isinstance(detail, AsSaved)}
    return replace(result, details=details).with_training(rank_optimizer=None, dp_modules={})


def replace_tensors(index: Index, replacements: Mapping[str, Sequence[Tensor]]) -> Index:
    """Each named tensor gives its place, in the model and in its group, to none, one or several others.

    They lose the model's 16-bit copy, which a writer then rounds from the master. Raises ValueError for a slip.
    """
    new = {name: [replace(tensor, working=None) for tensor in tensors] for name, tensors in replacements.items()}

    def successors(names: Iterable[str]) -> list[Tensor]:
        return [tensor for name in names for tensor in new.get(name, [index.tensors[name]])]

    tensors = {tensor.name: tensor for tensor in successors(index.tensors)}
    if len(tensors) < len(successors(index.tensors)) or not new.keys() <= index.tensors.keys():
        raise ValueError("a replacement is for no tensor, or has the name of another")
    for tensor in successors(new):
        if len({view.shape for view in tensor.states.values()}) > 1 or not fits(tensor.placement, tensor.weight.shape):
            raise ValueError(f"the states and the placement of {tensor.name} do not fit each other")
    if lost := [alias for alias, name in index.model.aliases.items() if name in new and name not in tensors]:
        raise UnsupportedCheckpointError(f"{index.path}: {listed(lost)} is tied, so it cannot be split or fused.")
    stages = [
        [Group(group.options, [tensor.name for tensor in successors(group.names)]) for group in groups]
        for groups in index.training.stage_groups
    ]
    return index.with_model(tensors=tensors).with_training(stage_groups=stages)


def without(index: Index, names: Iterable[str]) -> Index:
    """The index without these tensors, and without their further names."""
    gone = set(names)
    aliases = {alias: name for alias, name in index.model.aliases.items() if not gone & {alias, name}}
    index = index.with_model(aliases=aliases, absent=[name for name in index.model.absent if name not in gone])
    return replace_tensors(index, {name: [] for name in gone if name in index.tensors})
