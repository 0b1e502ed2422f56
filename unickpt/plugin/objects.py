"""Builds the real objects of client state, schedulers and extra state, from an allow-list."""

import enum
import importlib
from collections import OrderedDict
from dataclasses import replace
from functools import reduce
from typing import Any

import torch

from unickpt.errors import UnickptError, UnsafeCheckpointError, UnsupportedCheckpointError
from unickpt.files import trust
from unickpt.model.dtypes import itemsize
from unickpt.model.objects import Global, Inert, Size, Storage, StoredTensor
from unickpt.model.view import View
from unickpt.plugin.filling import host_array
from unickpt.transfer.reader import Reader
from unickpt.transfer.values import numpy_value

# Other known classes are only allocated and given their attributes, and other known functions are only named.
_MAY_BE_CALLED = frozenset(
    "builtins collections copyreg _codecs io _io random pathlib datetime decimal fractions numpy types".split()
)
_CALLABLE_IN_TORCH = ("device", "Size", "Generator", "_get_layout", "TorchVersion")
_GETATTR = Global("builtins", "getattr")
_LARGEST_RANGE = 1 << 24


class Builder:
    def __init__(self, path: str, trusted: frozenset[str], reader: Reader) -> None:
        self._path = path
        self._trusted = trusted
        self._reader = reader
        self._registered: dict[str, Any] = {}
        for entry in getattr(torch.serialization, "get_safe_globals", list)():
            value, name = entry if isinstance(entry, tuple) else (entry, None)
            self._registered[name or f"{value.__module__}.{value.__qualname__}"] = value

    def build(self, root: Any, what: str) -> Any:
        """Each call gives new objects."""
        self._made: dict[int, Any] = {}
        self._what = what
        try:
            return self._build(root)
        except UnickptError:
            raise
        except Exception as error:
            raise UnsupportedCheckpointError(
                f"{self._path}: its {what} cannot be rebuilt ({type(error).__name__}: {str(error)[:200]}). Run the "
                "job with the packages and classes that saved it."
            ) from error

    def tensor(self, view: View, dtype: str | None = None) -> Any:
        tensor = torch.empty(view.shape, dtype=getattr(torch, dtype or view.dtype), device="cpu")
        if view.numel:
            self._reader.read_into(view, 0, host_array(tensor))
        return tensor

    def require_trusted(self, name: Global, what: str) -> None:
        if not (self._is_vouched_for(name) or trust.is_known(name)):
            raise self._refusal(name, what)

    def _is_vouched_for(self, name: Global) -> bool:
        return str(name) in self._registered or str(name) in self._trusted

    def _refusal(self, name: Global, what: str) -> UnsafeCheckpointError:
        return UnsafeCheckpointError(
            f"{self._path}: its {what} refers to {name}, and rebuilding that would run its code. If you trust it, pass "
            f"trust=[{str(name)!r}] to unickpt.load or install, or launch with `-m unickpt.run --trust {name} SCRIPT`, "
            f"or call torch.serialization.add_safe_globals([{name.name}]) first."
        )

    def _resolve(self, name: Global) -> Any:
        self.require_trusted(name, self._what)
        if str(name) in self._registered:
            return self._registered[str(name)]
        return reduce(getattr, name.name.split("."), importlib.import_module(name.module))

    def _build(self, value: Any) -> Any:
        made = self._made
        if id(value) in made:
            return made[id(value)]
        if name := _name_of(value):
            return self._resolve(name)
        if isinstance(value, dict):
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
            made[id(value)] = self.tensor(View.of("", whole.shard)).untyped_storage()
        elif isinstance(value, Inert):
            self._build_object(value)
        return made.get(id(value), value)

    def _build_object(self, value: Inert) -> None:
        if (array := numpy_value(value)) is not None:
            self._made[id(value)] = array
            return
        if (name := _name_of(value.maker)) is None:
            raise UnsafeCheckpointError(f"{self._path}: its {self._what} calls the result of a call. Nothing was run.")
        maker, args = self._resolve(name), [self._build(arg) for arg in value.args]
        if not self._is_vouched_for(name) and not _is_harmless(name, maker, args, value.new):
            raise self._refusal(name, self._what)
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
    if name.name in ("ndarray", "Tensor"):  # these would take any bytes for addresses, or any size
        return False
    if is_allocation or (isinstance(maker, type) and issubclass(maker, (enum.Enum, dict))):
        return True
    package = name.module.partition(".")[0]
    return (
        package in _MAY_BE_CALLED
        or (package == "torch" and name.name in _CALLABLE_IN_TORCH)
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
