"""Writes a planned output: staged, checked against the source's checksums, flushed, then moved into place."""

import hashlib
import os
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, contextmanager

from unickpt.errors import DamagedCheckpointError, OutputError
from unickpt.storage import source
from unickpt.storage.store import Staging
from unickpt.storage.stores import store_for
from unickpt.transfer.copying import Copier, source_crcs
from unickpt.transfer.destination import WriteRequest
from unickpt.transfer.journal import Done, Journal, finished_batches
from unickpt.transfer.plan import Plan
from unickpt.transfer.pool import Pool
from unickpt.transfer.reader import ViewReader
from unickpt.transfer.tasks import Batch, Task, around, batch_size, header_tasks, plan_batches, share_of

_BLOCK_BYTES = 4096
_TAIL_BYTES = 4 << 10
_OWNERSHIP_SECONDS = 1.0  # between two looks at the token
_LIGHT_BYTES = 1 << 20  # a smaller batch is mostly Python


class Output:
    """A plan on its way to its destination. Every worker enters it, then calls `copy` and `commit`."""

    def __init__(self, plan: Plan, request: WriteRequest, pool: Pool) -> None:
        self._plan, self._request, self._pool, self._comm = plan, request, pool, pool.comm
        self._store = store_for(request.destination)
        self._own: Staging | None = None  # only on worker 0: an NFS client would remember that it was absent
        self._crcs: dict[Task, list[int]] = {}
        self._next_look = 0.0

    def __enter__(self) -> "Output":
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if self._own:
            self._own.close(error)

    def copy(self) -> int:
        """Stages every file, and checks the source. Returns how many bytes an interrupted run had already written."""
        comm, (batches, late) = self._comm, self._cut()
        self._staging, finished = comm.on_rank0(lambda: self._begin(batches))
        self._is_committed = finished is None
        if finished is None:
            return self._plan.size
        comm.on_all_ranks(lambda: self._staging.join(comm.rank))
        pending = [left for batch in batches if (left := tuple(task for task in batch if task not in finished))]
        sizes = list(map(batch_size, pending))
        mine = [pending[at] for at in share_of(sizes, comm.rank, comm.size)]
        for crcs in comm.gather(comm.on_all_ranks(lambda: self._write_batches(mine, sum(sizes)))):
            self._crcs |= crcs
        comm.on_rank0(lambda: self._write_frames(late))
        self._pool.check()
        return sum(task.size for task in finished)

    def commit(self) -> None:
        if not self._is_committed:
            self._comm.on_rank0(self._commit)
        self._comm.on_rank0(lambda: self._staging.point(self._plan.pointers))

    def _cut(self) -> tuple[list[Batch], dict[str, list[Task]]]:
        """The batches, and for each file that takes several tasks those that have to wait for the others."""
        files, part_bytes = self._plan.files, self._store.part_bytes or 0
        batches = plan_batches(files, self._plan.families, part_bytes)
        paths = dict.fromkeys(task.path for batch in batches for task in batch if not task.is_whole_file)
        late = {path: header_tasks(path, files[path], part_bytes) if part_bytes else [] for path in paths}
        if part_bytes:
            batches = [
                tuple(left for task in batch for left in around(task, late.get(task.path, ()))) for batch in batches
            ]
        return batches, late

    def _digest(self) -> str:
        stamps = self._request.origin.stamps
        digest = hashlib.sha256(ascii((sorted(stamps.items()), self._request.recipe)).encode())
        # Archives and some mounts give all files one time. A zip ends with the checksums of its records.
        for path in sorted(stamps):
            digest.update(source.read_tail(path, _TAIL_BYTES))
        for path, file in self._plan.files.items():
            digest.update(os.fsencode(path))
            for _, data in file.frame([0] * len(file.sources)):
                digest.update(data)
        return digest.hexdigest()

    def _begin(self, batches: list[Batch]) -> tuple[Staging, set[Task] | None]:
        """With the tasks that an earlier run has finished; None if its output is in place already."""
        plan, destination = self._plan, self._request.destination
        self._own = staging = self._store.stage(destination, plan.single_file, plan.companions)
        if not staging.begin(self._digest(), lambda: self._request.check(plan)):
            return staging, None
        tasks = {task for batch in batches for task in batch}
        for done in finished_batches(staging):
            if done.crcs.keys() <= tasks and not done.crcs.keys() <= self._crcs.keys():
                self._crcs |= done.crcs
                self._pool.tracker.add(done.entries)
                self._pool.doubts |= done.doubts
        tasks -= self._crcs.keys()
        needed = sum(task.size + _BLOCK_BYTES for task in tasks)
        free = staging.free_bytes(task.path for task in tasks if task.is_whole_file)
        if free is not None and needed > free:
            raise OutputError(
                f"{destination}: needs {needed:,} bytes, but its disk has only {free:,} free. Free some space, or "
                "choose another disk."
            )
        return staging, set(self._crcs)

    @contextmanager
    def _as_owner(self) -> Iterator[None]:
        """A rival that has taken the staging over is the cause of whatever fails in it."""
        try:
            yield
        except (DamagedCheckpointError, OutputError):
            if self._own:
                self._own.require_ownership()
            raise

    def _write_batches(self, batches: list[Batch], total: int) -> dict[Task, list[int]]:
        pool, written = self._pool, {}
        copier = Copier(self._plan.files, self._staging, pool.advance, pool.open_files)

        def write(batch: Batch, reader: ViewReader) -> None:
            if self._own and time.monotonic() >= self._next_look:
                self._next_look = time.monotonic() + _OWNERSHIP_SECONDS
                self._own.require_ownership()
            crcs = copier.write(batch, reader)
            written.update(crcs)
            journal.add(Done(crcs, list(reader.tracker.entries()), dict(reader.doubts)))

        with self._as_owner(), Journal(self._staging) as journal:
            light = sum(map(batch_size, batches)) < len(batches) * _LIGHT_BYTES
            pool.run(batches, write, total, shared=True, light=light)
        return written

    def _write_frames(self, late: dict[str, list[Task]]) -> None:
        self._staging.require_ownership()
        self._by_file: dict[str, dict[Task, list[int]]] = defaultdict(dict)
        for task, part_crcs in self._crcs.items():
            self._by_file[task.path][task] = part_crcs
        copier = Copier(self._plan.files, self._staging, lambda _: None, 1)
        with ViewReader() as reader:
            for path, tasks in late.items():
                copier.finish(path, tasks, self._by_file[path], reader)
            self._pool.absorb(reader)
        for path in late:
            self._staging.flush(path)

    def _commit(self) -> None:
        self._staging.require_ownership()
        crcs = {path: source_crcs(file, self._by_file[path]) for path, file in self._plan.files.items()}
        for path, data in self._plan.last_files(crcs).items():
            with closing(self._staging.part(path, 0, len(data), True)) as out:
                out.write(0, data)
            self._staging.flush(path)
        source.require_unchanged(self._request.origin.stamps)
        self._staging.commit(replace=self._request.check(self._plan))
