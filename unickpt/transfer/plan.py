"""What a writer hands to the copier, and its division into tasks. These do not depend on who does the work."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from itertools import groupby, pairwise
from typing import NamedTuple, TypeGuard

from unickpt.containers.output_file import OutputFile, Source
from unickpt.core.account import find_span_anchor, list_anchors
from unickpt.core.dtypes import itemsize
from unickpt.core.geometry import round_up
from unickpt.core.payload import Payload
from unickpt.core.records import Span
from unickpt.core.report import Item, Omission

# Tasks meet at page boundaries of the file, where network file systems let several nodes write.
TASK_BYTES = 64 << 20
_PAGE_BYTES = 64 << 10  # the largest in use
Crcs = Callable[[str], Sequence[int]]  # for each file, of each of its sources


class Part(NamedTuple):
    """The bytes of one source that are in a task."""

    number: int  # of the source in its file
    source: Source
    offset: int  # of the source in the file
    start: int
    stop: int


class Task(NamedTuple):
    """A range of an output file."""

    path: str
    start: int
    stop: int
    is_whole_file: bool

    @property
    def size(self) -> int:
        return self.stop - self.start

    def parts(self, file: OutputFile) -> Iterator[Part]:
        sources = file.sources
        first = max(bisect_right(sources, self.start, key=lambda placed: placed[0]) - 1, 0) if self.start else 0
        for number in range(first, len(sources)):
            offset, source = sources[number]
            if offset >= self.stop:
                return
            start, stop = max(self.start - offset, 0), min(self.stop - offset, source.size)
            if start < stop:
                yield Part(number, source, offset, start, stop)


Batch = tuple[Task, ...]  # one worker writes these together, because they are made from the same source bytes
FileGroup = tuple[str | int, ...]  # its files hold the TP ranks' cuts of the same tensors, at about the same offsets
_Leaders = dict[int, list[tuple[int, Hashable]]]  # by a view's id: from which element on which batch reads it


def plan_batches(
    files: Mapping[str, OutputFile], families: Mapping[str, FileGroup], part_bytes: int = 0
) -> list[Batch]:
    """Cuts the files into batches. One that repeats views is cut where the tasks that hold them first end.

    With `part_bytes`, each task is one part of that size.
    """
    batches: dict[Hashable, list[Task]] = defaultdict(list)
    leaders: _Leaders = defaultdict(list)
    followers = {path for path, file in files.items() if any(_repeats(source) for _, source in file.sources)}
    alone: list[Batch] = []  # an output can have half a million small files
    for path in sorted(files, key=lambda path: path in followers):
        file, family = files[path], families.get(path, path)
        if not followers and not families and file.size <= (part_bytes or TASK_BYTES):
            alone.append((Task(path, 0, file.size, True),))
            continue
        marks = _find_leaders(file, leaders, part_bytes or _PAGE_BYTES) if path in followers else {}
        for task, key in _cut(path, file.size, family, marks, part_bytes):
            batches[key].append(task)
            if followers and path not in followers:
                _note_views(task, file, key, leaders)
    # Threads that write into one file wait for its lock.
    return sorted([*map(tuple, batches.values()), *alone], key=lambda batch: batch[0].start)


def measure_batch(batch: Batch) -> int:
    return sum(task.size for task in batch)


def _repeats(source: Source) -> TypeGuard[Payload]:
    return isinstance(source, Payload) and source.repeats


def _note_views(task: Task, file: OutputFile, key: Hashable, leaders: _Leaders) -> None:
    for part in task.parts(file):
        if not isinstance(part.source, Payload) or part.source.is_state:
            continue
        for view, elements, _ in part.source.within(part.start, part.stop):
            if view is not None:
                leaders[id(view)].append((elements.start, key))


def _find_leaders(file: OutputFile, leaders: _Leaders, page: int) -> dict[int, Hashable]:
    """From which offset on which batch reads the same; None where none does."""
    marks: dict[int, Hashable] = {}
    for at, (offset, source) in enumerate(file.sources):
        found: list[tuple[int, Hashable]] = []
        if _repeats(source):
            (whole,), size = source.fragments(), itemsize(source.dtype)
            found = [(offset + element * size, key) for element, key in leaders[id(whole.view)]]
        for start, key in sorted(found, key=lambda mark: mark[0]) or [(offset, None)]:
            marks[round_up(start, page) if at or start > offset else 0] = key
    return marks


def _cut(
    path: str, size: int, family: Hashable, marks: dict[int, Hashable], part_bytes: int
) -> Iterator[tuple[Task, Hashable]]:
    keys, leader, step = {}, None, part_bytes or TASK_BYTES
    for start in sorted({*range(0, max(size, 1), step), *(mark for mark in marks if mark < size)}):
        leader = marks.get(start, leader)
        keys[start] = leader or (family, start // step)
    starts = list(keys) if part_bytes else [next(run) for _, run in groupby(keys, keys.get)]
    for start, stop in pairwise([*starts, size]):
        yield Task(path, start, stop, len(starts) == 1), keys[start]


@dataclass
class Plan:
    """Every file of an output, to the byte. Paths are relative to the output folder."""

    files: dict[str, OutputFile]
    last_files: Callable[[Crcs], dict[str, bytes]] = lambda crcs: {}
    single_file: str | None = None  # the output is this file, not a folder
    companions: list[str] = field(default_factory=list)  # are beside that file, and are replaced or removed with it
    pointers: dict[str, str] = field(default_factory=dict)  # written last, in the output's parent
    advice: list[str] = field(default_factory=list)  # how to load it
    notes: list[str] = field(default_factory=list)
    holds: Set[Item] = frozenset()  # the small items that it has as the index does; its tensors speak for themselves
    omissions: Sequence[Omission] = ()
    families: dict[str, FileGroup] = field(default_factory=dict)  # they save reads, and change no byte

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files.values())

    def list_anchors(self) -> Iterator[Hashable]:
        """Those of all the stored data that it copies."""
        for file in self.files.values():
            for _, source in file.sources:
                if isinstance(source, Span):
                    yield find_span_anchor(source)
                    continue
                for view, elements, _ in source.fragments():
                    if not elements.start:
                        yield from list_anchors(view)
