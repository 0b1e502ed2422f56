"""Write the tasks of one batch in step, so that source bytes are read once, and then the files' headers."""

from bisect import bisect_right
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import ExitStack
from math import prod
from typing import NamedTuple

from zlib_ng import zlib_ng

from unickpt.containers.output_file import OutputFile
from unickpt.core.dtypes import itemsize
from unickpt.core.geometry import ceil_div, is_contiguous
from unickpt.core.payload import Payload
from unickpt.core.view import View
from unickpt.storage.store import Sink, Staging
from unickpt.transfer.plan import Batch, Part, Task
from unickpt.transfer.read_cache import SHARED_BYTES
from unickpt.transfer.reader import CHUNK_BYTES, ViewReader
from unickpt.transfer.transposing import is_transposed

_Round = list[tuple[Task, Part]]  # parts that may be made from the same bytes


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


def list_waiting_tasks(file: OutputFile, blank: Frame, tasks: Sequence[Task]) -> Iterator[Task]:
    """The tasks whose part of the frame is not known before all of the file's data has been read."""
    other = Frame(file, [0xFFFFFFFF] * len(file.sources))
    return (task for task in tasks if list(blank.within(task)) != list(other.within(task)))


class _Piece(NamedTuple):
    task: Task
    view: View
    itemsize: int
    part: Part  # of a payload that is just this view


class Copier(NamedTuple):
    """Fills the parts of planned files."""

    files: Mapping[str, OutputFile]
    staging: Staging
    advance: Callable[[int], None]
    open_files: int
    frames: Mapping[str, Frame] = {}  # of the files whose parts have to hold their share of it
    withheld: Set[Task] = frozenset()  # these are only summed

    def write(self, batch: Batch, reader: ViewReader) -> dict[Task, list[int]]:
        """Writes a batch, and returns the checksums of each task's parts."""
        with _Sinks(self.staging, self.open_files, self.withheld) as sinks:
            if batch[1:]:
                crcs, copied = self._copy_in_step(batch, reader, sinks)
            else:
                out, crcs, copied = sinks.of(task := batch[0]), {task: []}, {task: 0}
                for part in task.parts(self.files[task.path]):
                    crcs[task].append(self._copy(part, reader, out))
                    copied[task] += part.stop - part.start
            for task in batch:
                file, out = self.files[task.path], sinks.of(task)
                if task.is_whole_file:
                    write_frame(out, file.frame(combine_source_crcs(file, {task: crcs[task]})))
                elif task.path in self.frames:
                    write_frame(out, self.frames[task.path].within(task))
                self.advance(task.size - copied[task])
        return crcs

    def _copy_in_step(
        self, batch: Batch, reader: ViewReader, sinks: "_Sinks"
    ) -> tuple[dict[Task, list[int]], dict[Task, int]]:
        """The checksums of each task's parts, and their bytes."""
        written: dict[Task, list[tuple[int, int, int, int]]] = {task: [] for task in batch}
        for parts in self._rounds(batch):
            with reader.sharing(len(parts) > 1):
                for task, part in parts:
                    crc = self._copy(part, reader, sinks.of(task))
                    written[task].append((part.offset + part.start, part.number, crc, part.stop - part.start))
        sizes = {task: sum(size for *_, size in stretches) for task, stretches in written.items()}
        return {task: _join_crcs(stretches) for task, stretches in written.items()}, sizes

    def _copy(self, part: Part, reader: ViewReader, out: Sink) -> int:
        crc, offset = 0, part.offset + part.start
        for chunk in reader.fetch(part.source, part.start, part.stop):
            crc = zlib_ng.crc32(chunk, crc)
            out.write(offset, chunk)
            offset += len(chunk)
            self.advance(len(chunk))
        assert offset == part.offset + part.stop
        return crc

    def _rounds(self, batch: Batch) -> Iterator[_Round]:
        """The TP ranks' files hold one state of one tensor under one source number. A follower goes by its view."""
        alike: dict[tuple[int, str], list[_Piece]] = defaultdict(list)
        numbers: dict[int, int] = {}
        for task in batch:
            for part in task.parts(self.files[task.path]):
                if not isinstance(part.source, Payload):
                    yield [(task, part)]
                    continue
                dtype, size = part.source.dtype, itemsize(part.source.dtype)
                for view, elements, position in part.source.within(part.start, part.stop):
                    offset = part.offset + (position - elements.start) * size
                    if view is None:
                        zeros = Payload(dtype, len(elements), list)
                        yield [(task, Part(part.number, zeros, offset, 0, zeros.size))]
                    else:
                        key = numbers.setdefault(id(view), part.number), view.name
                        alone = Payload.of(view, dtype, part.source.repeats)
                        own = Part(part.number, alone, offset, elements.start * size, elements.stop * size)
                        alike[key].append(_Piece(task, view, size, own))
        for pieces in alike.values():
            if len(pieces) > 1 and _is_one_small_transpose(pieces):
                yield [(piece.task, piece.part) for piece in pieces]
            elif len(pieces) > 1 and _may_overlap(pieces):
                yield from _in_step(pieces)
            else:
                yield from ([(piece.task, piece.part)] for piece in pieces)


def _is_one_small_transpose(pieces: list[_Piece]) -> bool:
    """Each takes some columns of every stored row, so the rows are read once and kept for all."""
    return sum(piece.view.nbytes for piece in pieces) <= SHARED_BYTES and is_transposed(pieces[0].view)


def _may_overlap(pieces: list[_Piece]) -> bool:
    """Cuts along the rows do not, and are spared the copy that sharing costs. Transposed ones need large blocks."""
    if is_transposed(pieces[0].view) or any(piece.view.is_computed for piece in pieces):
        return False
    shards = [part.copies[0].resolve() for piece in pieces for part in piece.view.pieces]
    starts = {(id(shard.stream), shard.offset) for shard in shards}
    return len(starts) < len(shards) or not all(is_contiguous(shard.shape, shard.strides) for shard in shards)


def _in_step(pieces: list[_Piece]) -> Iterator[_Round]:
    """A round takes the same elements of every piece, and as many as the reader can keep."""
    view = pieces[0].view
    spread = max([len({id(piece.view) for piece in pieces}), *(len(part.copies) for part in view.pieces)])
    step = max(min(SHARED_BYTES // 2 // spread, CHUNK_BYTES) // itemsize(view.dtype), 1)
    if (row := prod(view.shape[1:])) <= step:
        step -= step % row
    rounds: dict[int, _Round] = defaultdict(list)
    for task, _, size, part in pieces:
        width = step * size
        for at in range(part.start // width, ceil_div(part.stop, width)):
            start, stop = max(at * width, part.start), min((at + 1) * width, part.stop)
            rounds[at].append((task, part._replace(start=start, stop=stop)))
    return (rounds[at] for at in sorted(rounds))


def _join_crcs(stretches: list[tuple[int, int, int, int]]) -> list[int]:
    crcs: dict[int, int] = {}
    for _, number, crc, size in sorted(stretches):
        crcs[number] = zlib_ng.crc32_combine(crcs.get(number, 0), crc, size)
    return list(crcs.values())


def combine_source_crcs(file: OutputFile, done: Mapping[Task, Sequence[int]]) -> list[int]:
    """Each source's checksum, which is right if its tasks are all `done`."""
    crcs = [0] * len(file.sources)
    for task, part_crcs in sorted(done.items()):
        for part, crc in zip(task.parts(file), part_crcs, strict=True):
            crcs[part.number] = zlib_ng.crc32_combine(crcs[part.number], crc, part.stop - part.start)
    return crcs


def write_frame(out: Sink, pieces: Iterable[tuple[int, bytes]]) -> None:
    """Pieces that touch are written in one call."""
    start, pending = 0, bytearray()
    for offset, data in pieces:
        if offset != start + len(pending) or len(data) > CHUNK_BYTES:
            if pending:
                out.write(start, bytes(pending))
            start, pending = offset, bytearray()
        if len(data) > CHUNK_BYTES:  # a DCP's metadata can be too large to copy
            out.write(offset, data)
        else:
            pending += data
    if pending:
        out.write(start, bytes(pending))


class _Nowhere:
    def write(self, offset: int, data: bytes | memoryview) -> None:
        return

    def close(self) -> None:
        return

    pause = close


class _Sinks(ExitStack):
    """A batch's parts. Only those that were written last hold a descriptor."""

    def __init__(self, staging: Staging, capacity: int, withheld: Set[Task]) -> None:
        super().__init__()
        self._staging, self._capacity, self._withheld = staging, capacity, withheld
        self._sinks: dict[Task, Sink] = {}
        self._active: OrderedDict[Task, None] = OrderedDict()

    def of(self, task: Task) -> Sink:
        if task not in self._active and len(self._active) >= self._capacity:
            self._sinks[self._active.popitem(last=False)[0]].pause()
        if task not in self._sinks:
            self._sinks[task] = sink = _Nowhere() if task in self._withheld else self._staging.part(*task)
            self.push(lambda failure, *_: sink.pause() if failure else sink.close())
        self._active[task] = None
        self._active.move_to_end(task)
        return self._sinks[task]
