"""The safetensors container. Its own library maps files into memory, and cannot write one as a stream."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

from zlib_ng import zlib_ng

from unickpt.containers.output_file import Source
from unickpt.core import limits
from unickpt.core.dtypes import itemsize
from unickpt.core.geometry import Shape, as_shape, row_major
from unickpt.core.objects import StoredTensor
from unickpt.core.payload import Payload
from unickpt.core.records import Record
from unickpt.errors import RESTORE, DamagedCheckpointError, UnsupportedCheckpointError, parsing
from unickpt.storage import source

SUFFIX = ".safetensors"
# The format has no checksums, so ours go into its metadata: one for the list of tensors, then one for each.
CHECKSUMS = "unickpt.crc32"
ALIASES = "unickpt.aliases"

_METADATA = "__metadata__"
_LARGEST_HEADER = 100_000_000  # the format's own limit
_SMALL_TENSOR = 8
_DTYPES = {"BOOL": "bool", "BF16": "bfloat16", "C64": "complex64", "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2"}
_DTYPES |= {"F8_E8M0": "float8_e8m0fnu", "F8_E4M3FNUZ": "float8_e4m3fnuz", "F8_E5M2FNUZ": "float8_e5m2fnuz"}
_DTYPES |= {f"F{bits}": f"float{bits}" for bits in (16, 32, 64)}
_DTYPES |= {
    f"{code}{bits}": f"{name}{bits}" for code, name in (("I", "int"), ("U", "uint")) for bits in (8, 16, 32, 64)
}
CODES = {dtype: code for code, dtype in _DTYPES.items()}


@dataclass
class Contents:
    """A file's header."""

    tensors: dict[str, StoredTensor]
    metadata: dict[str, str]


def _compact(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def load(path: str) -> Contents:
    size = source.stamp(path)[0]
    with source.open_binary(path) as file, parsing(path, "a safetensors file"):
        head = file.read(32)
        if head.startswith(b"version https://git-lfs"):
            raise DamagedCheckpointError(f"{path}: is a Git LFS pointer, not the data. Run `git lfs pull`.")
        start = 8 + int.from_bytes(head[:8], "little")
        if start > size:
            raise DamagedCheckpointError(f"{path}: is empty, truncated or no safetensors file. {RESTORE}")
        limits.check(path, "the size of its header", start, _LARGEST_HEADER)
        file.seek(8)
        header = json.loads(file.read(start - 8))
        limits.check(path, "the number of its tensors", len(header), limits.TENSORS)
        metadata = {key: str.__str__(value) for key, value in (header.pop(_METADATA, None) or {}).items()}
        crcs = _own_checksums(header, metadata)
        tensors = {name: _tensor(path, name, entry, start, crcs.get(name)) for name, entry in header.items()}
        position = start
        for record in sorted((tensor.record for tensor in tensors.values()), key=lambda r: (r.offset, r.size)):
            if record.offset != position:
                raise ValueError(f"{record.name} overlaps another tensor or leaves a hole")
            position += record.size
            if record.size <= _SMALL_TENSOR and position <= size:
                file.seek(record.offset)
                record.data = file.read(record.size)
                if record.crc not in (None, zlib_ng.crc32(record.data)):
                    raise ValueError(f"{record.name} fails its checksum")
        if position != size:
            raise DamagedCheckpointError(f"{path}: has {size:,} bytes, but its header lists {position:,}. {RESTORE}")
    return Contents(tensors, metadata)


def _own_checksums(header: dict[str, Any], metadata: dict[str, str]) -> dict[str, int]:
    """Another program may have copied them into a file of its own, where they do not apply."""
    first, *crcs = metadata.get(CHECKSUMS, "").split(" ")
    if first != f"{zlib_ng.crc32(_compact(header)):08x}":
        return {}
    return {name: int(crc, 16) for name, crc in zip(header, crcs, strict=True)}


def _tensor(path: str, name: str, entry: dict[str, Any], start: int, crc: int | None) -> StoredTensor:
    if entry["dtype"] not in _DTYPES:
        raise UnsupportedCheckpointError(
            f"{path}: {name} has the type {str(entry['dtype'])[:20]}, which packs quantised values. Use the model "
            "from before it was quantised."
        )
    dtype, shape, (first, stop) = _DTYPES[entry["dtype"]], as_shape(entry["shape"]), as_shape(entry["data_offsets"])
    if stop - first != prod(shape) * itemsize(dtype) or prod(size or 1 for size in shape) > max(stop, 1 << 31):
        raise ValueError(f"{name} does not have the bytes that its shape needs")
    return StoredTensor(Record(path, name, start + first, stop - first, crc), dtype, shape, row_major(shape))


class SafetensorsFile:
    """A planned file."""

    def __init__(self, tensors: dict[str, tuple[Payload, Shape]], metadata: dict[str, str]) -> None:
        self._metadata = metadata
        entries = {}
        placed, end = [], 0
        # The format allows no padding, so wider types go first to stay aligned.
        for name, (payload, shape) in sorted(tensors.items(), key=lambda item: -itemsize(item[1][0].dtype)):
            entries[name] = {
                "dtype": CODES[payload.dtype],
                "shape": shape,
                "data_offsets": (end, end + payload.size),
            }
            placed.append((end, payload))
            end += payload.size
        self._listing = _compact(entries)
        start = len(self.frame([0] * len(placed))[0][1])
        self.size = start + end
        self.sources: Sequence[tuple[int, Source]] = [(start + offset, payload) for offset, payload in placed]

    def frame(self, crcs: Sequence[int]) -> list[tuple[int, bytes]]:
        checksums = " ".join(f"{crc:08x}" for crc in (zlib_ng.crc32(self._listing), *crcs))
        header = _compact({_METADATA: self._metadata | {CHECKSUMS: checksums}})
        header = b",".join([header[:-1], self._listing[1:]]) if crcs else header
        header += b" " * (-(8 + len(header)) % 64)
        return [(0, len(header).to_bytes(8, "little") + header)]
