"""The frames of files that are written in several parts, each of which is final once it is closed."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence

from unickpt.containers.output_file import OutputFile
from unickpt.transfer.tasks import Task


class Frame:
    """A file's headers, for these checksums of its sources."""

    def __init__(self, file: OutputFile, crcs: Sequence[int]) -> None:
        self.pieces = sorted(piece for piece in file.frame(crcs) if piece[1])

    def within(self, task: Task) -> Iterator[tuple[int, bytes]]:
        first = max(bisect_right(self.pieces, task.start, key=lambda piece: piece[0]) - 1, 0)
        for at in range(first, len(self.pieces)):
            offset, data = self.pieces[at]
            if offset >= task.stop:
                return
            if clipped := data[max(task.start - offset, 0) : task.stop - offset]:
                yield max(offset, task.start), clipped


def waiting_for_checksums(file: OutputFile, blank: Frame, tasks: Sequence[Task]) -> Iterator[Task]:
    """The tasks whose part of the frame is not known before all of the file's data has been read."""
    other = Frame(file, [0xFFFFFFFF] * len(file.sources))
    return (task for task in tasks if list(blank.within(task)) != list(other.within(task)))
