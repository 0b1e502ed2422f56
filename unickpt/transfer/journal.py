"""Notes each finished batch of tasks once its bytes are on the disk, so that a rerun can skip it."""

import json
import queue
import threading
import uuid
from collections.abc import Iterator
from typing import NamedTuple

from unickpt.core.records import Record
from unickpt.storage.store import Staging, Stamp
from unickpt.transfer.checksums import Entry
from unickpt.transfer.tasks import Task

_PAUSE_SECONDS = 0.25  # the files that finish meanwhile share one flush of the file system's own journal


class Done(NamedTuple):
    """A finished batch."""

    crcs: dict[Task, list[int]]  # of each task's parts
    entries: list[Entry]  # the source is checked as a whole, so what was read of it has to be kept
    doubts: dict[str, str]


class Journal:
    """Flushes and notes in a thread of its own, so that the workers never wait for the disk."""

    def __init__(self, staging: Staging) -> None:
        self._staging = staging
        self._name = uuid.uuid4().hex
        self._size = 0
        self._numbers: dict[tuple[str, int], int] = {}
        self._queue: queue.SimpleQueue[Done] = queue.SimpleQueue()
        self._closing = threading.Event()
        self._is_abandoned = False
        self._failure: Exception | None = None
        self._thread = threading.Thread(target=self._run, daemon=True)

    def __enter__(self) -> "Journal":
        self._thread.start()
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        self._is_abandoned = error_type is not None
        self._closing.set()
        self._thread.join()
        if self._failure and error_type is None:
            raise self._failure

    def add(self, done: Done) -> None:
        if self._failure:
            raise self._failure
        self._queue.put(done)

    def _run(self) -> None:
        try:
            is_last = False
            while not is_last:
                is_last = self._closing.wait(_PAUSE_SECONDS)
                lines = []
                for _ in range(self._queue.qsize()):
                    if not self._is_abandoned:
                        lines.append(self._flush(self._queue.get()))
                if data := "".join(lines).encode():
                    self._staging.write_journal(self._name, self._size, data)
                    self._size += len(data)
        except Exception as error:
            self._failure = error

    def _flush(self, done: Done) -> str:
        stamps = {}
        for name in dict.fromkeys(task.path for task in done.crcs):
            self._staging.flush(name)
            stamps[name] = self._staging.stamp(name)
        tasks = [(task, stamps[task.path], crcs) for task, crcs in done.crcs.items()]
        records, ranges = [], []
        for record, *rest in done.entries:
            if (record.path, record.offset) not in self._numbers:
                self._numbers[record.path, record.offset] = len(self._numbers)
                records.append([record.path, record.name, record.offset, record.size, record.crc])
            ranges.append([self._numbers[record.path, record.offset], *rest])
        return json.dumps([tasks, records, ranges, done.doubts]) + "\n"


def finished_batches(staging: Staging) -> Iterator[Done]:
    """The batches of earlier runs whose files are as those runs left them."""
    for lines in staging.read_journals():
        records: list[Record] = []
        for line in lines:
            try:
                tasks, new_records, ranges, doubts = json.loads(line)
                records += [Record(*record) for record in new_records]
                stamps = {Task(*fields): stamp for fields, stamp, _ in tasks}
                entries = [Entry(records[number], *rest) for number, *rest in ranges]
            except (ValueError, TypeError, LookupError):  # the line that the kill cut short
                break
            if all(_is_untouched(task, stamp, staging.stamp(task.path)) for task, stamp in stamps.items()):
                yield Done({task: crcs for task, (*_, crcs) in zip(stamps, tasks, strict=True)}, entries, doubts)


def _is_untouched(task: Task, then: list[int], now: Stamp | None) -> bool:
    return now is not None and (list(now) == then if task.is_whole_file else now[0] >= then[0])
