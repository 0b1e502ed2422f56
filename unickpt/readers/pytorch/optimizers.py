"""Finds the optimizer in a state dict, and gives its state the parameters' names."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from unickpt.model.index import Group
from unickpt.model.objects import Inert, fingerprint
from unickpt.readers.pytorch.names import unwrapped
from unickpt.readers.pytorch.saved import Path, dotted

_SECTION = re.compile(r"((?:[^.]+\.)*?[^.]*opt[^.]*)\.(state|param_groups|distributed)(?:\.(.+))?", re.IGNORECASE)
_LISTS_OF_NAMES = ("params", "param_names")
MEGATRON_CORE_MASTERS = ("fp32_param", "param")


@dataclass
class Optimizer:
    states: dict[str, dict[str, Any]] = field(default_factory=lambda: defaultdict(dict))
    groups: list[Group] = field(default_factory=list)
    paths: set[Path] = field(default_factory=set)  # the entries that it accounts for
    is_unnamed: bool = False
    is_flattened: bool = False  # Megatron-Core's distributed optimizer, in buckets


def find_entries(entries: dict[Path, Any]) -> dict[Path, tuple[str, Path]]:
    """Those of an optimizer, each with its section and the path within that."""
    roots = {path[:at] for path in entries for at, key in enumerate(path) if key == "param_groups"}
    found: dict[Path, tuple[str, Path]] = {}
    for path in entries:
        at = next((at for at, key in enumerate(path) if key in ("state", "param_groups") and path[:at] in roots), None)
        if at is not None:
            found[path] = path[at], path[at + 1 :]
        elif match := _SECTION.fullmatch(dotted(path)):  # flattened by the job, or by Megatron-Core
            found[path] = match[2], (match[3],) if match[3] else ()
    return found


def candidate_names(entries: dict[Path, Any], found: dict[Path, tuple[str, Path]]) -> set[str]:
    """What the optimizer calls its parameters, as far as that can be told without the model."""
    rests = [rest for section, rest in found.values() if section == "state" and rest]
    names = [str(rest[0]) if len(rest) > 1 else str(rest[0]).rpartition(".")[0] for rest in rests]
    groups = [group for path, place in found.items() if place == ("param_groups", ()) for group in entries[path]]
    names += [name for group in groups for key in _LISTS_OF_NAMES for name in group.get(key) or ()]
    return {unwrapped(name) for name in names if isinstance(name, str)}


def read_optimizer(entries: dict[Path, Any], found: dict[Path, tuple[str, Path]], names: set[str]) -> Optimizer:
    optimizer = Optimizer(paths=set(found))
    numbered: dict[int, str] = {}
    loose: dict[str, dict[str, Any]] = defaultdict(dict)  # groups whose fields are entries of their own
    saved_groups: list[dict[str, Any]] = []
    for path, (section, rest) in found.items():
        if section == "distributed":
            optimizer.is_flattened = True
        elif section == "param_groups" and rest:
            owner, _, key = dotted(rest).rpartition(".")
            loose[owner][key] = entries[path]
        elif section == "param_groups":
            saved_groups += entries[path]
    by_options: dict[bytes, dict[str, Any]] = {}
    for owner, options in loose.items():
        if owner in names:
            by_options.setdefault(fingerprint(options), options | {"params": []})["params"].append(owner)
        else:
            saved_groups.append(options)
    for group in [*saved_groups, *by_options.values()]:
        members = list(group.get("params") or ())
        if members and not isinstance(members[0], str):
            optimizer.is_unnamed |= "param_names" not in group
            numbered |= dict(zip(members, group.get("param_names") or (), strict=False))
            members = list(group.get("param_names") or ())
        options = {key: value for key, value in group.items() if key not in _LISTS_OF_NAMES}
        optimizer.groups.append(Group(options, [unwrapped(name) for name in members]))
    for path, (section, rest) in found.items():
        if section == "state" and rest:
            _add_state(optimizer, path, rest, entries[path], numbered, names)
    if len(optimizer.groups) == 1 and not optimizer.groups[0].names:
        optimizer.groups[0].names = list(optimizer.states)
    optimizer.is_unnamed |= not optimizer.states.keys() <= names
    return optimizer


def _add_state(
    optimizer: Optimizer, path: Path, rest: Path, value: Any, numbered: dict[int, str], names: set[str]
) -> None:
    if isinstance(value, dict) and not value:
        return
    text = dotted(rest)
    first, _, after_first = text.partition(".")
    before_last, _, last = text.rpartition(".")
    if first.isdecimal() and int(first) in numbered and "." not in after_first:
        optimizer.states[unwrapped(numbered[int(first)])][last] = value
    elif unwrapped(before_last) in names:
        optimizer.states[unwrapped(before_last)][last] = value
    elif after_first in names:  # Megatron-Core puts the state first
        optimizer.states[after_first][first] = value
    elif len(rest) > 2 and unwrapped(str(rest[0])) in names:
        optimizer.states[unwrapped(rest[0])][str(rest[1])] = Inert("nested")
    elif first.isdecimal() or before_last:
        optimizer.is_unnamed = True
    else:
        optimizer.paths.discard(path)
