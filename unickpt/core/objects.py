"""What a pickle holds, as inert data: classes are names, instances are recipes, tensors are addresses."""

import hashlib
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

import numpy as np
from zlib_ng import zlib_ng

from unickpt.core import limits
from unickpt.core.compact import Compact
from unickpt.core.dtypes import NUMPY, itemsize, name_of, to_numeric
from unickpt.core.geometry import Shape, extent, row_major
from unickpt.core.records import Record, Span, StripedBytes
from unickpt.core.view import Shard

_SHORT_BYTES = 1024


@dataclass(frozen=True, slots=True)
class Global:
    """A class or function that a pickle names. It is never imported."""

    module: str
    name: str

    def __str__(self) -> str:
        return f"{self.module}.{self.name}"


@dataclass(eq=False, slots=True, repr=False)
class Inert:
    """An object that was not built: `maker(*args)`, or `maker.__new__(maker, *args)` if `new`, then its contents."""

    maker: Any
    args: tuple[Any, ...] = ()
    new: bool = False
    state: Any = None
    items: list[Any] = field(default_factory=list)
    entries: dict[Any, Any] = field(default_factory=dict)

    def __repr__(self) -> str:
        return f"<inert {self.kind}>"

    @property
    def kind(self) -> str:
        return str(self.maker) if isinstance(self.maker, Global) else "object"

    @property
    def attributes(self) -> dict[Any, Any]:
        parts = self.state if isinstance(self.state, tuple) else (self.state,)  # a pair, for classes with slots
        return {key: value for part in parts if isinstance(part, dict) for key, value in part.items()}


class Size(tuple[int, ...]):
    """A `torch.Size`."""


@dataclass(eq=False, slots=True)
class Storage:
    """A torch storage, which tensors point into."""

    record: Record
    dtype: str
    special_class: Global | None = None  # a quantised one, which `dtype` does not tell


@dataclass(frozen=True, eq=False, slots=True)
class StoredTensor(Compact):
    """A tensor in a file. `offset` and `strides` count elements of its record."""

    record: Record
    dtype: str
    shape: Shape
    strides: Shape
    offset: int = 0
    requires_grad: bool = False
    is_parameter: bool = False

    @classmethod
    def of(cls, array: Any) -> "StoredTensor":
        array = np.asarray(array)
        return cls(Record.of(array.tobytes()), name_of(array), array.shape, row_major(array.shape))

    @property
    def span(self) -> Span:
        size = itemsize(self.dtype)
        length = extent(self.shape, self.strides) * size
        return Span(self.record, self.offset * size if length else 0, length)

    @property
    def shard(self) -> Shard:
        return Shard(StripedBytes.of(self.span), self.dtype, self.shape, self.strides)


@dataclass(frozen=True, eq=False, slots=True)
class LargeBytes:
    """A large numpy array's data, left in its pickle. There each byte is a character, in UTF-8."""

    record: Record


def number(value: Any) -> Any:
    """A one-element tensor that is in memory, as a Python number. Anything else as it is."""
    if isinstance(value, StoredTensor) and value.record.data is not None:
        _, start, size = value.span
        if size == itemsize(value.dtype):
            return to_numeric(np.frombuffer(value.record.data, NUMPY[value.dtype], 1, start)).item()
    return value


def as_count(value: Any) -> int | None:
    """A step or a counter, whichever type holds it."""
    value = number(value)
    return int(value) if isinstance(value, (int, float)) and abs(value) < 2**63 else None


def copy_value(value: Any) -> Any:
    """A tensor with a storage of its own. A step that several states share would be advanced once for each."""
    return replace(value, record=replace(value.record)) if isinstance(value, StoredTensor) else value


def fields(value: Any) -> dict[Any, Any]:
    """The contents of a dict, of an unbuilt dict subclass, or of an object such as `argparse.Namespace`."""
    if isinstance(value, Inert):
        return value.entries or value.attributes
    return value if isinstance(value, dict) else {}


def children(value: Any) -> Iterator[Any]:
    if isinstance(value, dict):
        yield from value.keys()
        yield from value.values()
        if isinstance(value, OrderedDict):
            yield from vars(value).values()
    elif isinstance(value, (list, tuple, set, frozenset)):
        yield from value
    elif isinstance(value, Inert):
        yield from (value.maker, value.args, value.state, value.items, value.entries)


_ATOMS: frozenset[type] = frozenset({int, float, str, bytes, bool, type(None)})
_LONG = 1000
_NONE: Iterator[Any] = iter(())


def is_long_and_flat(value: Any, kinds: frozenset[type] = _ATOMS) -> bool:
    """Whether it is a long list of atoms, such as a sampler's order.

    It is not worth a step of Python for each element.
    """
    return type(value) in (list, tuple) and len(value) > _LONG and kinds.issuperset(map(type, value))


def branches(value: Any) -> Iterator[Any]:
    """The children, unless none can have children of its own. The usual containers take the quickest way."""
    if (kind := type(value)) is dict:
        return chain(value, value.values())
    if kind is StoredTensor or kind is Global:
        return _NONE
    if kind is list or kind is tuple:
        return iter(() if len(value) > _LONG and is_long_and_flat(value) else value)
    return children(value)


def walk(root: Any) -> Iterator[tuple[Any, int]]:
    """Every container, tensor and name under `root`, once, with its depth. Cycles are fine."""
    seen = set()
    stack = [iter((root,))]
    while stack:
        for value in stack[-1]:
            if type(value) not in _ATOMS and id(value) not in seen:
                seen.add(id(value))
                yield value, len(stack)
                stack.append(branches(value))
                break
        else:
            stack.pop()


def _stored_identity(tensor: StoredTensor) -> object:
    record, start, size = tensor.span
    if record.data is not None:
        return record.data[start : start + size], tensor.strides
    return (record.crc if record.crc is not None else (record.path, record.offset)), start, tensor.strides


def _size_and_crc_as_text(data: bytes) -> tuple[int, int]:
    """What a `LargeBytes` of the same data records, since one file may leave on the disk what another holds."""
    size = crc = 0
    for at in range(0, len(data), 1 << 20):
        text = data[at : at + (1 << 20)].decode("latin1").encode()
        size, crc = size + len(text), zlib_ng.crc32(text, crc)
    return size, crc


def fingerprint(root: Any, contents: Callable[[StoredTensor], object] = _stored_identity) -> bytes:
    """A digest that is equal for equal data.

    By default a tensor on disk is judged by its checksum, without reading it.
    """
    known: dict[int, bytes] = {}

    def digest(value: Any) -> bytes:
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        if isinstance(value, int):
            return hex(value).encode()
        if type(value) is bytes and len(value) > _SHORT_BYTES:
            return b"bytes %d %d" % _size_and_crc_as_text(value)
        if isinstance(value, LargeBytes):
            return b"bytes %d %d" % (value.record.size, value.record.crc or 0)
        if type(value) in _ATOMS or isinstance(value, (Global, bytearray)):
            return repr(value).encode("utf-8", "backslashreplace")
        if id(value) not in known:
            known[id(value)] = b"cycle"
            if isinstance(value, Storage):
                count = value.record.size // itemsize(value.dtype)
                parts = [b"storage", repr(contents(StoredTensor(value.record, value.dtype, (count,), (1,)))).encode()]
            elif isinstance(value, StoredTensor):
                parts = [b"tensor", repr((value.dtype, value.shape, contents(value))).encode()]
            elif isinstance(value, dict):
                parts = [b"dict", *sorted(digest(key) + b":" + digest(item) for key, item in value.items())]
            elif is_long_and_flat(value):
                parts = [b"flat", ascii(list(value)).encode()]
            elif isinstance(value, (set, frozenset)):
                parts = [b"set", *sorted(map(digest, value))]
            else:
                parts = [b"object" if isinstance(value, Inert) else b"sequence", *map(digest, children(value))]
            known[id(value)] = hashlib.blake2b(b"\0".join(parts), digest_size=16).digest()
        return known[id(value)]

    with limits.bounded_nesting():
        return digest(root)
