"""The same checkpoint under other names."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from unickpt.core.index import Index
from unickpt.core.names import unwrapped
from unickpt.core.tensor import Tensor
from unickpt.core.training import Group
from unickpt.errors import UsageError, listed

Rename = Mapping[str, str] | Callable[[str], str]  # from the checkpoint's names, or their first parts, to the model's


def renamed(index: Index, rename: Callable[[str], str]) -> Index:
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


def without_wrappers(index: Index) -> Index:
    """The index under plain names. It remembers the job's, for `with_job_names`."""
    names = [*index.model.aliases, *index.model.extra_state, *index.tensors]
    job_names = {unwrapped(name): name for name in sorted(names, key=len) if unwrapped(name) != name}
    return (
        renamed(index, unwrapped).with_model(job_names={**index.model.job_names, **job_names}) if job_names else index
    )


def with_job_names(index: Index) -> Index:
    """The index under the parameters' own names, which DeepSpeed's loaders want."""
    return renamed(index, lambda name: index.model.job_names.get(name, name))


def renamer(rename: Rename, saved_names: Iterable[str]) -> Callable[[str], str]:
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
