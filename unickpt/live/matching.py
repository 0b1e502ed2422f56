"""Pairs the model's names with the checkpoint's."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from unickpt.core.index import Index, Tensor
from unickpt.core.names import unwrapped
from unickpt.errors import UnsupportedEngineError, UsageError, listed
from unickpt.live.deepspeed.module import LiveModule, LiveTensor
from unickpt.live.hooks import HookEffects
from unickpt.live.request import Rename
from unickpt.transfer.reader import ViewReader
from unickpt.transfer.samples import are_alike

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


def saved_names(index: Index) -> list[str]:
    return [*index.tensors, *index.aliases, *index.extra_state]


def match(index: Index, live: LiveModule, rename: Rename, hooks: HookEffects, reader: ViewReader) -> Matches:
    names = saved_names(index)
    renamed = renamer(rename, names)
    matches = Matches({}, used=set(hooks.consumed))
    for name in names:
        owner = index.aliases.get(name, name)
        if (other := matches.saved_as.setdefault(renamed(name), owner)) != owner:
            raise UsageError(f"rename: it gives both {other} and {name} the name {renamed(name)}.")
    for name, job_name in index.job_names.items():
        if name in index.tensors or name in index.aliases:
            matches.saved_as.setdefault(renamed(job_name), index.aliases.get(name, name))
    for name in index.extra_state:  # Transformer Engine 1.6 and 1.7 keep attention's one module further in
        for old, new in (_ATTENTION_KEYS, _ATTENTION_KEYS[::-1]):
            matches.saved_as.setdefault(renamed(name).replace(old, new), name)
    _see_through_wrappers(matches.saved_as, live)
    for keys, owner in live.stateful:
        if id(owner) in hooks.extra_sources:
            matches.saved_as[keys[0]] = hooks.extra_sources[id(owner)]
    taken = {name for names in hooks.sources.values() for name in names}
    for member in live.tensors.values():
        by_name = [matches.saved_as[name] for name in member.names if name in matches.saved_as]
        saved = _sources(index, member, [name for name in by_name if name not in taken], hooks)
        found = list({tensor.name: tensor for tensor in map(index.find, saved) if tensor}.values())
        if found:
            chosen = matches.tensors[member] = max(
                found, key=lambda tensor: (tensor.role == "trained", len(tensor.states))
            )
            matches.used.update(tensor.name for tensor in found)
            matches.untied += [
                f"{chosen.name} and {other.name}"
                for other in found
                if other is not chosen
                and other.role == chosen.role
                and not are_alike(chosen.weight, other.weight, reader)
            ]
    for keys in [*(keys for keys, _ in live.stateful), live.custom_keys]:
        matches.used.update(matches.saved_as[key] for key in keys if key in matches.saved_as)
    return matches


def _see_through_wrappers(saved_as: dict[str, str], live: LiveModule) -> None:
    """Either side may be compiled, or wrapped for activation checkpointing."""
    keys = [name for member in live.tensors.values() for name in member.names]
    if unmatched := [key for key in (*keys, *(key for own, _ in live.stateful for key in own)) if key not in saved_as]:
        plain = {unwrapped(key): name for key, name in reversed(saved_as.items())}
        saved_as |= {key: plain[unwrapped(key)] for key in unmatched if unwrapped(key) in plain}


def _sources(index: Index, member: LiveTensor, by_name: list[str], hooks: HookEffects) -> list[str]:
    """ZeRO's masters bear the parameters' own names, whatever hooks make of the state dict."""
    if member in hooks.supplied:
        return []
    masters = [name for name in by_name if name in index.tensors and index.tensors[name].role == "trained"]
    if member in hooks.computed and not (masters and index.layout.zero_stage):
        raise UnsupportedEngineError(
            f"A load_state_dict hook computes {member.name} from the saved tensors, and unickpt follows only hooks "
            "that rename them. Nothing was changed. Resume once on the layout that saved it, where DeepSpeed's own "
            "load runs the hook, and save; or do its work in a custom_load_fn."
        )
    if member not in hooks.sources:
        return by_name
    is_copy = not any((tensor := index.find(name)) and tensor.role == "trained" for name in hooks.sources[member])
    return [*hooks.sources[member], *(masters if is_copy else ())]
