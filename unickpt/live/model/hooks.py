"""Rehearses the module's `load_state_dict` on tensors without data, to see what its hooks do with each saved key."""

import copy
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch.nn import Module

from unickpt.core.index import Index
from unickpt.core.names import EXTRA_STATE, is_extra_state, to_state_dict_key
from unickpt.errors import UnickptError, UnsupportedEngineError, listed
from unickpt.live.adapters.base import Adapter
from unickpt.live.model.tensors import LiveModule, LiveTensor
from unickpt.live.objects import ObjectBuilder
from unickpt.live.optim.probe import is_plain

# Their hooks undo a wrapper or set up a layer, and change no name.
_LIBRARIES = (
    "torch.nn.modules.",
    "torch.distributed.",
    "transformer_engine.",
    "bitsandbytes.",
    "megatron.",
    "deepspeed.",
)
_SAME_VALUES = frozenset("to clone detach contiguous float double half bfloat16 type type_as".split())
_FEW_ELEMENTS = 16


@dataclass
class HookEffects:
    """What the hooks would do. Strings are the checkpoint's names."""

    sources: dict[LiveTensor, list[str]] = field(default_factory=dict)
    extra_sources: dict[int, str] = field(default_factory=dict)  # by the id of the module
    supplied: dict[LiveTensor, Any] = field(default_factory=dict)  # buffers for which a hook has made up a value
    computed: list[LiveTensor] = field(default_factory=list)  # others whose values a hook has changed
    excused: set[LiveTensor] = field(default_factory=set)  # they may be missing
    consumed: set[str] = field(default_factory=set)
    reported: tuple[list[str], list[str]] = field(default_factory=lambda: ([], []))  # missing and unexpected keys
    replay: Callable[[], object] = lambda: (
        None
    )  # lets them set their modules' attributes, once the weights are in place


def _is_users(function: Any) -> bool:
    function = getattr(function, "hook", function)
    return not (getattr(getattr(function, "func", function), "__module__", None) or "").startswith(_LIBRARIES)


def _has_hooks(root: Any) -> bool:
    return _is_users(type(root).load_state_dict) or any(
        _is_users(hook)
        for module in root.modules()
        for hook in (
            type(module)._load_from_state_dict,
            *module._load_state_dict_pre_hooks.values(),
            *module._load_state_dict_post_hooks.values(),
        )
    )


def run_post_hooks(module: Any, missing: list[str], unexpected: list[str]) -> None:
    """Runs the user's post-hooks, in torch's order. They may take keys out of the lists."""
    for child in module.children():
        run_post_hooks(child, missing, unexpected)
    for hook in filter(_is_users, module._load_state_dict_post_hooks.values()):
        hook(module, torch.nn.modules.module._IncompatibleKeys(missing, unexpected))


class _NeedsValues(Exception):
    """Names and shapes are not enough for the hooks. The text says why."""


def rehearse(index: Index, adapter: Adapter, renamed: Callable[[str], str], builder: ObjectBuilder) -> HookEffects:
    """Hooks that need the saved values get them, where this rank holds the whole model in any case."""
    root = getattr(adapter.live.root, "_orig_mod", adapter.live.root)
    if not _has_hooks(root):
        return HookEffects()
    is_whole = adapter.layout.tp == 1 and not adapter.is_sliced
    is_whole &= not any(tensor.window for tensor in adapter.live.tensors.values())
    versions = {_key(f"{name}.")[:-1]: each for name, each in index.model.module_versions.items()}
    for has_values in (False, True) if is_whole else (False,):
        rehearsal = _Rehearsal(adapter.live, has_values)
        entries = OrderedDict(rehearsal.placeholders(index, renamed, builder))
        vars(entries)["_metadata"] = builder.build(versions, "state dict")
        try:
            return rehearsal.run(root, entries)
        except _NeedsValues as error:
            cause = str(error)
    raise UnsupportedEngineError(
        f"The module's load_state_dict hooks cannot be run for this job: {cause}. Nothing was changed. Load before the "
        "model is sharded, or do their work in a custom_load_fn."
    )


@contextmanager
def _undoing_changes(root: Any) -> Iterator[dict[str, Any]]:
    """What a hook notes on its module may come from weights that are not loaded yet. It ends up in the dict."""
    before = [(module, dict(vars(module))) for module in root.modules()]
    changed: dict[str, Any] = {}
    try:
        yield changed
    finally:
        for number, (module, old) in enumerate(before):
            now = vars(module)
            changed |= {f"{number}.{key}": new for key, new in now.items() if key not in old or old[key] is not new}
            now.clear()
            now.update(old)


def _key(name: str) -> str:
    return to_state_dict_key(name).removeprefix("_orig_mod.")


class _Rehearsal(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    def __init__(self, live: LiveModule, has_values: bool) -> None:
        super().__init__()
        self._live, self._has_values = live, has_values
        self._effects = HookEffects()
        self._origins: dict[int, tuple[str, Any]] = {}  # by id; it holds the value too, so that the id stays its own
        self._names: dict[str, str] = {}  # by key
        self._absent: dict[str, LiveTensor] = {}  # by key
        self._data: dict[str, list[Any]] = defaultdict(list)  # by name; a change of `.data` leaves the version as it is
        self._replaced: set[str] = set()

    def placeholders(
        self, index: Index, renamed: Callable[[str], str], builder: ObjectBuilder
    ) -> Iterator[tuple[str, Any]]:
        """A hook may look at a version number or keep a buffer, so those have their values."""
        for name in index.model.names:
            if (key := self._live.local_key(renamed(name))) is None or _key(key) in self._names:
                continue
            if (tensor := index.model.find(name)) is None:
                saved = index.model.extra_state[index.model.aliases.get(name, name)][0]
                value = torch.empty(0, device="meta") if is_extra_state(name) else builder.build(saved, name)
            elif self._has_values or tensor.role == "buffer" or tensor.weight.numel <= _FEW_ELEMENTS:
                value = builder.tensor(tensor.weight, tensor.dtype)
            else:
                value = torch.empty(tensor.weight.shape, dtype=getattr(torch, tensor.dtype), device="meta")
            self._origins[id(value)] = index.model.aliases.get(name, name), value
            self._names[_key(key)] = index.model.aliases.get(name, name)
            yield _key(key), value

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if args and (origin := self._origins.get(id(args[0]))):
            is_data = function.__name__ in ("__get__", "__set__") and function.__self__.__name__ == "data"
            if is_data and result is None:
                self._replaced.add(origin[0])
            elif is_data or (function.__name__ in _SAME_VALUES and torch.is_tensor(result)):
                self._origins[id(result)] = origin[0], result
                self._data[origin[0]] += [result] if is_data else []
        return result

    def run(self, root: Any, entries: dict[str, Any]) -> HookEffects:
        try:
            with _undoing_changes(root) as changed:
                reported = self._load(root, entries)
        except UnickptError:
            raise
        except Exception as error:
            raise _NeedsValues(f"they fail with {type(error).__name__}: {str(error)[:100]}") from error
        derived = sorted({place.partition(".")[2] for place, value in changed.items() if not is_plain(value)})
        if derived and not self._has_values:
            raise _NeedsValues(f"they may compute {listed(derived)} from the saved values")
        if changed:
            self._effects.replay = partial(_Rehearsal(self._live, self._has_values)._load, root, entries)
        missing, unexpected = map(list, reported or (self._absent, ()))
        self._effects.reported = list(missing), list(unexpected)
        if missing or unexpected:
            with _undoing_changes(root):
                run_post_hooks(root, missing, unexpected)
        still_missing, still_unexpected = ({*map(to_state_dict_key, keys)} for keys in (missing, unexpected))
        self._effects.excused |= {member for key, member in self._absent.items() if key not in still_missing}
        if reported is not None and still_unexpected <= self._names.keys():
            self._effects.consumed = {name for key, name in self._names.items() if key not in still_unexpected}
        return self._effects

    def _load(self, root: Any, entries: dict[str, Any]) -> Any:
        own = copy.copy(entries)  # a load_state_dict of the user's may take keys out of it
        with ExitStack() as stack:
            stack.enter_context(mock.patch.object(Module, "_load_from_state_dict", self._visit_function()))
            for module in root.modules():  # they expect the weights to be there
                stack.enter_context(mock.patch.dict(module._load_state_dict_post_hooks, clear=True))
            load = type(root).load_state_dict
            with self:
                return (load if _is_users(load) else Module.load_state_dict)(root, own, strict=False)

    def _visit_function(self) -> Callable[..., None]:
        """It stands in for torch's own `_load_from_state_dict`, and copies nothing."""

        def visit(module: Any, entries: dict[str, Any], prefix: str, *rest: Any) -> None:
            _, _, missing, unexpected, _ = rest
            for hook in module._load_state_dict_pre_hooks.values():
                hook(entries, prefix, *rest)
            own = [key for key in (*module._parameters, *module._buffers) if (id(module), key) in self._live.slots]
            for key in own:
                member = self._live.slots[id(module), key]
                if prefix + key in entries:
                    self._receive(member, getattr(module, key), entries[prefix + key])
                else:
                    missing.append(prefix + key)
                    self._absent[to_state_dict_key(prefix + key)] = member
            if origin := self._origins.get(id(entries.get(prefix + EXTRA_STATE, module))):
                self._effects.extra_sources[id(module)] = origin[0]
            is_stateful = type(module).set_extra_state is not Module.set_extra_state
            known = {*own, *module._modules, *([EXTRA_STATE] if is_stateful else [])}
            unexpected += [k for k in entries if k.startswith(prefix) and k[len(prefix) :].split(".")[0] not in known]

        return visit

    def _is_unchanged(self, name: str, value: Any) -> bool:
        return name not in self._replaced and not any(each._version for each in (value, *self._data[name]))

    def _receive(self, member: LiveTensor, current: Any, value: Any) -> None:
        if member.role == "buffer":  # a hook may have replaced it by one of the saved shape
            member.tensor = current
        if (origin := self._origins.get(id(value))) and self._is_unchanged(origin[0], value):
            self._effects.sources.setdefault(member, []).append(origin[0])
        elif not value.is_meta and value.data_ptr() == current.data_ptr():
            self._effects.excused.add(member)
        elif member.role == "buffer" and not value.is_meta and value.shape == current.shape:
            self._effects.supplied[member] = value
        else:
            self._effects.computed.append(member)
