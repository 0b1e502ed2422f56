"""Where bytes are."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from unickpt.core.compact import Compact


@dataclass(slots=True, eq=False)
class Record(Compact):
    """A range of a file that has one checksum. Small ones can be held in `data` instead."""

    path: str
    name: str
    offset: int
    size: int
    crc: int | None = None
    data: bytes | None = None

    @classmethod
    def of(cls, data: bytes, path: str = "") -> "Record":
        return cls(path, "", 0, len(data), data=data)


class Span(NamedTuple):
    """A range of a record."""

    record: Record
    start: int
    size: int


class RankSpans(Protocol):
    """One span for each rank. Readers look them up on demand, so that a file that nobody needs stays closed."""

    def __getitem__(self, rank: int, /) -> Span: ...


@dataclass(unsafe_hash=True, slots=True)  # never changed, but a frozen one is slow to make, and there are millions
class StripedBytes(Compact):
    """Bytes dealt out to ranks: `width` bytes from each span in turn, `skip` bytes into it, beginning at `first`.

    ZeRO-1 and 2 cut a whole group, so a parameter begins at some `first`. ZeRO-3 cuts each parameter, so it
    is at some `skip`. Either way the parameters share `spans`, and the index grows with tensors plus ranks.
    """

    spans: RankSpans
    width: int
    skip: int = 0
    first: int = 0

    @classmethod
    def of(cls, span: Span) -> "StripedBytes":
        return cls((span,), span.size)

    def single_run(self, start: int, size: int) -> Span | None:
        """None if the bytes are on several ranks."""
        rank, within = divmod(self.first + start, self.width)
        if within + size > self.width:
            return None
        record, offset, _ = self.spans[rank]
        return Span(record, offset + self.skip + within, size)

    def runs(self, start: int, size: int) -> Iterator[Span]:
        position, stop = self.first + start, self.first + start + size
        while position < stop:
            rank, within = divmod(position, self.width)
            length = min(self.width - within, stop - position)
            span = self.spans[rank]
            yield Span(span.record, span.start + self.skip + within, length)
            position += length
