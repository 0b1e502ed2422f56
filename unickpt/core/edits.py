"""Edit an index: rename, replace and remove tensors. Each edit gives a new index."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import reduce

from unickpt.core.details import InvalidAfterTransform
from unickpt.core.index import Index, Model
from unickpt.core.names import find_first_holders, strip_wrappers
from unickpt.core.placement import fits_shape
from unickpt.core.tensor import Tensor
from unickpt.core.training import Group
from unickpt.errors import UnsupportedCheckpointError, UsageError, listed

Transform = Callable[[Index], Index]
Rename = Mapping[str, str] | Callable[[str], str]  # from the checkpoint's names, or their first parts, to the model's


def apply_transforms(index: Index, transforms: Iterable[Transform]) -> Index:
    """Applies them in turn. Once the tensors have changed, no shortcut through the state as it was saved is left."""
    result = reduce(lambda index, transform: transform(index), transforms, index)
    if result.tensors is index.tensors and result.model.aliases == index.model.aliases:
        return result
    details = {kind: detail for kind, detail in result.details.items() if not isinstance(detail, InvalidAfterTransform)}
    return replace(result, details=details).with_training(rank_optimizer=None, dp_modules={})


def replace_tensors(index: Index, replacements: Mapping[str, Sequence[Tensor]]) -> Index:
    """Each named tensor gives its place, in the model and in its group, to none, one or several others.

    They lose the model's 16-bit copy, which a writer then rounds from the master. Raises ValueError for a slip.
    """
    new = {name: [replace(tensor, working=None) for tensor in tensors] for name, tensors in replacements.items()}

    def successors(names: Iterable[str]) -> list[Tensor]:
        return [tensor for name in names for tensor in new.get(name, [index.tensors[name]])]

    in_order = successors(index.tensors)
    tensors = {tensor.name: tensor for tensor in in_order}
    if len(tensors) < len(in_order) or not new.keys() <= index.tensors.keys():
        raise ValueError("a replacement is for no tensor, or has the name of another")
    for tensor in successors(new):
        if len({view.shape for view in tensor.states.values()}) > 1 or not fits_shape(
            tensor.placement, tensor.weight.shape
        ):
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


def rename_tensors(index: Index, rename: Callable[[str], str]) -> Index:
    """The index under other names. Of two tensors that get one, the trained one is kept, and the other is its copy."""
    model = index.model
    if all(rename(name) == name for name in model.names):
        return index
    tensors: dict[str, Tensor] = {}
    for tensor in index.tensors.values():
        name = rename(tensor.name)
        if name not in tensors or (tensor.role == "trained" and tensors[name].role != "trained"):
            tensors[name] = replace(tensor, name=name)
    stages = [[Group(g.options, list(map(rename, g.names))) for g in groups] for groups in index.training.stage_groups]
    return index.with_training(stage_groups=stages).with_model(
        tensors=tensors,
        aliases={rename(alias): rename(name) for alias, name in model.aliases.items() if rename(alias) not in tensors},
        absent=[name for name in map(rename, model.absent) if name not in tensors],
        extra_state={rename(name): values for name, values in model.extra_state.items()},
    )


def with_only(index: Index, tensors: dict[str, Tensor]) -> Index:
    """An index of just these weights. A tensor under several names keeps the first, and the others are its aliases."""
    aliases = dict(find_first_holders({name: id(tensor) for name, tensor in tensors.items()}))
    own = {name: replace(tensor, name=name) for name, tensor in tensors.items() if name not in aliases}
    model = Model(own, aliases, extra_state=index.model.extra_state)
    return replace(index, model=model).with_training(stage_groups=[])


def without_wrappers(index: Index) -> Index:
    """The index under plain names. It remembers the job's, for `with_job_names`."""
    names = [*index.model.aliases, *index.model.extra_state, *index.tensors]
    job_names = {strip_wrappers(name): name for name in sorted(names, key=len) if strip_wrappers(name) != name}
    return (
        rename_tensors(index, strip_wrappers).with_model(job_names={**index.model.job_names, **job_names})
        if job_names
        else index
    )


def with_job_names(index: Index) -> Index:
    """The index under the parameters' own names, which DeepSpeed's loaders want."""
    return rename_tensors(index, lambda name: index.model.job_names.get(name, name))


def make_renamer(rename: Rename, saved_names: Iterable[str]) -> Callable[[str], str]:
    """A user's `rename` as a function. A key of a mapping stands for a name's first parts."""
    if callable(rename):
        return rename
    pairs = sorted(((old.rstrip("."), new.rstrip(".")) for old, new in rename.items()), key=lambda p: -len(p[0]))

    def starts(name: str, old: str) -> bool:
        return not old or name == old or name.startswith(f"{old}.")

    def renamed(name: str) -> str:
        old, new = next((pair for pair in pairs if starts(name, pair[0])), ("", ""))
        return ".".join(filter(None, (new, name[len(old) :].removeprefix("."))))

    names = list(saved_names)
    if unused := [old for old, _ in pairs if not any(starts(name, old) for name in names)]:
        raise UsageError(
            f"rename: no name in the checkpoint is, or begins with, {listed(unused)}. The keys are the checkpoint's "
            "names, which `unickpt inspect --tensors` lists, and the values are the model's."
        )
    return renamed
