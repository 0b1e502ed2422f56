"""Find the optimizers in a state dict, and give their state the model's names."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from unickpt.core.dtypes import FLOATS
from unickpt.core.geometry import Shape
from unickpt.core.names import find_first_holders, is_extra_state, is_parameter_name, strip_wrappers
from unickpt.core.objects import StoredTensor, fingerprint
from unickpt.core.optimizer_state import open_state, without_params
from unickpt.core.training import Group
from unickpt.formats.pytorch.details import SavedOptimizer
from unickpt.formats.pytorch.tree import Path, is_tensor, join_path, nest_entries
from unickpt.training.positional import Names, Positional, Unmatched, list_matched, match_by_order, match_by_shapes

# Keys that were joined with dots, by the job or by Megatron-Core.
_FLATTENED = re.compile(
    r"(?<![^.])((?:\w{1,40}_)?opt(?:im|imi[sz]ers?)?(?:_\w{1,40})?)\.(state|param_groups|distributed)(?:\.|$)",
    re.IGNORECASE,
)
_LISTS_OF_NAMES = ("params", "param_names")
# For optimizers by key, and the names that are taken: the names of each, or why it has none.
NamePositions = Callable[[dict[str, Positional], set[str]], dict[str, Names | str]]
_BUFFERS = ("running_mean", "running_var", "inv_freq", "masked_bias", "cos_cached", "sin_cached")


class Entry(NamedTuple):
    """A leaf of an optimizer's state dict."""

    path: Path
    section: str  # state, param_groups or distributed
    rest: Path  # within the section
    value: Any


@dataclass
class Optimizer:
    """State and groups, by the parameters' names."""

    states: dict[str, dict[str, Any]] = field(default_factory=dict)
    groups: list[Group] = field(default_factory=list)
    paths: set[Path] = field(default_factory=set)  # the entries that it accounts for
    unmatched: dict[str, str] = field(default_factory=dict)  # why an optimizer cannot be tied to the model, by its key
    is_flattened: bool = False  # Megatron-Core's distributed optimizer, in buckets
    saved: list[SavedOptimizer] = field(default_factory=list)  # those that it was joined from, and those by position

    @property
    def names(self) -> set[str]:
        return {*self.states, *(name for group in self.groups for name in group.names)}

    def add_positional(self, saved: Positional, names: Names) -> None:
        for options, states, group in zip(saved.options, saved.states, names, strict=True):
            self.groups.append(Group(options, list_matched([group])))
            self.states |= {name: state for name, state in zip(group, states, strict=True) if name and state}


def find_entries(entries: dict[Path, Any]) -> dict[str, list[Entry]]:
    """The optimizers' entries, by the key of each."""
    roots = {path[:at] for path in entries for at, key in enumerate(path) if key == "param_groups"}
    found: dict[str, list[Entry]] = defaultdict(list)
    for path, value in entries.items():
        at = next((at for at, key in enumerate(path) if key in ("state", "param_groups") and path[:at] in roots), None)
        if at is not None:
            found[join_path(path[:at])].append(Entry(path, path[at], path[at + 1 :], value))
        elif "model" not in path[:-1] and (match := _FLATTENED.search(text := join_path(path))):
            rest = text[match.end() :]
            found[text[: match.end(1)]].append(Entry(path, match[2], (rest,) if rest else (), value))
    return found


def list_candidate_names(found: dict[str, list[Entry]]) -> set[str]:
    """What the optimizers call their parameters, as far as that can be told without the model."""
    names: list[Any] = []
    for _, section, rest, value in (entry for entries in found.values() for entry in entries):
        if section == "state" and rest:
            names.append(rest[0] if len(rest) > 1 else str(rest[0]).rpartition(".")[0])
        elif section == "param_groups" and not rest:
            names += [name for group in value for key in _LISTS_OF_NAMES for name in group.get(key) or ()]
    return {strip_wrappers(name) for name in names if isinstance(name, str)}


def read_optimizers(
    found: dict[str, list[Entry]], model: dict[str, Any], job_names: dict[str, str], name_positions: NamePositions
) -> Optimizer:
    """All optimizers as one. If two claim a parameter, one is another model's, and nothing says which.

    `job_names` has the optimizer's name for each of the model's keys that differs from it.
    """
    parameters, keys = (
        {job_names.get(key, key): value for key, value in model.items()},
        {v: k for k, v in job_names.items()},
    )
    read = {key: _read(entries, parameters) for key, entries in found.items()}
    claims = Counter(name for optimizer in read.values() if optimizer for name in optimizer.names)
    joined = Optimizer(is_flattened=any(entry.section == "distributed" for each in found.values() for entry in each))
    positional: dict[str, Positional] = {}
    for key, optimizer in read.items():
        if optimizer and all(claims[name] == 1 for name in optimizer.names):
            own = range(len(joined.groups), len(joined.groups) + len(optimizer.groups))
            joined.states |= {keys.get(name, name): states for name, states in optimizer.states.items()}
            joined.groups += [Group(each.options, [keys.get(n, n) for n in each.names]) for each in optimizer.groups]
            joined.paths |= optimizer.paths
            joined.saved.append(SavedOptimizer(_root(found[key]), groups=own))
        elif by_position := _positional(key, found[key]):
            positional[key] = by_position
        else:
            joined.unmatched[key] = "is saved under names that are not this model's alone"
    for key, names in name_positions(positional, joined.names).items():
        own = range(len(joined.groups), len(joined.groups) + len(positional[key].options))
        joined.saved.append(SavedOptimizer(_root(found[key]), positional[key], names, groups=own))
        if isinstance(names, str):
            joined.unmatched[key] = f"is saved by position, and {names}"
        else:
            joined.add_positional(positional[key], names)
            joined.paths |= {entry.path for entry in found[key] if entry.section != "state" or _position(entry)}
    if len(joined.groups) == 1 and not joined.groups[0].names:
        joined.groups[0].names.extend(joined.states)
    return joined


def _root(entries: list[Entry]) -> Path:
    """Empty where the keys were joined with dots."""
    path, section, rest, _ = entries[0]
    return path[: -len(rest) - 1] if path[-len(rest) - 1 :] == (section, *rest) else ()


def _position(entry: Entry) -> Path:
    """A state's number and its path within it; empty for an entry of no one parameter."""
    rest = tuple(entry.rest[0].split(".", 1)) if len(entry.rest) == 1 and type(entry.rest[0]) is str else entry.rest
    return (int(rest[0]), *rest[1:]) if rest and str(rest[0]).isdecimal() else ()


def _positional(key: str, entries: list[Entry]) -> Positional | None:
    groups = _saved_groups(entries, {})
    members = [member for group in groups for member in group.get("params") or ()]
    if not members or any("param_names" in group for group in groups) or {*map(type, members)} != {int}:
        return None
    states = nest_entries({at: each.value for each in entries if each.section == "state" and (at := _position(each))})
    if not states.keys() <= set(members) or not all(isinstance(state, dict) for state in states.values()):
        return None
    by_group = [[open_state(states.get(member, {})) for member in group.get("params") or ()] for group in groups]
    return Positional(key or "its optimizer", [without_params(group) for group in groups], by_group)


def _read(entries: list[Entry], model: dict[str, Any]) -> Optimizer | None:
    """None unless it names parameters of this model."""
    optimizer = Optimizer(paths={entry.path for entry in entries})
    if (numbered := _add_groups(optimizer, _saved_groups(entries, model))) is None:
        return None
    states: dict[Path, Any] = {}
    for path, section, rest, value in entries:
        if section != "state" or not rest or (isinstance(value, dict) and not value):
            continue
        if place := _place(rest, numbered, model):
            states[place] = value
        elif "." in join_path(rest) or str(rest[0]).isdecimal():
            return None
        else:  # of no one parameter
            optimizer.paths.discard(path)
    optimizer.states = {name: open_state(state) for name, state in nest_entries(states).items()}
    names = optimizer.names
    if (names and names.isdisjoint(model)) or not all(is_tensor(model.get(name)) for name in optimizer.states):
        return None
    return optimizer


def _add_groups(optimizer: Optimizer, groups: list[dict[str, Any]]) -> dict[str, str] | None:
    """Returns the name of each parameter that they list by number; None if they give no names."""
    numbered: dict[str, str] = {}
    for group in groups:
        members = list(group.get("params") or ())
        if members and not isinstance(members[0], str):
            if "param_names" not in group:
                return None
            numbered |= zip(map(str, members), map(strip_wrappers, group["param_names"]), strict=True)
            members = group["param_names"]
        options = {key: value for key, value in group.items() if key not in _LISTS_OF_NAMES}
        optimizer.groups.append(Group(options, [strip_wrappers(name) for name in members]))
    return numbered


def _saved_groups(entries: list[Entry], model: dict[str, Any]) -> list[dict[str, Any]]:
    """They come as one list, or field by field: for each group, or for each parameter."""
    groups: list[dict[str, Any]] = []
    by_owner: dict[str, dict[str, Any]] = defaultdict(dict)
    for _, section, rest, value in entries:
        if section == "param_groups" and rest:
            owner, _, key = join_path(rest).rpartition(".")
            by_owner[owner][key] = value
        elif section == "param_groups":
            groups += value
    by_options: dict[bytes, dict[str, Any]] = {}
    for owner, options in by_owner.items():
        if owner in model:
            by_options.setdefault(fingerprint(options), options | {"params": []})["params"].append(owner)
        else:
            groups.append(options)
    return [*groups, *by_options.values()]


def _place(rest: Path, numbered: dict[str, str], model: dict[str, Any]) -> Path | None:
    """The parameter and the state that an entry belongs to, and its path within that state."""
    text = strip_wrappers(join_path(rest))
    owner, _, state = text.rpartition(".")
    if owner in numbered or owner in model:
        return numbered.get(owner, owner), state
    state, _, owner = text.partition(".")
    if owner in model:  # Megatron-Core puts the state first
        return owner, state
    owner = strip_wrappers(str(rest[0]))
    if len(rest) > 2 and (owner in numbered or owner in model):
        return numbered.get(owner, owner), str(rest[1]), *rest[2:]
    return None


def name_positions(
    model: dict[str, Any], is_ordered: bool, has_rivals: bool, optimizers: dict[str, Positional], taken: set[str]
) -> dict[str, Names | str]:
    """The names of each, or why it has none. With `has_rivals` the file holds other models too."""
    parameters = (
        {name: shape for name, shape in _parameters(model, is_ordered).items() if name not in taken}
        if optimizers
        else {}
    )
    found: dict[str, Names | str] = {}
    for key, optimizer in optimizers.items():
        try:
            found[key] = (match_by_order if is_ordered else match_by_shapes)(optimizer, parameters)
        except Unmatched as error:
            found[key] = str(error)
    claims = Counter(name for names in found.values() if not isinstance(names, str) for name in list_matched(names))
    is_partial = has_rivals and any(is_parameter_name(name) and name not in claims for name in parameters)
    for key, names in found.items():
        if not isinstance(names, str) and (is_partial or any(claims[name] > 1 for name in list_matched(names))):
            found[key] = "more than one match fits: it may be another model's"
    return found


def _parameters(model: dict[str, Any], is_ordered: bool) -> dict[str, Shape]:
    """A state dict does not tell parameters from buffers, and lists a tied one under each of its names."""
    tensors = {
        name: value
        for name, value in model.items()
        if is_tensor(value) and (value.dtype in FLOATS or "complex" in value.dtype)
        if not is_extra_state(name) and not name.endswith(_BUFFERS)
    }
    tied = dict(find_first_holders({name: _address(value) or name for name, value in tensors.items() if is_ordered}))
    return {name: value.shape for name, value in tensors.items() if name not in tied}


def _address(value: Any) -> Hashable:
    if isinstance(value, StoredTensor):
        return value.span.size and (value.span, value.shape)
    return value.pieces and (next(value.pieces[0].copies[0].runs()), value.shape)
