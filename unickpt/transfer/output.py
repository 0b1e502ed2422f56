"""Writes a planned output: staged, checked against the source's checksums, flushed, then moved into place."""

import hashlib
import os
import shutil
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from unickpt.containers.output_file import OutputFile
from unickpt.errors import DamagedCheckpointError, OutputError, StorageFailure
from unickpt.storage import source
from unickpt.storage.local import sink
from unickpt.storage.local.staging import Staging, await_token
from unickpt.transfer.copying import Copier, source_crcs
from unickpt.transfer.journal import Done, Journal, read_journals
from unickpt.transfer.pool import Pool
from unickpt.transfer.reader import ViewReader
from unickpt.transfer.tasks import Batch, Family, Task, batch_size, plan_batches, share_of

Crcs = dict[str, list[int]]  # for each file, of each of its sources

_BLOCK_BYTES = 4096
_TAIL_BYTES = 4 << 10
_OWNERSHIP_SECONDS = 1.0  # between two looks at the token
_LIGHT_BYTES = 1 << 20  # a smaller batch is mostly Python


@dataclass
class Plan:
    """Paths are relative to the output folder."""

    files: dict[str, OutputFile]
    last_files: Callable[[Crcs], dict[str, bytes]] = lambda crcs: {}
    single_file: str | None = None  # the output is this file, not a folder
    companions: list[str] = field(default_factory=list)  # lie beside that file, and are replaced or removed with it
    pointers: dict[str, str] = field(default_factory=dict)  # written last, in the output's parent
    notes: list[str] = field(default_factory=list)
    families: dict[str, Family] = field(default_factory=dict)  # they save reads, and change no byte

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files.values())


@dataclass
class WriteRequest:
    destination: str
    stamps: dict[str, tuple[int, int]]  # of the source's files, from when they were indexed
    options: str  # whatever else decides the output's bytes
    check_destination: Callable[[], bool]  # raises unless it may be written; says whether to replace something
    judge_doubts: Callable[[Sequence[str]], None]


def write_output(plan: Plan, order: WriteRequest, pool: Pool) -> int:
    """Returns how many bytes an interrupted run had already written."""
    job = _Job(plan, order, pool)
    if pool.comm.rank:  # the staging folder is rank 0's: an NFS client would remember that it was absent
        return job.run()
    try:
        reused = job.run()
    except Exception as error:
        if not job.is_worth_keeping(error):
            job.staging.remove()
        raise
    else:
        job.staging.remove()
        return reused
    finally:
        job.staging.release()


class _Start(NamedTuple):
    folder: str
    new: str
    token: str
    finished: set[Task] | None  # None if the output is in place already


class _Job:
    def __init__(self, plan: Plan, order: WriteRequest, pool: Pool) -> None:
        self._plan = plan
        self._order = order
        self._pool = pool
        self._crcs: dict[Task, list[int]] = {}
        self._has_begun = False
        self._is_in_place = False
        self._is_anothers = False
        self._next_look = 0.0

    @cached_property
    def staging(self) -> Staging:
        parent = os.path.dirname(self._order.destination)
        companions = {name: os.path.join(parent, name) for name in self._plan.companions}
        return Staging(self._order.destination, self._plan.single_file, companions)

    def is_worth_keeping(self, error: Exception) -> bool:
        """Work on a damaged source is useless, and work on a full disk is in the way."""
        if isinstance(error, StorageFailure):
            is_useful = self._has_begun and self.staging.can_be_continued
        else:
            is_useful = not isinstance(error, (DamagedCheckpointError, OutputError))
        return self._is_in_place or self._is_anothers or is_useful

    def run(self) -> int:
        comm, batches = self._pool.comm, plan_batches(self._plan.files, self._plan.families)
        tasks = [task for batch in batches for task in batch]
        start = comm.on_rank0(lambda: self._start(tasks))
        if (finished := start.finished) is not None:
            comm.on_all_ranks(lambda: self._check_shared(start))
            self._has_begun = True
            pending = [left for batch in batches if (left := tuple(task for task in batch if task not in finished))]
            sizes = list(map(batch_size, pending))
            mine = [pending[at] for at in share_of(sizes, comm.rank, comm.size)]
            written = comm.on_all_ranks(lambda: self._write_batches(start, mine, sum(sizes)))
            for crcs in comm.gather(written):
                self._crcs |= crcs
            self._pool.check()
            self._order.judge_doubts(list(self._pool.doubts.values()))
            comm.on_rank0(self._commit)
        comm.on_rank0(self._write_pointers)
        return sum(task.size for task in (tasks if finished is None else finished))

    def _digest(self) -> str:
        digest = hashlib.sha256(ascii((sorted(self._order.stamps.items()), self._order.options)).encode())
        # Archives and some mounts give all files one time. A zip ends with the checksums of its records.
        for path in sorted(self._order.stamps):
            digest.update(source.read_tail(path, _TAIL_BYTES))
        for path, file in self._plan.files.items():
            digest.update(os.fsencode(path))
            for _, data in file.frame([0] * len(file.sources)):
                digest.update(data)
        return digest.hexdigest()

    def _start(self, tasks: list[Task]) -> _Start:
        staging, digest = self.staging, self._digest()
        if not source.exists(staging.folder):
            self._order.check_destination()
        staging.acquire()
        if staging.was_committed(digest):
            return _Start(staging.folder, staging.new, "", None)
        self._is_anothers = staging.has_unfinished_work()  # a run that merely lacks --force must not discard it
        self._order.check_destination()
        self._is_anothers = False
        self._has_begun = staging.has_unfinished_work()
        staging.prepare(digest)
        wanted = set(tasks)
        for done in read_journals(staging.folder, staging.new):
            if done.crcs.keys() <= wanted and not done.crcs.keys() <= self._crcs.keys():
                self._crcs |= done.crcs
                self._pool.tracker.add(done.entries)
                self._pool.doubts |= done.doubts
        needed = sum(task.size + _BLOCK_BYTES for task in tasks if task not in self._crcs)
        begun = {
            os.path.join(staging.new, task.path) for task in tasks if task not in self._crcs and task.is_whole_file
        }
        usage = shutil.disk_usage(staging.new)
        free = usage.free + sum(source.stamp(path)[0] for path in begun if source.exists(path))
        if usage.total and needed > free:  # some network file systems report no sizes at all
            raise OutputError(
                f"{self._order.destination}: needs {needed:,} bytes, but its disk has only {free:,} free. Free some "
                "space, or choose another disk."
            )
        return _Start(staging.folder, staging.new, staging.token, set(self._crcs))

    def _check_shared(self, start: _Start) -> None:
        if self._pool.comm.rank and not await_token(start.folder, start.token):
            raise OutputError(
                f"{self._order.destination}: worker {self._pool.comm.rank} does not see what worker 0 wrote beside "
                "it. Choose an output on a file system that all nodes share."
            )

    @contextmanager
    def _as_owner(self) -> Iterator[None]:
        """A rival that has taken the staging folder is the cause of whatever fails in it."""
        try:
            yield
        except (DamagedCheckpointError, OutputError):
            if self._pool.comm.rank == 0:
                self.staging.require_ownership()
            raise

    def _look_for_a_rival(self) -> None:
        if self._pool.comm.rank == 0 and time.monotonic() >= self._next_look:
            self._next_look = time.monotonic() + _OWNERSHIP_SECONDS
            self.staging.require_ownership()

    def _write_batches(self, start: _Start, batches: list[Batch], total: int) -> dict[Task, list[int]]:
        pool, written = self._pool, {}
        copier = Copier(self._plan.files, start.new, pool.advance, pool.open_files)

        def write(batch: Batch, reader: ViewReader) -> None:
            self._look_for_a_rival()
            crcs = copier.write(batch, reader)
            written.update(crcs)
            journal.add(Done(crcs, list(reader.tracker.entries()), dict(reader.doubts)))

        with self._as_owner(), Journal(start.folder, start.new) as journal:
            light = sum(map(batch_size, batches)) < len(batches) * _LIGHT_BYTES
            pool.run(batches, write, total, shared=True, light=light)
        return written

    def _commit(self) -> None:
        self.staging.require_ownership()
        by_file: dict[str, dict[Task, list[int]]] = defaultdict(dict)
        for task, part_crcs in sorted(self._crcs.items()):
            by_file[task.path][task] = part_crcs
        crcs = {path: source_crcs(file, by_file[path]) for path, file in self._plan.files.items()}
        frames = {path: self._plan.files[path].frame(crcs[path]) for path, done in by_file.items() if len(done) > 1}
        frames |= {path: [(0, data)] for path, data in self._plan.last_files(crcs).items()}
        for path, parts in frames.items():
            with sink.Sink(os.path.join(self.staging.new, path), truncate=path not in by_file) as out:
                out.write_parts(parts)
        for path in frames:
            sink.flush(os.path.join(self.staging.new, path))
        source.require_unchanged(self._order.stamps)
        self.staging.commit(replace=self._order.check_destination())

    def _write_pointers(self) -> None:
        self._is_in_place = True
        parent, name = os.path.split(self._order.destination)
        for pointer, text in self._plan.pointers.items():
            temporary = os.path.join(self.staging.folder, "pointer")
            if os.path.realpath(parent) != os.path.dirname(self.staging.folder):  # the output is a link to elsewhere
                temporary = os.path.join(parent, f".{pointer}.{name[:100]}.tmp")
            sink.replace_text(os.path.join(parent, pointer), text, temporary)
