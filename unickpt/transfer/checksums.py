"""Checks source records from the checksums of whatever ranges were read, in any order, by any worker."""

from collections.abc import Iterable, Iterator, Set
from itertools import chain
from typing import NamedTuple

from zlib_ng import zlib_ng

from unickpt.core.records import Record, Span


class Entry(NamedTuple):
    """A range that was read, with its checksum."""

    record: Record
    start: int
    stop: int
    crc: int


class _Ranges:
    """The ranges read of one record. Neighbours merge, so a record that is read in order stays one range."""

    __slots__ = ("by_start", "by_stop", "record")

    def __init__(self, record: Record) -> None:
        self.record = record
        self.by_start: dict[int, tuple[int, int]] = {}
        self.by_stop: dict[int, int] = {}

    def _take(self, start: int) -> tuple[int, int]:
        stop, crc = self.by_start.pop(start)
        if self.by_stop.get(stop) == start:
            del self.by_stop[stop]
        return stop, crc

    def add(self, start: int, stop: int, crc: int) -> None:
        if start in self.by_stop:
            earlier = self.by_stop[start]
            start, crc = earlier, zlib_ng.crc32_combine(self._take(earlier)[1], crc, stop - start)
        if stop in self.by_start:
            later, later_crc = self._take(stop)
            stop, crc = later, zlib_ng.crc32_combine(crc, later_crc, later - stop)
        if start in self.by_start:
            if self.by_start[start][0] >= stop:
                return
            self._take(start)
        self.by_start[start] = stop, crc
        self.by_stop[stop] = start

    def drop_overlaps(self) -> None:
        """Those that remain are added again, since an overlap can have kept neighbours from merging."""
        ranges, position = sorted(self.by_start.items()), 0
        self.by_start, self.by_stop = {}, {}
        for start, (stop, crc) in ranges:
            if start >= position:
                self.add(start, stop, crc)
                position = stop


class ChecksumTracker:
    """The ranges that have been read of each record, with their checksums."""

    def __init__(self) -> None:
        self._ranges: dict[tuple[str, int], _Ranges] = {}
        self._sound: dict[tuple[str, int], Record] = {}  # read at once and found right, as most small ones are
        self._unread: dict[tuple[str, int], Record] = {}

    def require(self, record: Record) -> None:
        """Have the record checked, even if nothing of it is read."""
        if (key := (record.path, record.offset)) not in self._ranges and key not in self._sound:
            self._unread[key] = record

    def _list_ranges(self) -> Iterator[_Ranges]:
        return chain(self._ranges.values(), map(_Ranges, self._unread.values()))

    def add(self, entries: Iterable[Entry]) -> None:
        for record, start, stop, crc in entries:
            self._unread.pop(key := (record.path, record.offset), None)
            if (start, stop, crc) == (0, record.size, record.crc) and key not in self._ranges:
                self._sound[key] = record
            else:
                (self._ranges.get(key) or self._ranges.setdefault(key, _Ranges(record))).add(start, stop, crc)

    def merge(self, other: "ChecksumTracker") -> None:
        self.add(other.entries())
        for ranges in other._list_ranges():
            self.require(ranges.record)

    def keep_only(self, records: Set[tuple[str, int]]) -> None:
        """Leaves the others to someone else. They go by file and offset."""
        self._ranges = {key: ranges for key, ranges in self._ranges.items() if key in records}
        self._unread = {key: record for key, record in self._unread.items() if key in records}

    def entries(self) -> Iterator[Entry]:
        yield from (Entry(record, 0, record.size, record.crc or 0) for record in self._sound.values())
        for ranges in self._ranges.values():
            for start, (stop, crc) in ranges.by_start.items():
                yield Entry(ranges.record, start, stop, crc)

    def gaps(self) -> list[Span]:
        """What has yet to be read before every record can be checked: padding, mostly."""
        gaps = []
        for ranges in self._list_ranges():
            if ranges.record.crc is None:
                continue
            ranges.drop_overlaps()
            position, size = 0, ranges.record.size
            for start, (stop, _) in [*sorted(ranges.by_start.items()), (size, (size, 0))]:
                if start > position:
                    gaps.append(Span(ranges.record, position, start - position))
                position = stop
        return gaps

    def failures(self) -> list[Record]:
        """The records whose checksum is wrong. Call it when no gaps are left."""
        return [
            ranges.record
            for ranges in self._list_ranges()
            if ranges.record.crc is not None
            and ranges.by_start.get(0, (0, 0)) != (ranges.record.size, ranges.record.crc)
        ]

    def unchecked_files(self) -> list[str]:
        """The files whose tensors have no checksum. A file that is copied whole is a record without a name."""
        return sorted(
            {ranges.record.path for ranges in self._list_ranges() if ranges.record.crc is None and ranges.record.name}
        )
