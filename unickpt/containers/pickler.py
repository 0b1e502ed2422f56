"""Writes inert data back as the pickle that it came from, in protocol 2 as `torch.save` does.

Equal data gives equal bytes, which the standard pickler does not promise.
"""

import pickle
import struct
from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from unickpt.containers.unpickler import BATCH
from unickpt.core import limits
from unickpt.core.objects import Global, Inert, Size, fingerprint, is_long_and_flat

_NUMBERS = frozenset({int, float, bool})


@dataclass
class Reference:
    """A value that is stored outside the pickle."""

    identity: tuple[Any, ...]


def dumps(root: Any, substitute: Callable[[Any], Any]) -> bytes:
    """Pickles inert data. `substitute` gives the `Inert` or `Reference` that stands for a value of any other type."""
    pickler = _Pickler(substitute)
    with limits.bounded_nesting():
        pickler.save(root)
    return b"".join([pickle.PROTO, b"\x02", *pickler.parts, pickle.STOP])


def _appends(numbers: list[Any]) -> bytes:
    """What the standard pickler writes for a list, after it has made and memoised the empty one."""
    head = pickle.PROTO + b"\x02" + pickle.EMPTY_LIST + pickle.BINPUT + b"\0"
    return pickle.dumps(numbers, 2)[len(head) : -len(pickle.STOP)]


class _Pickler:
    def __init__(self, substitute: Callable[[Any], Any]) -> None:
        self.parts: list[bytes] = []
        self._substitute = substitute
        self._memo: dict[object, tuple[int, Any]] = {}  # holds each value too, so that its id stays its own

    def save(self, value: Any) -> None:
        emit = self.parts.append
        key = value if isinstance(value, (str, bytes, Global)) else id(value)
        if value is None or isinstance(value, bool):
            emit({None: pickle.NONE, True: pickle.NEWTRUE, False: pickle.NEWFALSE}[value])
        elif isinstance(value, int):
            emit(pickle.dumps(value, protocol=2)[2:-1])
        elif isinstance(value, float):
            emit(pickle.BINFLOAT + struct.pack(">d", value))
        elif key in self._memo:
            emit(pickle.LONG_BINGET + struct.pack("<I", self._memo[key][0]))
        else:
            contents = self._create(value)
            if key in self._memo:  # a tuple that contains itself through a list
                emit(pickle.POP + pickle.LONG_BINGET + struct.pack("<I", self._memo[key][0]))
            elif not isinstance(value, tuple) or any(not isinstance(item, int) for item in value):
                emit(pickle.LONG_BINPUT + struct.pack("<I", len(self._memo)))
                self._memo[key] = len(self._memo), value
            if contents is not None:
                self._fill(contents)

    def _marked(self, values: Iterable[Any], operation: bytes) -> None:
        self.parts.append(pickle.MARK)
        for value in values:
            self.save(value)
        self.parts.append(operation)

    def _create(self, value: Any) -> Inert | None:
        """Emit the object without its contents, which may refer back to it, and return those."""
        emit = self.parts.append
        if isinstance(value, str):
            data = value.encode("utf-8", "surrogatepass")
            emit(pickle.BINUNICODE + struct.pack("<I", len(data)) + data)
        elif type(value) is tuple:
            self._marked(value, pickle.TUPLE)
        elif type(value) is list:
            emit(pickle.EMPTY_LIST)
            return Inert(None, items=value)
        elif type(value) is dict:
            emit(pickle.EMPTY_DICT)
            return Inert(None, entries=value)
        elif isinstance(value, Global) and "." not in value.name:
            emit(pickle.GLOBAL + f"{value.module}\n{value.name}\n".encode("utf-8", "surrogatepass"))
        elif isinstance(value, Reference):
            self._marked(value.identity, pickle.TUPLE + pickle.BINPERSID)
        elif isinstance(value, Inert):
            self.save(value.maker)
            self._marked(value.args, pickle.TUPLE + (pickle.NEWOBJ if value.new else pickle.REDUCE))
            return value
        else:
            return self._create(self._as_call(value))
        return None

    def _fill(self, contents: Inert) -> None:
        if is_long_and_flat(contents.items, _NUMBERS):  # in the batches that the unpickler takes at once
            for at in range(0, len(contents.items), BATCH):
                self.parts.append(_appends(contents.items[at : at + BATCH]))
        elif contents.items:
            self._marked(contents.items, pickle.APPENDS)
        if contents.entries:
            self._marked((part for entry in contents.entries.items() for part in entry), pickle.SETITEMS)
        if contents.state is not None:
            self.save(contents.state)
            self.parts.append(pickle.BUILD)

    def _as_call(self, value: Any) -> Any:
        if isinstance(value, OrderedDict):
            return Inert(Global("collections", "OrderedDict"), entries=value, state=vars(value) or None)
        if isinstance(value, Size):
            return Inert(Global("torch", "Size"), (tuple(value),))
        if isinstance(value, (set, frozenset)):
            return Inert(Global("builtins", type(value).__name__), (sorted(value, key=fingerprint),))
        if isinstance(value, bytes):
            return Inert(Global("_codecs", "encode"), (value.decode("latin1"), "latin1"))
        if isinstance(value, bytearray):
            return Inert(Global("builtins", "bytearray"), (bytes(value),))
        if isinstance(value, Global):
            outer, _, inner = value.name.rpartition(".")
            return Inert(Global("builtins", "getattr"), (Global(value.module, outer), inner))
        return self._substitute(value)
