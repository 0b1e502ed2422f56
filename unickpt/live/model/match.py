"""Pair the model's tensors with the checkpoint's, and compare their ties."""

from collections import defaultdict
from dataclasses import dataclass, field

from unickpt.core.edits import Rename, make_renamer
from unickpt.core.index import Index
from unickpt.core.names import strip_wrappers
from unickpt.core.tensor import Tensor
from unickpt.core.view import View
from unickpt.core.view_ops import narrow
from unickpt.distributed.communicator import Communicator
from unickpt.errors import UnsupportedEngineError, UsageError
from unickpt.formats.pytorch.read.adapters import find_parameter_names
from unickpt.frameworks.transformer_engine.modules import list_other_keys
from unickpt.live.model.hooks import HookEffects
from unickpt.live.model.tensors import LiveModule, LiveTensor
from unickpt.transfer.compare import are_equal

_WRAPPERS_OF_ALL = ("module.", "_forward_module.")


@dataclass
class Matches:
    """One rank's pairs of live and saved tensors. Values are the checkpoint's names."""

    saved_as: dict[str, str]  # by the model's name
    tensors: dict[LiveTensor, Tensor] = field(default_factory=dict)
    used: set[str] = field(default_factory=set)
    joined: list[tuple[str, str]] = field(default_factory=list)  # saved apart, and one tensor in the model


def match(index: Index, live: LiveModule, rename: Rename, hooks: HookEffects) -> Matches:
    matches = Matches(_saved_names(index, rename), used=set(hooks.consumed))
    _see_through_wrappers(matches.saved_as, live)
    for keys, owner in live.stateful:
        if id(owner) in hooks.extra_sources:
            matches.saved_as[keys[0]] = hooks.extra_sources[id(owner)]
    taken = {name for names in hooks.sources.values() for name in names}
    for member in live.tensors.values():
        by_name = [matches.saved_as[name] for name in member.names if name in matches.saved_as]
        saved = _sources(index, member, [name for name in by_name if name not in taken], hooks)
        if found := {tensor.name: tensor for tensor in map(index.model.find, saved) if tensor}:
            _pair(matches, member, list(found.values()), member in hooks.sources)
    for keys in [*(keys for keys, _ in live.stateful), live.custom_keys]:
        matches.used.update(matches.saved_as[key] for key in keys if key in matches.saved_as)
    return matches


def _saved_names(index: Index, rename: Rename) -> dict[str, str]:
    """By every name that the model may have for them."""
    model, renamed, saved_as = index.model, make_renamer(rename, index.model.names), dict[str, str]()
    for name in model.names:
        owner = model.aliases.get(name, name)
        if (other := saved_as.setdefault(renamed(name), owner)) != owner:
            raise UsageError(f"rename: it gives both {other} and {name} the name {renamed(name)}.")
    for name, job_name in model.job_names.items():
        if name in model.tensors or name in model.aliases:
            saved_as.setdefault(renamed(job_name), model.aliases.get(name, name))
    for name in model.extra_state:
        for key in list_other_keys(renamed(name)):
            saved_as.setdefault(key, name)
    return saved_as


def _pair(matches: Matches, member: LiveTensor, found: list[Tensor], is_hooked: bool) -> None:
    """A tied tensor may find several. So may one that a hook fills from another key than its master's."""
    chosen = matches.tensors[member] = max(found, key=lambda tensor: (tensor.role == "trained", len(tensor.states)))
    matches.used.update(tensor.name for tensor in found)
    rivals = [other for other in found if other is not chosen and (other.role == chosen.role or not is_hooked)]
    matches.joined += [(chosen.name, other.name) for other in rivals]


def _see_through_wrappers(saved_as: dict[str, str], live: LiveModule) -> None:
    """Either side may be compiled, or wrapped for activation checkpointing. The saved one may be DDP's."""
    keys = [name for member in live.tensors.values() for name in member.names]
    if unmatched := [key for key in (*keys, *(key for own, _ in live.stateful for key in own)) if key not in saved_as]:
        plain = {strip_wrappers(key): name for key, name in reversed(saved_as.items())}
        for prefix in _WRAPPERS_OF_ALL:
            if all(key.startswith(prefix) for key in plain) and plain.keys().isdisjoint(map(strip_wrappers, keys)):
                plain = {key.removeprefix(prefix): name for key, name in plain.items()}
        trained = [
            strip_wrappers(name) for each in live.tensors.values() if each.role == "trained" for name in each.names
        ]
        for names in (trained, list(map(strip_wrappers, unmatched))):  # PEFT's keys lack the adapter's name
            used = {plain[name] for name in map(strip_wrappers, keys) if name in plain}
            plain |= {
                name: plain[key]
                for key, name in find_parameter_names(plain, {*names}).items()
                if plain[key] not in used
            }
        saved_as |= {key: plain[strip_wrappers(key)] for key in unmatched if strip_wrappers(key) in plain}


def _sources(index: Index, member: LiveTensor, by_name: list[str], hooks: HookEffects) -> list[str]:
    """ZeRO's masters bear the parameters' own names, whatever hooks make of the state dict."""
    if member in hooks.supplied:
        return []
    masters = [name for name in by_name if name in index.tensors and index.tensors[name].role == "trained"]
    if member in hooks.computed and not (masters and index.layout.zero_stage):
        raise UnsupportedEngineError(
            f"A load_state_dict hook computes {member.name} from the saved tensors, and unickpt follows only hooks "
            "that rename them. Nothing was changed. Resume once on the layout that saved it, where the trainer's own "
            "load runs the hook, and save; or do its work in a custom_load_fn."
        )
    if member not in hooks.sources:
        return by_name
    is_copy = not any((tensor := index.model.find(name)) and tensor.role == "trained" for name in hooks.sources[member])
    return [*hooks.sources[member], *(masters if is_copy else ())]


def find_lost_ties(matches: Matches) -> list[str]:
    """The parameters that the job trains apart, and that the run trained as one."""
    holders: dict[str, list[str]] = defaultdict(list)
    for member, tensor in matches.tensors.items():
        if member.role == tensor.role == "trained":
            holders[tensor.name].append(member.name)
    return [" and ".join(names) for names in holders.values() if len(names) > 1]


def find_unequal_pairs(index: Index, pairs: list[tuple[str, str]], comm: Communicator) -> list[str]:
    """Those pairs of saved tensors that differ in any element. Every rank calls it, and reads its share of the rows."""

    def compare() -> list[tuple[str, str]]:
        return [pair for pair in pairs if not _are_shares_equal(index.tensors[pair[0]], index.tensors[pair[1]], comm)]

    unequal = {pair for own in comm.gather(comm.on_all_ranks(compare)) for pair in own} if pairs else set()
    return [" and ".join(pair) for pair in pairs if pair in unequal]


def _are_shares_equal(chosen: Tensor, other: Tensor, comm: Communicator) -> bool:
    """A copy that was saved without a master equals the 16-bit weight, not its master."""
    view = chosen.working if chosen.working and other.role != "trained" else chosen.weight
    return view.shape == other.weight.shape and are_equal(_take_share(view, comm), _take_share(other.weight, comm))


def _take_share(view: View, comm: Communicator) -> View:
    if not view.shape:
        return view
    start, stop = (view.shape[0] * rank // comm.size for rank in (comm.rank, comm.rank + 1))
    return narrow(view, 0, start, stop - start)
