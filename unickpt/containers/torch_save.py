"""Plan a file that `torch.load` opens: an uncompressed zip with aligned records, filled later from a stream."""

import struct
from array import array
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from itertools import accumulate
from operator import itemgetter
from typing import Any

from zlib_ng import zlib_ng

from unickpt.containers import pickler
from unickpt.containers.output_file import Source
from unickpt.containers.torch_load import PICKLE_RECORD
from unickpt.core.dtypes import STORAGE_CLASSES, itemsize
from unickpt.core.geometry import Shape, row_major
from unickpt.core.objects import Global, Inert, Storage, StoredTensor
from unickpt.core.payload import Payload
from unickpt.core.records import Span
from unickpt.core.view import View

_ALIGNMENT = 64
_ZIP64_FROM = 0xFFFFFFFF
_FLAGS = 0x808  # UTF-8 names; checksum and sizes follow the data
_DATE = 0x21  # 1980-01-01, so that equal data gives equal files
_VERSION = 45
_ENTRY = struct.Struct("<4s6H3I5H2I")
_SMALL = {"byteorder": b"little", "version": b"3\n"}
_REBUILD_V2, _REBUILD_V3 = (Global("torch._utils", f"_rebuild_tensor_v{version}") for version in (2, 3))
_STORAGES = {dtype: Global("torch", name) for dtype, name in STORAGE_CLASSES.items()}


class ZipLayout:
    """Places records of known sizes."""

    def __init__(self, folder: str, sizes: dict[str, int]) -> None:
        self._folder, self._sizes = folder, sizes
        self._offsets, self.data_offsets = array("Q"), array("Q")
        offset = entries = 0
        for name, size in zip(self._names(), sizes.values(), strict=True):
            self._offsets.append(offset)
            self.data_offsets.append(offset + len(_local_header(name, size, offset)))
            entries += _ENTRY.size + len(name) + len(_zip64_field(size, size, offset))
            offset = self.data_offsets[-1] + size + len(_descriptor(0, size))
        self._directory_offset = offset
        self.size = offset + entries + len(self._end(0))

    def _names(self) -> Iterator[bytes]:
        return (f"{self._folder}/{name}".encode() for name in self._sizes)

    def frame(self, crcs: Sequence[int]) -> list[tuple[int, bytes]]:
        """Everything but the records' data, by offset. A record's descriptor comes with the next one's header."""
        parts, entries, descriptor = [], bytearray(), b""
        for name, size, offset, crc in zip(self._names(), self._sizes.values(), self._offsets, crcs, strict=True):
            parts.append((offset - len(descriptor), descriptor + _local_header(name, size, offset)))
            entries += _directory_entry(name, size, offset, crc)
            descriptor = _descriptor(crc, size)
        return [*parts, (self._directory_offset - len(descriptor), descriptor + entries + self._end(len(entries)))]

    def _end(self, entries: int) -> bytes:
        count, start = len(self._sizes), self._directory_offset
        end64 = struct.pack("<4sQHHIIQQQQ", b"PK\x06\x06", 44, _VERSION, _VERSION, 0, 0, count, count, entries, start)
        locator = struct.pack("<4sIQI", b"PK\x06\x07", 0, start + entries, 1)
        few = min(count, 0xFFFF)
        return end64 + locator + struct.pack("<4sHHHHIIH", b"PK\x05\x06", 0, 0, few, few, entries, _narrow(start), 0)


def _narrow(value: int) -> int:
    return value if value < _ZIP64_FROM else 0xFFFFFFFF


def _zip64_field(*values: int) -> bytes:
    if max(values) < _ZIP64_FROM:
        return b""
    wide = [value for value in values if value >= _ZIP64_FROM]
    return struct.pack(f"<HH{len(wide)}Q", 1, 8 * len(wide), *wide)


def _local_header(name: bytes, size: int, offset: int) -> bytes:
    extra = _zip64_field(size, size)
    padding = -(offset + 30 + len(name) + len(extra) + 4) % _ALIGNMENT
    extra += struct.pack("<2sH", b"FB", padding) + bytes(padding)
    fields = (_VERSION, _FLAGS, 0, 0, _DATE, 0, _narrow(size), _narrow(size), len(name), len(extra))
    return struct.pack("<4sHHHHHIIIHH", b"PK\x03\x04", *fields) + name + extra


def _descriptor(crc: int, size: int) -> bytes:
    return struct.pack("<4sIQQ" if size >= _ZIP64_FROM else "<4sIII", b"PK\x07\x08", crc, size, size)


def _directory_entry(name: bytes, size: int, offset: int, crc: int) -> bytes:
    extra = _zip64_field(size, size, offset)
    fields = (_VERSION, _VERSION, _FLAGS, 0, 0, _DATE, crc, _narrow(size), _narrow(size), len(name), len(extra))
    return _ENTRY.pack(b"PK\x01\x02", *fields, 0, 0, 0, 0, _narrow(offset)) + name + extra


@dataclass(slots=True)
class NewTensor:
    """A contiguous tensor that starts `offset` elements into a payload. Several can share one."""

    payload: Payload
    shape: Shape
    offset: int = 0

    @classmethod
    def of(cls, view: View, dtype: str | None = None) -> "NewTensor":
        return cls(Payload.of(view, dtype), view.shape)


class TorchSave:
    """A planned file. `root` is inert data, in which tensors are `StoredTensor`s or `NewTensor`s."""

    def __init__(self, root: Any, inner_name: str = "archive") -> None:
        self._keys: dict[tuple[Source, str], str] = {}
        self._pickle = pickler.dump_pieces(root, self._substitute)
        self._sizes = {PICKLE_RECORD: sum(map(_size_of, self._pickle))} | {
            name: len(data) for name, data in _SMALL.items()
        }
        self._sizes |= {f"data/{key}": source.size for (source, _), key in self._keys.items()}
        self._place(inner_name, [source for source, _ in self._keys])
        self._keys = {}

    def _place(self, inner_name: str, data: list[Source]) -> None:
        self._layout = ZipLayout(inner_name, self._sizes)
        self.size, offsets = self._layout.size, self._layout.data_offsets
        pieces = list(zip(accumulate(map(_size_of, self._pickle), initial=offsets[0]), self._pickle, strict=False))
        self._texts = [(offset, piece) for offset, piece in pieces if isinstance(piece, bytes)]
        self._texts += zip(offsets[1:], _SMALL.values(), strict=False)
        self._large = [(offset, piece) for offset, piece in pieces if isinstance(piece, Span)]
        self.sources: Sequence[tuple[int, Source]] = [*self._large, *zip(offsets[1 + len(_SMALL) :], data, strict=True)]

    def variant(self, inner_name: str, payloads: Mapping[Source, Source]) -> "TorchSave":
        """The same pickle, shared in memory, around other data of the same sizes."""
        other = copy(self)
        other._place(inner_name, [payloads.get(source, source) for _, source in self.sources[len(self._large) :]])
        return other

    def record_crcs(self, crcs: Sequence[int]) -> dict[str, int]:
        crc, rest = 0, iter(crcs)
        for piece in self._pickle:
            crc = zlib_ng.crc32_combine(
                crc, zlib_ng.crc32(piece) if isinstance(piece, bytes) else next(rest), _size_of(piece)
            )
        return dict(zip(self._sizes, [crc, *map(zlib_ng.crc32, _SMALL.values()), *rest], strict=True))

    def frame(self, crcs: Sequence[int]) -> list[tuple[int, bytes]]:
        return sorted([*self._layout.frame(list(self.record_crcs(crcs).values())), *self._texts], key=itemgetter(0))

    def _reference(self, source: Source, dtype: str, special_class: Global | None = None) -> pickler.Reference:
        key = self._keys.setdefault((source, dtype), str(len(self._keys)))
        kind, storage_class, *rest = make_storage_reference(key, dtype, source.size)
        return pickler.Reference((kind, special_class or storage_class, *rest))

    def _substitute(self, value: Any) -> Any:
        if isinstance(value, NewTensor):
            storage, dtype = self._reference(value.payload, value.payload.dtype), value.payload.dtype
            return _tensor_call(storage, dtype, value.offset, value.shape, row_major(value.shape), False)
        if isinstance(value, Storage):
            return self._reference(Span(value.record, 0, value.record.size), value.dtype, value.special_class)
        if not isinstance(value, StoredTensor):
            raise TypeError(f"cannot save a {type(value).__name__}")
        # Only the tensor's own span is kept: its storage may be a whole flat buffer.
        return make_tensor_call(value, self._reference(value.span, value.dtype))


def _size_of(piece: bytes | Span) -> int:
    return len(piece) if isinstance(piece, bytes) else piece.size


def _tensor_call(storage: Any, dtype: str, offset: int, shape: Shape, strides: Shape, grad: bool) -> Inert:
    args: tuple[Any, ...] = (storage, offset, tuple(shape), strides, grad, OrderedDict())
    if dtype in STORAGE_CLASSES:
        return Inert(_REBUILD_V2, args)
    return Inert(_REBUILD_V3, (*args, Global("torch", dtype)))


def make_tensor_call(value: StoredTensor, storage: Any) -> Inert:
    """The call that rebuilds a tensor, with `storage` for its span."""
    grad = value.requires_grad
    tensor = _tensor_call(storage, value.dtype, 0, value.shape, value.strides, grad and not value.is_parameter)
    if value.is_parameter:
        return Inert(Global("torch._utils", "_rebuild_parameter"), (tensor, grad, OrderedDict()))
    return tensor


def make_storage_reference(key: str, dtype: str, size: int) -> tuple[str, Global, str, str, int]:
    if dtype not in STORAGE_CLASSES:
        return "storage", Global("torch.storage", "UntypedStorage"), key, "cpu", size
    return "storage", _STORAGES[dtype], key, "cpu", size // itemsize(dtype)
