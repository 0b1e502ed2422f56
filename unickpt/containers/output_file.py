"""An output file, planned to the byte before any data is read."""

from array import array
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate, islice
from typing import Any, Protocol

from unickpt.core.geometry import round_up
from unickpt.core.payload import Payload
from unickpt.core.records import Record, Span
from unickpt.storage.source import stamp

Source = Payload | Span

_ALIGNMENT = 64


class OutputFile(Protocol):
    """Tensor data at fixed offsets, so that any worker can write any part, and a frame of headers around it."""

    @property
    def size(self) -> int: ...

    @property
    def sources(self) -> Sequence[tuple[int, Source]]: ...

    def frame(self, crcs: Sequence[int]) -> list[tuple[int, bytes]]:
        """All other bytes, by offset, given each source's CRC-32."""
        ...


class PlainFile:
    """`head`, then the sources end to end."""

    def __init__(self, head: bytes = b"", sources: Sequence[Source] = ()) -> None:
        self._head = head
        self.size = len(head)
        placed = []
        for source in sources:
            placed.append((self.size, source))
            self.size += source.size
        self.sources: Sequence[tuple[int, Source]] = placed

    def frame(self, crcs: Sequence[int]) -> list[tuple[int, bytes]]:
        return [(0, self._head)]


class _JoinedSources(Sequence[tuple[int, Source]]):
    """They are looked up on demand, since a DCP can have half a million."""

    def __init__(self, files: Sequence[OutputFile], offsets: Sequence[int]) -> None:
        self._files, self._offsets = files, offsets
        self._firsts = array("Q", accumulate((len(file.sources) for file in files), initial=0))

    def __len__(self) -> int:
        return self._firsts[-1]

    def __getitem__(self, number: Any) -> Any:
        at = bisect_right(self._firsts, number) - 1
        offset, source = self._files[at].sources[number - self._firsts[at]]
        return self._offsets[at] + offset, source


class Concatenated:
    """Several files in one, each at an aligned offset."""

    def __init__(self, files: Sequence[OutputFile]) -> None:
        self._files = files
        self.offsets = array("Q", accumulate((round_up(file.size, _ALIGNMENT) for file in files[:-1]), initial=0))
        self.size = self.offsets[-1] + files[-1].size
        self.sources: Sequence[tuple[int, Source]] = _JoinedSources(files, self.offsets)

    def frame(self, crcs: Sequence[int]) -> list[tuple[int, bytes]]:
        rest = iter(crcs)
        return [
            (start + offset, data)
            for start, file in zip(self.offsets, self._files, strict=True)
            for offset, data in file.frame(list(islice(rest, len(file.sources))))
        ]


def copy_of(path: str) -> PlainFile:
    size = stamp(path)[0]
    return PlainFile(sources=[Span(Record(path, "", 0, size), 0, size)])
