"""The headers of an uncompressed zip, with aligned records and zip64 where sizes need it.

`zipfile` cannot align records, which `torch.load(mmap=True)` needs, nor let several workers fill one file.
"""

import struct
from array import array
from collections.abc import Iterator, Sequence

_ALIGNMENT = 64
_ZIP64_FROM = 0xFFFFFFFF
_FLAGS = 0x808  # UTF-8 names; checksum and sizes follow the data
_DATE = 0x21  # 1980-01-01, so that equal data gives equal files
_VERSION = 45
_ENTRY = struct.Struct("<4s6H3I5H2I")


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
