"""Inert data as ordinary Python values, with numpy arrays for tensors. Still nothing from the file runs."""

import argparse
import codecs
import io
from collections import OrderedDict
from typing import Any

import numpy as np

from unickpt.core import limits
from unickpt.core.dtypes import Array, to_user_array
from unickpt.core.objects import Global, Inert, LargeBytes, Size, StoredTensor, is_long_and_flat
from unickpt.core.records import Span
from unickpt.core.view import View
from unickpt.errors import parsing
from unickpt.transfer.reader import ViewReader


def to_python(root: Any, reader: ViewReader) -> Any:
    """The plain form of inert data. Objects of other classes stay `Inert`, with their contents converted."""
    made: dict[int, Any] = {}

    def convert(value: Any) -> Any:
        if id(value) in made:
            return made[id(value)]
        if is_long_and_flat(value):
            made[id(value)] = value[:]
        elif isinstance(value, dict):
            entries = made[id(value)] = OrderedDict() if isinstance(value, OrderedDict) else {}
            entries.update((key, convert(item)) for key, item in value.items())
        elif isinstance(value, list):
            made[id(value)] = []
            made[id(value)].extend(convert(item) for item in value)
        elif isinstance(value, tuple):
            made[id(value)] = tuple(value) if isinstance(value, Size) else tuple(convert(item) for item in value)
        elif isinstance(value, StoredTensor):
            made[id(value)] = to_user_array(reader.read(View.of("", value.shard)))
        elif isinstance(value, LargeBytes):
            made[id(value)] = bytes(read_bytes(value))
        elif isinstance(value, Inert):
            convert_object(value)
        return made.get(id(value), value)

    def convert_object(value: Inert) -> None:
        if value.kind == "argparse.Namespace":
            made[id(value)] = argparse.Namespace()
            vars(made[id(value)]).update((key, convert(item)) for key, item in value.attributes.items())
        elif (plain := _standard_value(value)) is not None:
            made[id(value)] = plain
        else:
            copy = made[id(value)] = Inert(value.maker, new=value.new)
            copy.args, copy.state, copy.items, copy.entries = map(
                convert, (value.args, value.state, value.items, value.entries)
            )

    with limits.bounded_nesting():
        return convert(root)


def _standard_value(value: Inert) -> Any:
    if (
        value.kind == "_io.BytesIO"
        and isinstance(value.state, tuple)
        and value.state
        and isinstance(value.state[0], bytes)
    ):
        return io.BytesIO(value.state[0])
    return to_numpy(value)


def to_numpy(value: Inert) -> Any:
    """A pickled numpy array or scalar of plain numbers or text. None for anything else."""
    if not isinstance(value.maker, Global) or not value.maker.module.startswith("numpy"):
        return None
    try:
        if value.maker.name == "scalar":
            return np.frombuffer(value.args[1], _dtype(value.args[0]))[0]
        if value.maker.name == "_reconstruct" and value.args[0] == Global("numpy", "ndarray"):
            _, shape, dtype, is_fortran, data = value.state
            kind = _dtype(dtype)
            data = read_bytes(data) if isinstance(data, LargeBytes) else data
            array = np.frombuffer(data, kind).reshape(shape, order="F" if is_fortran else "C")
            return array.astype(kind.newbyteorder("="), copy=not array.flags.writeable)
        if value.maker.name == "_frombuffer":
            data, dtype, shape, order = value.args
            return np.frombuffer(data, _dtype(dtype)).reshape(shape, order=order).copy()
    except (TypeError, ValueError, LookupError, AttributeError, OverflowError):
        pass
    return None


def _dtype(saved: Inert) -> np.dtype[Any]:
    code = saved.args[0]
    if not (isinstance(code, str) and code[:1] in "biufcSU" and code[1:].isdigit()):
        raise ValueError("not a plain type")
    return np.dtype(code).newbyteorder(saved.state[1])


def read_bytes(value: LargeBytes) -> bytearray:
    data = bytearray()
    with ViewReader() as reader, parsing(value.record.path, "a numpy array"):
        for text in codecs.iterdecode(map(bytes, reader.fetch(Span(value.record, 0, value.record.size))), "utf-8"):
            data += text.encode("latin1")
        reader.check()
    return data


def read_values(tensor: StoredTensor) -> Array:
    with ViewReader() as reader:
        values = reader.read(View.of("", tensor.shard))
        reader.check()
    return values
