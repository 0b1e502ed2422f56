"""Writes inert data back as the pickle that it came from, in protocol 2 as `torch.save` does.

Equal data gives equal bytes, which the standard pickler does not promise.
"""

import pickle
import struct
from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain
from typing import Any

from unickpt.containers.unpickler import BATCH
from unickpt.core import limits
from unickpt.core.objects import Global, Inert, LargeBytes, Size, fingerprint, is_long_and_flat
from unickpt.core.records import Span

_STREAM_MEMO = 1024  # by then it has all the strings that recur
_NUMBERS = frozenset({int, float, bool})
_INT, _INTEGERS = frozenset({int}), frozenset({int, bool})
_SMALL_INTEGERS = [pickle.dumps(number, 2)[2:-1] for number in range(256)]
_NUMBERED = struct.Struct("<cI").pack
_ENCODE, _ORDERED_DICT, _SIZE = (
    Global("_codecs", "encode"),
    Global("collections", "OrderedDict"),
    Global("torch", "Size"),
)


@dataclass(slots=True)
class Reference:
    """A value that is stored outside the pickle."""

    identity: tuple[Any, ...]


@dataclass(slots=True, eq=False)
class Later:
    """Stands for `make(*args)`, which exists only while it is written. Nothing else may refer to a part of that."""

    make: Callable[..., Any]
    args: tuple[Any, ...]


@dataclass(slots=True, eq=False)
class Entries:
    """Stands for a large dict. Each entry exists only while it is written, and little of it is memoised."""

    pairs: Iterable[tuple[Any, Any]]


def dump_pieces(root: Any, substitute: Callable[[Any], Any]) -> list[bytes | Span]:
    """Pickles inert data. `substitute` makes the `Inert` or `Reference` that stands for a value of any other type."""
    pickler = _Pickler(substitute)
    with limits.bounded_nesting():
        pickler.save(root)
    pickler.out += pickle.STOP
    return [*pickler.earlier, bytes(pickler.out)]


def dumps(root: Any, substitute: Callable[[Any], Any]) -> bytes:
    """The same, for data that is all in memory."""
    (data,) = dump_pieces(root, substitute)
    assert isinstance(data, bytes)
    return data


def _appends(numbers: list[Any]) -> bytes:
    """What the standard pickler writes for a list, after it has made and memoised the empty one."""
    head = pickle.PROTO + b"\x02" + pickle.EMPTY_LIST + pickle.BINPUT + b"\0"
    return pickle.dumps(numbers, 2)[len(head) : -len(pickle.STOP)]


@lru_cache(1024)
def _shape(sizes: tuple[int, ...]) -> bytes:
    return pickle.MARK + b"".join(pickle.dumps(size, 2)[2:-1] for size in sizes) + pickle.TUPLE


class _Pickler:
    def __init__(self, substitute: Callable[[Any], Any]) -> None:
        self.earlier: list[bytes | Span] = []
        self.out = bytearray(pickle.PROTO + b"\x02")
        self._substitute = substitute
        self._memo: dict[object, int] = {}
        self._kept: list[Any] = []  # so that an id in the memo stays its value's own
        self._count = 0
        self._is_made = False  # what is being written was made just now, and so never comes again
        self._most_memoised: int | None = None  # only within `Entries`

    def save(self, value: Any) -> None:
        kind = type(value)
        if kind is Entries:
            self._stream(value.pairs)
        elif kind is int:
            self.out += _SMALL_INTEGERS[value] if 0 <= value < 256 else pickle.dumps(value, 2)[2:-1]
        elif kind is str or kind is Global:
            if (number := self._memo.get(value)) is None:
                self._save_once(value, value)
            else:
                self.out += _NUMBERED(pickle.LONG_BINGET, number)
        elif kind is Inert or kind is OrderedDict:
            self._save_once(value, None if self._is_made else id(value))
        elif kind is tuple and len(value) < 8 and _INT.issuperset(map(type, value)):
            self.out += _shape(value)
        elif isinstance(value, (str, bytes)):
            self._save_once(value, value)
        elif value is None or kind is bool:
            self.out += pickle.NONE if value is None else pickle.NEWTRUE if value else pickle.NEWFALSE
        elif kind is tuple and _INTEGERS.issuperset(map(type, value)):
            self._marked(value, pickle.TUPLE)
        elif isinstance(value, int):
            self.out += pickle.dumps(value, 2)[2:-1]
        elif isinstance(value, float):
            self.out += pickle.BINFLOAT + struct.pack(">d", value)
        else:
            self._save_once(value, None if self._is_made or kind is Later else id(value))

    def _stream(self, pairs: Iterable[tuple[Any, Any]]) -> None:
        was_made, self._is_made, self._most_memoised = self._is_made, True, len(self._memo) + _STREAM_MEMO
        self.out += pickle.EMPTY_DICT
        for key, value in pairs:
            self.save(key)
            self.save(value)
            self.out += pickle.SETITEM
        self._is_made, self._most_memoised = was_made, None

    def _save_once(self, value: Any, key: object) -> None:
        if (number := self._memo.get(key)) is not None:
            self.out += _NUMBERED(pickle.LONG_BINGET, number)
            return
        was_made = self._is_made
        contents = self._create(value)
        if self._most_memoised and (key is None or len(self._memo) > self._most_memoised) and type(value) is not Global:
            pass
        elif key in self._memo:  # a tuple that contains itself through a list
            self.out += pickle.POP + _NUMBERED(pickle.LONG_BINGET, self._memo[key])
        elif not isinstance(value, tuple) or not all(isinstance(item, int) for item in value):
            self.out += _NUMBERED(pickle.LONG_BINPUT, self._count)
            if key is not None:
                self._memo[key] = self._count
                self._kept.append(value)
            self._count += 1
        if contents is not None:
            self._fill(contents)
        self._is_made = was_made

    def _marked(self, values: Iterable[Any], operation: bytes) -> None:
        self.out += pickle.MARK
        for value in values:
            self.save(value)
        self.out += operation

    def _create(self, value: Any) -> Inert | None:
        """Emit the object without its contents, which may refer back to it, and return those."""
        if (kind := type(value)) is Inert:
            self.save(value.maker)
            self._marked(value.args, pickle.TUPLE + (pickle.NEWOBJ if value.new else pickle.REDUCE))
            return value if value.state is not None or value.entries or value.items else None
        if isinstance(value, str):
            data = value.encode("utf-8", "surrogatepass")
            self.out += _NUMBERED(pickle.BINUNICODE, len(data))
            self.out += data
        elif kind is tuple:
            self._marked(value, pickle.TUPLE)
        elif kind is list:
            self.out += pickle.EMPTY_LIST
            return Inert(None, items=value)
        elif kind is dict:
            self.out += pickle.EMPTY_DICT
            return Inert(None, entries=value)
        elif kind is Global and "." not in value.name:
            self.out += pickle.GLOBAL + f"{value.module}\n{value.name}\n".encode("utf-8", "surrogatepass")
        elif kind is Reference:
            self._marked(value.identity, pickle.TUPLE + pickle.BINPERSID)
        elif kind is Span:  # text
            self.earlier += [bytes(self.out + _NUMBERED(pickle.BINUNICODE, value.size)), value]
            self.out = bytearray()
        else:
            return self._create(self._as_call(value))
        return None

    def _fill(self, contents: Inert) -> None:
        if contents.items and is_long_and_flat(contents.items, _NUMBERS):  # in the batches that the unpickler takes
            for at in range(0, len(contents.items), BATCH):
                self.out += _appends(contents.items[at : at + BATCH])
        elif contents.items:
            self.out += pickle.MARK
            for item in contents.items:  # not through `_marked`: each level of nesting costs frames
                self.save(item)
            self.out += pickle.APPENDS
        if contents.entries:
            self._marked(chain.from_iterable(contents.entries.items()), pickle.SETITEMS)
        if contents.state is not None:
            self.save(contents.state)
            self.out += pickle.BUILD

    def _as_call(self, value: Any) -> Any:
        if isinstance(value, OrderedDict):
            return Inert(_ORDERED_DICT, entries=value, state=vars(value) or None)
        if isinstance(value, Size):
            return Inert(_SIZE, (tuple(value),))
        if isinstance(value, (set, frozenset)):
            return Inert(Global("builtins", type(value).__name__), (sorted(value, key=fingerprint),))
        if isinstance(value, bytes):
            return Inert(_ENCODE, (value.decode("latin1"), "latin1"))
        if isinstance(value, LargeBytes):
            return Inert(_ENCODE, (Span(value.record, 0, value.record.size), "latin1"))
        if isinstance(value, bytearray):
            return Inert(Global("builtins", "bytearray"), (bytes(value),))
        if isinstance(value, Global):
            outer, _, inner = value.name.rpartition(".")
            return Inert(Global("builtins", "getattr"), (Global(value.module, outer), inner))
        self._is_made = True
        return value.make(*value.args) if isinstance(value, Later) else self._substitute(value)
