"""The same checkpoint under other names."""

from collections.abc import Callable
from dataclasses import replace

from unickpt.core.index import Group, Index, Tensor
from unickpt.core.names import unwrapped


def renamed(index: Index, rename: Callable[[str], str]) -> Index:
    """Of two tensors that get one name, the trained one is the parameter and the other a copy of it."""
    if all(rename(name) == name for name in (*index.tensors, *index.aliases, *index.extra_state)):
        return index
    tensors: dict[str, Tensor] = {}
    for tensor in index.tensors.values():
        name = rename(tensor.name)
        if name not in tensors or (tensor.role == "trained" and tensors[name].role != "trained"):
            tensors[name] = replace(tensor, name=name)
    return replace(
        index,
        tensors=tensors,
        aliases={rename(alias): rename(name) for alias, name in index.aliases.items() if rename(alias) not in tensors},
        absent=[name for name in map(rename, index.absent) if name not in tensors],
        extra_state={rename(name): values for name, values in index.extra_state.items()},
        stage_groups=[
            [Group(group.options, list(map(rename, group.names))) for group in groups] for groups in index.stage_groups
        ],
    )


def without_wrappers(index: Index) -> Index:
    """It remembers the job's names, for `with_job_names`."""
    names = [*index.aliases, *index.extra_state, *index.tensors]
    job_names = {unwrapped(name): name for name in sorted(names, key=len) if unwrapped(name) != name}
    return replace(renamed(index, unwrapped), job_names=index.job_names | job_names) if job_names else index


def with_job_names(index: Index) -> Index:
    """For DeepSpeed's own loaders, which want the parameters' own names."""
    return renamed(index, lambda name: index.job_names.get(name, name))
