"""Notes each finished batch of tasks once its bytes are on the disk, so that a rerun can skip it."""

import json
import queue
import threading
import uuid
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from unickpt.core.records import Record
from unickpt.storage.store import Staging
from unickpt.transfer.checksums import Entry
from unickpt.transfer.plan import Task

_PAUSE_SECONDS = 0.25  # the files that finish meanwhile share one flush of the file system's own journal


class Done(NamedTuple):
    """A finished batch."""

    crcs: dict[Task, list[int]]  # of each task's parts
    entries: Iterable[Entry]  # the source is checked as a whole, so what was read of it has to be kept
    suspects: dict[str, str]


class Journal:
    """Flushes and notes in a thread of its own, so that the workers never wait for the disk."""

    def __init__(self, staging: Staging) -> None:
        self._staging = staging
        self._name = uuid.uuid4().hex
        self._size = 0
        self._numbers: dict[Record, int] = {}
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
        for name in dict.fromkeys(task.path for task in done.crcs):
            self._staging.flush(name)
        tasks = [(task, self._staging.receipt(task), crcs) for task, crcs in done.crcs.items()]
        records, ranges = [], []  # as text, since a task can have a hundred thousand
        for record, start, stop, crc in done.entries:
            if (number := self._numbers.get(record)) is None:
                number = self._numbers[record] = len(self._numbers)
                records.append(json.dumps([record.path, record.name, record.offset, record.size, record.crc]))
            ranges.append(f"[{number},{start},{stop},{crc}]")
        return f"[{json.dumps(tasks)},[{','.join(records)}],[{','.join(ranges)}],{json.dumps(done.suspects)}]\n"


def read_finished_batches(staging: Staging, are_current: Callable[[list[Done]], bool]) -> list[Done]:
    """The batches of earlier runs whose parts are as those runs left them. One without a receipt was only summed."""
    noted = [each for lines in staging.read_journals() for each in _parse_lines(lines)]
    if not are_current([done for done, _ in noted]):
        staging.discard_journals()
        return []
    adopted = iter(staging.adopt([item for _, receipts in noted for item in receipts]))
    return [done for done, receipts in noted if all([next(adopted) for _ in receipts])]  # noqa: C419


def _parse_lines(lines: Iterable[bytes]) -> Iterator[tuple[Done, list[tuple[Task, Any]]]]:
    records: list[Record] = []
    for line in lines:
        try:
            tasks, new_records, ranges, suspects = json.loads(line)
            records += [Record(*record) for record in new_records]
            crcs = {Task(*fields): crcs for fields, _, crcs in tasks}
            entries = [Entry(records[number], *rest) for number, *rest in ranges]
        except (ValueError, TypeError, LookupError):  # the line that the kill cut short
            return
        yield Done(crcs, entries, suspects), [(Task(*fields), receipt) for fields, receipt, _ in tasks if receipt]
