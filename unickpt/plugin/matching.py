"""Pairs the model's names with the checkpoint's."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import numpy as np

from unickpt.errors import UsageError, listed
from unickpt.model.index import Index, Tensor
from unickpt.plugin.adapter.module import LiveModule, LiveTensor
from unickpt.plugin.request import Rename
from unickpt.readers.deepspeed.samples import sample_range
from unickpt.transfer.reader import Reader

_ATTENTION_KEYS = ("core_attention._extra_state", "core_attention.fused_attention._extra_state")


def renamer(rename: Rename, saved_names: Iterable[str]) -> Callable[[str], str]:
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


@dataclass
class Matches:
    """For one rank. Values are the checkpoint's names."""

    saved_as: dict[str, str]  # by the model's name
    tensors: dict[LiveTensor, Tensor] = field(default_factory=dict)
    used: set[str] = field(default_factory=set)
    untied: list[str] = field(default_factory=list)


def match(index: Index, live: LiveModule, rename: Rename, reader: Reader) -> Matches:
    names = [*index.tensors, *index.aliases, *index.extra_state]
    renamed = renamer(rename, names)
    matches = Matches({})
    for name in names:
        owner = index.aliases.get(name, name)
        if (other := matches.saved_as.setdefault(renamed(name), owner)) != owner:
            raise UsageError(f"rename: it gives both {other} and {name} the name {renamed(name)}.")
    for name in index.extra_state:  # Transformer Engine 1.6 and 1.7 keep attention's one module further in
        for old, new in (_ATTENTION_KEYS, _ATTENTION_KEYS[::-1]):
            matches.saved_as.setdefault(renamed(name).replace(old, new), name)
    for member in live.tensors.values():
        saved = dict.fromkeys(matches.saved_as[name] for name in member.names if name in matches.saved_as)
        found = [index.tensors[name] for name in saved if name in index.tensors]
        if found:
            chosen = matches.tensors[member] = max(
                found, key=lambda tensor: (tensor.role == "trained", len(tensor.states))
            )
            matches.used.update(tensor.name for tensor in found)
            matches.untied += [
                f"{chosen.name} and {other.name}"
                for other in found
                if other is not chosen and other.role == chosen.role and not _are_alike(chosen, other, reader)
            ]
    for keys in [*(keys for keys, _ in live.stateful), live.custom_keys]:
        matches.used.update(matches.saved_as[key] for key in keys if key in matches.saved_as)
    return matches


def _are_alike(one: Tensor, other: Tensor, reader: Reader) -> bool:
    if one.weight.shape != other.weight.shape:
        return False
    elements = sample_range(range(one.weight.numel))
    first, second = (reader.read(tensor.weight, elements, "float64") for tensor in (one, other))
    return np.array_equal(first, second, equal_nan=True)
