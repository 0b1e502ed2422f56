"""What all transforms have in common."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import reduce

from unickpt.core.index import AsSaved, Index
from unickpt.core.tensor import Tensor
from unickpt.core.training import Group
from unickpt.errors import UnsupportedCheckpointError, listed

Transform = Callable[[Index], Index]


def transformed(index: Index, transforms: Iterable[Transform]) -> Index:
    """Once the tensors have changed, nothing may take a shortcut through the state as it was saved."""
    result = reduce(lambda index, transform: transform(index), transforms, index)
    if result.tensors is index.tensors:
        return result
    details = {kind: detail for kind, detail in result.details.items() if not isinstance(detail, AsSaved)}
    return replace(result, details=details).with_training(rank_optimizer=None, dp_modules={})


def replace_tensors(index: Index, replacements: Mapping[str, Sequence[Tensor]]) -> Index:
    """Each named tensor gives its place, in the model and in its group, to none, one or several others."""
    if lost := [alias for alias, name in index.model.aliases.items() if name in replacements]:
        raise UnsupportedCheckpointError(f"{index.path}: {listed(lost)} is tied, so it cannot be split or fused.")

    def successors(names: Iterable[str]) -> dict[str, Tensor]:
        return {new.name: new for name in names for new in replacements.get(name, [index.tensors[name]])}

    stages = [[Group(g.options, list(successors(g.names))) for g in groups] for groups in index.training.stage_groups]
    return index.with_model(tensors=successors(index.tensors)).with_training(stage_groups=stages)
