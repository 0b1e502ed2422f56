"""An output file, planned to the byte before any data is read."""

from collections.abc import Sequence
from typing import Protocol

from unickpt.model.payload import Payload
from unickpt.model.storage import Span

Source = Payload | Span


class OutputFile(Protocol):
    """Tensor data at fixed offsets, so that any worker can write any part, and a frame of headers around it."""

    size: int
    sources: Sequence[tuple[int, Source]]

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
