"""The headers of an uncompressed zip, with aligned records and zip64 where sizes need it.

`zipfile` cannot align records, which `torch.load(mmap=True)` needs, nor let several workers fill one file.
"""

import struct
from collections.abc import Sequence

_ALIGNMENT = 64
_ZIP64_FROM = 0xFFFFFFFF
_FLAGS = 0x808  # UTF-8 names; checksum and sizes follow the data
_DATE = 0x21  # 1980-01-01, so that equal data gives equal files
_VERSION = 45


class ZipLayout:
    """Places records of known sizes."""

    def __init__(self, folder: str, sizes: dict[str, int]) -> None:
        self._sizes = sizes
        self._names = [f"{folder}/{name}".encode() for name in sizes]
        self._offsets = []
        self.data_offsets = []
        offset = 0
        for name, size in zip(self._names, sizes.values(), strict=True):
            self._offsets.append(offset)
            self.data_offsets.append(offset + len(_local_header(name, size, offset)))
            offset = self.data_offsets[-1] + size + len(_descriptor(0, size))
        self._directory_offset = offset
        self.size = offset + len(self._directory([0] * len(sizes)))

    def frame(self, crcs: Sequence[int]) -> list[tuple[int, bytes]]:
        """Everything but the records' data, by offset."""
        parts = []
        for name, size, offset, crc in zip(self._names, self._sizes.values(), self._offsets, crcs, strict=True):
            header = _local_header(name, size, offset)
            parts += [(offset, header), (offset + len(header) + size, _descriptor(crc, size))]
        return [*parts, (self._directory_offset, self._directory(crcs))]

    def _directory(self, crcs: Sequence[int]) -> bytes:
        entries = b"".join(map(_directory_entry, self._names, self._sizes.values(), self._offsets, crcs))
        count, start = len(crcs), self._directory_offset
        end64 = struct.pack(
            "<4sQHHIIQQQQ", b"PK\x06\x06", 44, _VERSION, _VERSION, 0, 0, count, count, len(entries), start
        )
        locator = struct.pack("<4sIQI", b"PK\x06\x07", 0, start + len(entries), 1)
        few = min(count, 0xFFFF)
        end = struct.pack("<4sHHHHIIH", b"PK\x05\x06", 0, 0, few, few, len(entries), _narrow(start), 0)
        return entries + end64 + locator + end


def _narrow(value: int) -> int:
    return value if value < _ZIP64_FROM else 0xFFFFFFFF


def _zip64_field(*values: int) -> bytes:
    wide = [value for value in values if value >= _ZIP64_FROM]
    return struct.pack(f"<HH{len(wide)}Q", 1, 8 * len(wide), *wide) if wide else b""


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
    return struct.pack("<4s6H3I5H2I", b"PK\x01\x02", *fields, 0, 0, 0, 0, _narrow(offset)) + name + extra
