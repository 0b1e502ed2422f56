"""Cuts output files into tasks. The cuts do not depend on who does the work, so any workers can continue it."""

import heapq
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from unickpt.files.output_file import OutputFile, Source

# Tasks meet at page boundaries of the file, where network file systems let several nodes write.
TASK_BYTES = 64 << 20
_COST_OF_A_FILE = 64 << 10


class Part(NamedTuple):
    number: int  # of the source in its file
    source: Source
    offset: int  # of the source in the file
    start: int
    stop: int


class Task(NamedTuple):
    path: str
    start: int
    stop: int
    is_whole_file: bool

    @property
    def size(self) -> int:
        return self.stop - self.start

    def parts(self, file: OutputFile) -> Iterator[Part]:
        for number, (offset, source) in enumerate(file.sources):
            start, stop = max(self.start - offset, 0), min(self.stop - offset, source.size)
            if start < stop:
                yield Part(number, source, offset, start, stop)


def plan_tasks(files: dict[str, OutputFile]) -> list[Task]:
    return [
        Task(path, start, min(start + TASK_BYTES, file.size), file.size <= TASK_BYTES)
        for path, file in files.items()
        for start in range(0, max(file.size, 1), TASK_BYTES)
    ]


def share_of(sizes: Sequence[int], rank: int, ranks: int) -> list[int]:
    """Which items `rank` takes, in their order, so that all ranks get about as many bytes."""
    loads = [(0, member) for member in range(ranks)]
    mine = []
    for item in sorted(range(len(sizes)), key=lambda item: -sizes[item]):
        load, member = loads[0]
        heapq.heapreplace(loads, (load + sizes[item] + _COST_OF_A_FILE, member))
        if member == rank:
            mine.append(item)
    return sorted(mine)
