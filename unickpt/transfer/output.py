"""Writes a planned output: staged, checked against the source's checksums, flushed, then moved into place."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence, Set
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial

from unickpt.core.payload import Payload
from unickpt.core.records import Span
from unickpt.errors import OutputError, UnickptError, UsageError, changed_error, listed
from unickpt.storage import source
from unickpt.storage.store import Staging, Stamp
from unickpt.storage.stores import get_own_store
from unickpt.transfer.copying import Copier, Frame, combine_source_crcs, list_waiting_tasks, write_frame
from unickpt.transfer.destination import WriteRequest
from unickpt.transfer.inputs import digest_inputs, digest_plan, has_same_checksums, stamp_copied_files
from unickpt.transfer.inventory import INVENTORY, render_inventory
from unickpt.transfer.journal import Done, Journal, read_finished_batches
from unickpt.transfer.plan import Batch, Plan, Task, measure_batch, plan_batches
from unickpt.transfer.pool import Pool
from unickpt.transfer.reader import ViewReader, list_spans_in_order
from unickpt.transfer.sharing import share_of

_BLOCK_BYTES = 4096
_OWNERSHIP_SECONDS = 1.0  # between two looks at the token
_LIGHT_BYTES = 1 << 20  # a smaller batch is mostly Python
_HELD_BYTES = 192 << 20  # of final parts, which wait in memory until they are whole

_Crcs = dict[Task, Sequence[int]]


class Output:
    """A plan on its way to its destination. Every worker enters it, then calls `copy` and `commit`.

    Where parts are final, one that holds other parts' checksums is made twice: first for its own, and then to be sent.
    """

    def __init__(self, plan: Plan, request: WriteRequest, pool: Pool) -> None:
        if INVENTORY in plan.files:  # a copy of the source's, if that was an output too
            plan = replace(plan, files={name: file for name, file in plan.files.items() if name != INVENTORY})
        self._plan, self._request, self._pool, self._comm = plan, request, pool, pool.comm
        self._store = get_own_store(request.destination)
        self._part_bytes = self._store.part_bytes(max((file.size for file in plan.files.values()), default=0))
        self._own: Staging | None = None  # only on worker 0: an NFS client would remember that it was absent
        self._crcs: _Crcs = {}
        self._copied: dict[str, Stamp] = {}
        self._next_look = 0.0

    def __enter__(self) -> "Output":
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if self._own:
            self._own.close(error)

    def copy(self) -> int:
        """Stages every file, and checks the source. Returns how many bytes an interrupted run had already written."""
        comm, files = self._comm, self._plan.files
        batches = plan_batches(files, self._plan.families, self._part_bytes)
        divided: dict[str, list[Task]] = defaultdict(list)
        for task in (task for batch in batches for task in batch if not task.is_whole_file):
            divided[task.path].append(task)
        plan_digest = self._agree_on_plan()
        self._staging, earlier = comm.on_rank0(lambda: self._begin(plan_digest, batches, list(divided)))
        self._is_committed = earlier is None
        if earlier is None:
            return self._plan.size
        self._crcs = dict(earlier)
        comm.on_all_ranks(lambda: self._staging.join(comm.rank))
        blank = {path: Frame(files[path], [0] * len(files[path].sources)) for path in divided if self._part_bytes}
        late = {task for path in blank for task in list_waiting_tasks(files[path], blank[path], divided[path])}
        unsent = {task for task in late if self._staging.receipt(task) is None}
        left = _only(batches, lambda task: task not in earlier) if earlier else batches
        written = self._write(left, self._pool, blank, late)
        written |= self._crcs
        self._crcs = written
        self._pool.check()
        if self._part_bytes:
            self._send_late(_only(batches, unsent.__contains__), divided)
        else:
            comm.on_rank0(lambda: self._write_frames(divided))
        return sum(task.size for task in earlier if task not in unsent)

    def commit(self) -> None:
        if not self._is_committed:
            for report in self._comm.collect(self._staging.report())[1:]:
                self._staging.learn(report)
            self._comm.on_rank0(self._commit)
        self._comm.on_rank0(lambda: self._staging.point(self._request.check_pointers(self._plan)))

    def _agree_on_plan(self) -> str:
        """Its digest. Each worker has planned for itself, from its own copy of unickpt and of any small files."""
        digests = self._comm.gather(self._comm.on_all_ranks(lambda: digest_plan(self._plan)))
        if others := [rank for rank, digest in enumerate(digests) if digest != digests[0]]:
            raise UsageError(
                f"{self._request.destination}: worker {listed(others)} plans another output than worker 0. Give all "
                "nodes the same unickpt, DeepSpeed, arguments and configuration files."
            )
        return str(digests[0])

    def _begin(self, plan_digest: str, batches: list[Batch], divided: list[str]) -> tuple[Staging, _Crcs | None]:
        """With the tasks that an earlier run has finished; None if its output is in place already."""
        plan, destination = self._plan, self._request.destination
        self._copied = stamp_copied_files(plan)
        digest = digest_inputs(plan_digest, self._request, self._copied, self._request.list_outputs(plan))
        self._own = staging = self._store.stage(destination, plan.single_file, plan.companions, self._part_bytes)
        if not staging.begin(digest, lambda: self._request.check(plan)):
            return staging, None
        tasks, finished = {task for batch in batches for task in batch}, _Crcs()
        for done in read_finished_batches(staging, partial(has_same_checksums, plan.files)):
            if done.crcs.keys() <= tasks and not done.crcs.keys() <= finished.keys():
                finished |= done.crcs
                self._pool.tracker.add(done.entries)
                self._pool.suspects |= done.suspects
        tasks -= finished.keys()
        needed = sum(task.size + _BLOCK_BYTES for task in tasks)
        free = staging.free_bytes(task.path for task in tasks if task.is_whole_file)
        if free is not None and needed > free:
            raise OutputError(
                f"{destination}: needs {needed:,} bytes, but its disk has only {free:,} free. Free some space, or "
                "choose another disk."
            )
        staging.prepare(list(plan.files), divided)
        return staging, finished

    @contextmanager
    def _as_owner(self) -> Iterator[None]:
        """A rival that has taken the staging over is the cause of whatever fails in it."""
        try:
            yield
        except UnickptError:
            if self._own:
                self._own.require_ownership()
            raise

    def _write(self, batches: list[Batch], pool: Pool, frames: dict[str, Frame], withheld: Set[Task]) -> _Crcs:
        """All workers share these, and get the checksums of all."""
        comm, sizes, written = self._comm, list(map(measure_batch, batches)), _Crcs()
        copier = Copier(self._plan.files, self._staging, pool.advance, pool.open_files, frames, withheld)

        def write_share() -> None:
            mine = [batches[at] for at in share_of(sizes, comm.rank, comm.size, lambda at: self._samples(batches[at]))]
            light = sum(map(measure_batch, mine)) < len(mine) * _LIGHT_BYTES
            light |= self._plan.size < self._request.tensors * _LIGHT_BYTES // 16
            most = max(_HELD_BYTES // max([1, *map(measure_batch, mine)]), 1) if self._part_bytes else None
            with self._as_owner(), Journal(self._staging) as journal:
                pool.run(
                    mine, partial(write, journal), sum(sizes), shared=True, light=light, most=most, spans_of=self._spans
                )

        def write(journal: Journal, batch: Batch, reader: ViewReader) -> None:
            if self._own and time.monotonic() >= self._next_look:
                self._next_look = time.monotonic() + _OWNERSHIP_SECONDS
                self._own.require_ownership()
            crcs = copier.write(batch, reader)
            written.update({task: tuple(own) for task, own in crcs.items()})
            if any(list(self._crcs.get(task, own)) != own for task, own in crcs.items()):
                raise changed_error(self._request.origin.path)
            journal.add(Done(crcs, reader.tracker.entries(), dict(reader.suspects)))

        comm.on_all_ranks(write_share)
        for rank, each in enumerate(comm.gather(written)):
            written.update(each if rank != comm.rank else {})
        return written

    def _spans(self, batch: Batch) -> Iterator[Span]:
        """None for several tasks, which are read in step."""
        for part in () if batch[1:] else batch[0].parts(self._plan.files[batch[0].path]):
            if not isinstance(part.source, Payload):
                yield Span(part.source.record, part.source.start + part.start, part.stop - part.start)
                continue
            for view, elements, _ in part.source.within(part.start, part.stop):
                yield from list_spans_in_order(view, elements) if view else ()

    def _samples(self, batch: Batch) -> Iterator[Span]:
        """Where the largest part of its first task comes from."""
        for part in sorted(batch[0].parts(self._plan.files[batch[0].path]), key=lambda part: part.start - part.stop)[
            :1
        ]:
            if not isinstance(part.source, Payload):
                yield part.source
                continue
            for view, elements, _ in part.source.within(part.start, part.stop):
                yield from view.end_spans(elements) if view else ()

    def _source_crcs(self, path: str, tasks: list[Task]) -> list[int]:
        return combine_source_crcs(self._plan.files[path], {task: self._crcs[task] for task in tasks})

    def _send_late(self, batches: list[Batch], divided: dict[str, list[Task]]) -> None:
        frames = {path: Frame(self._plan.files[path], self._source_crcs(path, divided[path])) for path in divided}
        self._write(batches, pool := self._pool.without_checksums(), frames, frozenset())
        self._pool.bytes_read += pool.bytes_read

    def _write_frames(self, divided: dict[str, list[Task]]) -> None:
        self._staging.require_ownership()
        for path, tasks in divided.items():
            with closing(self._staging.part(path, 0, (file := self._plan.files[path]).size, False)) as out:
                write_frame(out, file.frame(self._source_crcs(path, tasks)))
        for path in divided:
            self._staging.flush(path)

    def _commit(self) -> None:
        self._staging.require_ownership()
        by_file: dict[str, list[Task]] = defaultdict(list)
        for task in (task for task in self._crcs if not task.is_whole_file):
            by_file[task.path].append(task)

        def crcs(path: str) -> list[int]:
            return self._source_crcs(path, by_file.get(path) or [Task(path, 0, self._plan.files[path].size, True)])

        last_files = self._plan.last_files(crcs)
        if not self._plan.single_file:
            last_files |= {INVENTORY: render_inventory(self._plan.files, crcs, last_files)}
        for path, data in last_files.items():
            for start in range(0, max(len(data), 1), step := self._part_bytes or len(data) + 1):
                with closing(self._staging.part(path, start, min(start + step, len(data)), len(data) <= step)) as out:
                    out.write(start, data[start : start + step])
            self._staging.flush(path)
        source.require_unchanged({**self._copied, **self._request.origin.stamps})
        self._staging.commit(replace=self._request.check(self._plan))


def _only(batches: list[Batch], is_wanted: Callable[[Task], bool]) -> list[Batch]:
    return [left for batch in batches if (left := tuple(filter(is_wanted, batch)))]
