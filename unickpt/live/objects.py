"""Builds the real objects of client state, schedulers and extra state, from an allow-list."""

import enum
import importlib
import re
from collections import OrderedDict
from contextlib import suppress
from dataclasses import replace
from functools import reduce
from typing import Any

import torch

from unickpt.containers import trust
from unickpt.core.dtypes import itemsize
from unickpt.core.objects import Global, Inert, LargeBytes, Size, Storage, StoredTensor, is_long_and_flat, walk
from unickpt.core.view import View
from unickpt.errors import UnickptError, UnsafeCheckpointError, UnsupportedCheckpointError, listed
from unickpt.live.fill import to_host_array
from unickpt.transfer.reader import ViewReader
from unickpt.transfer.values import read_bytes, to_numpy

# Other known classes are only allocated and given their attributes, and other known functions are only named.
_MAY_BE_CALLED = frozenset(
    "builtins collections copyreg _codecs io _io random pathlib datetime decimal fractions numpy types array".split()
)
_CALLABLE_IN_TORCH = ("device", "Size", "Generator", "_get_layout", "TorchVersion")
# These would take any bytes for addresses, or any size.
_RAW_ARRAYS = re.compile(r"(numpy|torch)\..*\b((nd|rec|char|Masked)[aA]rray|matrix|Tensor)")
_GETATTR = Global("builtins", "getattr")
_LARGEST_RANGE = 1 << 24


def untrusted_error(path: str, places: dict[str, str]) -> UnsafeCheckpointError:
    """The refusal. `places` says, by name, which part of the checkpoint refers to each class or function."""
    names, parts = sorted(places), list(dict.fromkeys(places.values()))
    flags = " ".join(f"--trust {name}" for name in names)
    return UnsafeCheckpointError(
        f"{path}: its {listed(parts)} refers to {', '.join(names)}, and rebuilding that would run its code. If you "
        f"trust it, pass trust={names!r} to unickpt.load or install, or launch with `-m unickpt.run {flags} SCRIPT`, "
        f"or call torch.serialization.add_safe_globals([{', '.join(name.rpartition('.')[2] for name in names)}]) first."
    )


class ObjectBuilder:
    """Builds real objects. Once it has noted one in `untrusted` it leaves them inert, so that all get named."""

    def __init__(self, path: str, trusted: frozenset[str], reader: ViewReader) -> None:
        self.untrusted: dict[str, str] = {}
        self._path = path
        self._trusted = trusted
        self._reader = reader
        self._registered: dict[str, Any] = {}
        for entry in getattr(torch.serialization, "get_safe_globals", list)():
            value, name = entry if isinstance(entry, tuple) else (entry, None)
            self._registered[name or f"{value.__module__}.{value.__qualname__}"] = value

    def build(self, root: Any, what: str, ready: dict[int, Any] | None = None) -> Any:
        """New objects for inert data, except for those that `ready` has by the id of their inert form."""
        self._made: dict[int, Any] = dict(ready or {})
        self._what = what
        try:
            with torch.sparse.check_sparse_tensor_invariants():
                built = self._build(root)
                torch._utils._validate_loaded_sparse_tensors()
            return built
        except UnickptError:
            raise
        except Exception as error:
            raise UnsupportedCheckpointError(
                f"{self._path}: its {what} cannot be rebuilt ({type(error).__name__}: {str(error)[:200]}). Run the "
                "job with the packages and classes that saved it."
            ) from error

    def build_what_may_be(self, entries: dict[Any, Any]) -> dict[Any, Any]:
        """The entries, without those that are not trusted or cannot be rebuilt."""
        built: dict[Any, Any] = {}
        before = self.untrusted
        for key, value in entries.items():
            self.untrusted = {}
            with suppress(UnsafeCheckpointError, UnsupportedCheckpointError):
                entry = self.build({key: value}, str(key))
                built |= {} if self.untrusted else entry
        self.untrusted = before
        return built

    def vet(self, root: Any, what: str) -> None:
        """Notes the untrusted names in data that other code is going to unpickle."""
        self._what = what
        for found, _ in walk(root):
            if isinstance(found, Global):
                self._is_trusted(found)
            elif isinstance(found, Inert) and _RAW_ARRAYS.fullmatch(found.kind) and found.kind not in self._trusted:
                self.untrusted.setdefault(found.kind, what)

    def tensor(self, view: View, dtype: str | None = None) -> Any:
        tensor = torch.empty(view.shape, dtype=getattr(torch, dtype or view.dtype), device="cpu")
        if view.numel:
            self._reader.read_into(view, 0, to_host_array(tensor))
        return tensor

    def _is_trusted(self, name: Global) -> bool:
        is_trusted = self._is_vouched_for(name) or trust.is_known(name)
        if not is_trusted:
            self.untrusted.setdefault(str(name), self._what)
        return is_trusted

    def _is_vouched_for(self, name: Global) -> bool:
        return str(name) in self._registered or str(name) in self._trusted

    def _resolve(self, name: Global) -> Any:
        if not self._is_trusted(name):
            return name
        if str(name) in self._registered:
            return self._registered[str(name)]
        return reduce(getattr, name.name.split("."), importlib.import_module(name.module))

    def _build(self, value: Any) -> Any:
        made = self._made
        if id(value) in made:
            return made[id(value)]
        if name := _name_of(value):
            return self._resolve(name)
        if is_long_and_flat(value):
            made[id(value)] = value[:]
        elif isinstance(value, dict):
            entries = made[id(value)] = type(value)()
            entries.update((self._build(key), self._build(item)) for key, item in value.items())
            if isinstance(value, OrderedDict):
                vars(entries).update({key: self._build(item) for key, item in vars(value).items()})
        elif isinstance(value, list):
            made[id(value)] = []
            made[id(value)].extend(self._build(item) for item in value)
        elif isinstance(value, (tuple, set, frozenset)):
            made[id(value)] = (torch.Size if isinstance(value, Size) else type(value))([*map(self._build, value)])
        elif isinstance(value, StoredTensor):
            tensor = self.tensor(View.of("", value.shard))
            wants_grad = value.requires_grad
            made[id(value)] = (torch.nn.Parameter if value.is_parameter else torch.Tensor.requires_grad_)(
                tensor, wants_grad
            )
        elif isinstance(value, Storage):
            whole = StoredTensor(value.record, value.dtype, (value.record.size // itemsize(value.dtype),), (1,))
            data = self.tensor(View.of("", whole.shard))
            dtype = getattr(torch, value.special_class.name)._dtype if value.special_class else data.dtype
            made[id(value)] = torch.TypedStorage(wrap_storage=data.untyped_storage(), dtype=dtype, _internal=True)
        elif isinstance(value, LargeBytes):
            made[id(value)] = bytes(read_bytes(value))
        elif isinstance(value, Inert):
            self._build_object(value)
        return made.get(id(value), value)

    def _build_object(self, value: Inert) -> None:
        if (array := to_numpy(value)) is not None:
            self._made[id(value)] = array
            return
        if (name := _name_of(value.maker)) is None:
            raise UnsafeCheckpointError(f"{self._path}: its {self._what} calls the result of a call. Nothing was run.")
        maker, args = self._resolve(name), [self._build(arg) for arg in value.args]
        if maker is not name and not self._is_vouched_for(name) and not _is_harmless(name, maker, args, value.new):
            self.untrusted.setdefault(str(name), self._what)
        if self.untrusted:
            self._made[id(value)] = value
            for part in (value.items, value.entries, value.state):
                self._build(part)
            return
        made = self._made[id(value)] = maker.__new__(maker, *args) if value.new else maker(*args)
        for item in value.items:
            made.append(self._build(item))
        for key, item in value.entries.items():
            made[self._build(key)] = self._build(item)
        if value.state is not None:
            _set_state(made, self._build(value.state))


def _name_of(value: Any) -> Global | None:
    """Old pickles reach a nested class, or an enum's member, through getattr."""
    if isinstance(value, Inert) and value.maker == _GETATTR and len(value.args) == 2 and value.state is None:
        outer, inner = _name_of(value.args[0]), value.args[1]
        if outer and isinstance(inner, str) and inner.isidentifier() and not inner.startswith("_"):
            return replace(outer, name=f"{outer.name}.{inner}")
    return value if isinstance(value, Global) else None


def _is_harmless(name: Global, maker: Any, args: list[Any], is_allocation: bool) -> bool:
    if any(isinstance(arg, range) and arg[_LARGEST_RANGE:] for arg in args):
        return False
    if maker in (bytes, bytearray) and args and isinstance(args[0], int):
        return False
    if name.module == "copyreg" and any(getattr(arg, "__module__", "") in ("numpy", "torch") for arg in args):
        return False
    if _RAW_ARRAYS.fullmatch(str(name)):
        return False
    if name.name == "_rebuild_from_type_v2":  # it calls its first argument
        return getattr(args[0], "__module__", None) == "torch._utils"
    if is_allocation or (isinstance(maker, type) and issubclass(maker, (enum.Enum, dict))):
        return True
    package = name.module.partition(".")[0]
    return (
        package in _MAY_BE_CALLED
        or (
            package == "torch"
            and (name.name in _CALLABLE_IN_TORCH or name.module in ("torch._utils", "torch.return_types"))
        )
        or (package == "argparse" and not args)
    )


def _set_state(made: Any, state: Any) -> None:
    if isinstance(made, type):
        raise ValueError("state is given to a class")
    if restore := getattr(type(made), "__setstate__", None):
        restore(made, state)
        return
    attributes, slots = state if isinstance(state, tuple) and len(state) == 2 else (state, None)
    if attributes:
        vars(made).update(attributes)
    for key, value in (slots or {}).items():
        setattr(made, key, value)
