"""Threads that each own a reader. File I/O, checksums and numpy's copies all release the interpreter's lock."""

import threading
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from contextvars import copy_context
from typing import Any, TypeVar

from unickpt.containers.torch_load import checksum_error
from unickpt.core.records import Span
from unickpt.distributed.communicator import Communicator
from unickpt.errors import DamagedCheckpointError, Problem, UsageError
from unickpt.storage.stores import get_access
from unickpt.transfer.checksums import ChecksumTracker
from unickpt.transfer.forks import count_cores
from unickpt.transfer.neighbours import Neighbours, group_neighbours
from unickpt.transfer.plan import TASK_BYTES
from unickpt.transfer.reader import CHUNK_BYTES, ViewReader
from unickpt.transfer.sharing import share_of

Job = TypeVar("Job")

_OPEN_FILES = 256  # in all, well under the usual limit of 1,024
_MOST_WORKERS = 32  # each holds 4 to 16 MiB
_FAR_WORKERS = 24  # at 30 ms a request and 80 MB/s a connection, about 1 GB/s
_PULSE_SECONDS = 0.2


class _Stopped(Exception):
    pass


def count_default_workers() -> int:
    if get_access().is_remote:
        return _FAR_WORKERS
    return min(max(count_cores(), 4), 8)  # threads wait for the disk, so few cores still want several


class Pool:
    """Runs jobs, and gathers what their readers noted into one tracker and one list of suspects.

    `progress` labels a progress bar.
    """

    def __init__(
        self,
        workers: int | None = None,
        progress: str | None = None,
        comm: Communicator | None = None,
        checksums: bool = True,
    ) -> None:
        if workers is not None and workers < 1:
            raise UsageError(f"workers must be at least 1, not {workers}.")
        self.workers = min(workers or count_default_workers(), _MOST_WORKERS)
        self.open_files = _OPEN_FILES // self.workers  # for each to read, and as many to write
        self.comm = comm or Communicator()
        self.tracker = ChecksumTracker()
        self.suspects: dict[str, str] = {}
        self.bytes_read = 0
        self.files_read: set[str] = set()
        self._label = progress if self.comm.rank == 0 else None
        self._checksums = checksums
        self._advanced = 0
        self._lock = threading.Lock()
        self._stop = threading.Event()
        self._all_hands = threading.Event()

    def without_checksums(self) -> "Pool":
        return Pool(self.workers, self._label, self.comm, checksums=False)

    def advance(self, size: int) -> None:
        """Moves the bar, and ends a job soon after a failure or a signal. Jobs call it for every chunk."""
        if self._stop.is_set():
            raise _Stopped
        with self._lock:
            self._advanced += size

    def absorb(self, reader: ViewReader) -> None:
        """Take over what the reader has noted so far."""
        with self._lock:
            self.tracker.merge(reader.tracker)
            self.suspects |= reader.suspects
            self.bytes_read += reader.files.bytes_read
            self.files_read |= reader.files.paths
        reader.tracker, reader.suspects = ChecksumTracker(), {}
        reader.files.bytes_read, reader.files.paths = 0, set()

    def run(
        self,
        jobs: Sequence[Job],
        work: Callable[[Job, ViewReader], None],
        total: int = 0,
        shared: bool = False,
        light: bool = False,
        most: int | None = None,
        spans_of: Callable[[Job], Iterable[Span]] | None = None,
    ) -> None:
        """Runs `work` on each job. `total` is the bar's length in bytes.

        If `shared`, every worker calls this, and stops when one fails.
        More threads than cores only fight, so the rest join once the first are seen to wait for the disk. `light` jobs
        are mostly Python, which has a use for one core. `most` caps the threads. `spans_of` tells a far store
        what a job is going to read.
        """
        is_remote = get_access().is_remote
        groups = group_neighbours(jobs, spans_of) if is_remote and spans_of else None
        pending = iter(range(count := len(groups or jobs)))
        first_hands = self.workers if is_remote else 1 if light else count_cores()

        def worker(number: int) -> None:
            if number >= first_hands:
                self._all_hands.wait()
            with ViewReader(self._checksums, self.open_files, self.workers) as reader:
                for at in pending:  # a range's iterator hands each item to one thread
                    group = groups[at] if groups else Neighbours([jobs[at]])
                    reader.expect(group.spans)
                    for job in group.jobs:
                        self.advance(0)
                        work(job, reader)
                        self.absorb(reader)

        self._stop.clear()
        self._all_hands.clear()
        self._advanced, threads = 0, min(self.workers, count, most or self.workers)
        with ThreadPoolExecutor(self.workers) as executor:
            try:
                futures = [executor.submit(copy_context().run, worker, number) for number in range(threads)]
                for future in futures[:1]:
                    future.add_done_callback(lambda _: self._all_hands.set())
                self._watch(futures, total, self.comm if shared else Communicator(), first_hands)
            finally:
                self._stop.set()
                self._all_hands.set()
        for future in futures:
            if not isinstance(future.exception(), _Stopped):
                future.result()

    def _watch(self, futures: list[Future[None]], total: int, comm: Communicator, first_hands: int) -> None:
        bar: Any = None
        if self._label and total:
            from tqdm import tqdm  # slow to import, and often not wanted

            bar = tqdm(desc=self._label, total=total, unit="B", unit_scale=True, unit_divisor=1024)
        try:
            while True:
                worked = time.process_time()
                done, running = wait(futures, _PULSE_SECONDS, FIRST_EXCEPTION)
                if time.process_time() - worked < _PULSE_SECONDS * (first_hands - 0.5):
                    self._all_hands.set()
                pulses = comm.gather((self._advanced, bool(running), any(future.exception() for future in done)))
                if bar is not None:
                    bar.update(sum(advanced for advanced, _, _ in pulses) - bar.n)
                if any(failed for _, _, failed in pulses) or not any(running for _, running, _ in pulses):
                    return
        finally:
            if bar is not None:
                bar.close()

    def checksum_problems(self) -> list[str]:
        """Read what is left of every record that was touched, and name those that fail. Every worker calls this."""
        comm = self.comm
        readers = self._join_trackers()
        gaps = comm.on_rank0(lambda: [(gap, readers.get(gap.record.path)) for gap in _cut(self.tracker.gaps())])
        # Padding goes to a member that has read from its file, so that nobody opens a file just for that.
        mine = [gap for gap, reader in gaps if gap.size <= CHUNK_BYTES and reader == comm.rank]
        spread = [gap for gap, reader in gaps if gap.size > CHUNK_BYTES or reader is None]
        mine += [
            spread[at] for at in share_of([gap.size for gap in spread], comm.rank, comm.size, lambda at: [spread[at]])
        ]

        def read(span: Span, reader: ViewReader) -> None:
            for chunk in reader.fetch(span):
                self.advance(len(chunk))

        total = sum(gap.size for gap, _ in gaps)
        comm.on_all_ranks(lambda: self.run(mine, read, total if total > TASK_BYTES else 0, shared=True))
        self._join_trackers()
        return comm.on_rank0(
            lambda: sorted(Problem(str(checksum_error(each)), path=each.path) for each in self.tracker.failures())
        )

    def check(self) -> None:
        if problems := self.checksum_problems():
            raise DamagedCheckpointError(*problems)

    def _join_trackers(self) -> dict[str, int]:
        """Hand every member's tracker to rank 0, and tell it one member that has read from each file."""
        comm = self.comm
        readers: dict[str, int] = {}
        if comm.size > 1:
            for rank, (tracker, suspects) in enumerate(
                comm.collect((self.tracker, self.suspects) if comm.rank else (ChecksumTracker(), {}))
            ):
                readers |= {entry.record.path: rank for entry in (tracker if rank else self.tracker).entries()}
                self.tracker.merge(tracker)
                self.suspects |= suspects
            if comm.rank:
                self.tracker = ChecksumTracker()
            self.suspects = comm.broadcast(self.suspects)
        return readers


def _cut(spans: list[Span]) -> list[Span]:
    return [
        Span(record, start + offset, min(TASK_BYTES, size - offset))
        for record, start, size in spans
        for offset in range(0, size, TASK_BYTES)
    ]
