"""Writes a planned output: staged, checked against the source's checksums, flushed, then moved into place."""

import hashlib
import os
import shutil
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from unickpt.errors import DamagedCheckpointError, OutputError
from unickpt.files import sink, source
from unickpt.files.output_file import OutputFile
from unickpt.files.staging import Staging
from unickpt.transfer.copying import Copier, source_crcs
from unickpt.transfer.journal import Done, Journal, read_journals
from unickpt.transfer.pool import Pool
from unickpt.transfer.reader import Reader
from unickpt.transfer.tasks import Batch, Family, Task, batch_size, plan_batches, share_of

Crcs = dict[str, list[int]]  # for each file, of each of its sources

_BLOCK_BYTES = 4096
_TAIL_BYTES = 4 << 10
_LIGHT_BYTES = 1 << 20  # a smaller batch is mostly Python


@dataclass
class Plan:
    """Paths are relative to the output folder."""

    files: dict[str, OutputFile]
    last_files: Callable[[Crcs], dict[str, bytes]] = lambda crcs: {}
    single_file: str | None = None  # the output is this one file, not a folder
    pointers: dict[str, str] = field(default_factory=dict)  # written last, in the output's parent
    notes: list[str] = field(default_factory=list)
    families: dict[str, Family] = field(default_factory=dict)  # they save reads, and change no byte

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files.values())


@dataclass
class Order:
    destination: str
    stamps: dict[str, tuple[int, int]]  # of the source's files, from when they were indexed
    options: str  # whatever else decides the output's bytes
    check_destination: Callable[[], bool]  # raises unless it may be written; says whether to replace something
    judge_doubts: Callable[[Sequence[str]], None]


def write_output(plan: Plan, order: Order, pool: Pool) -> int:
    """Returns how many bytes an interrupted run had already written."""
    team = pool.team
    staging = Staging(order.destination, plan.single_file)
    job = _Job(plan, order, pool, staging)
    try:
        reused = job.run()
    except Exception as error:
        if team.rank == 0 and not job.is_worth_keeping(error):
            staging.remove()
        raise
    else:
        staging.remove()
        return reused
    finally:
        staging.release()


class _Job:
    def __init__(self, plan: Plan, order: Order, pool: Pool, staging: Staging) -> None:
        self._plan = plan
        self._order = order
        self._pool = pool
        self._staging = staging
        self._crcs: dict[Task, list[int]] = {}
        self._is_in_place = False
        self._is_anothers = False

    def is_worth_keeping(self, error: Exception) -> bool:
        """Work on a damaged source is useless, and work on a full disk is in the way."""
        return self._is_in_place or self._is_anothers or not isinstance(error, (DamagedCheckpointError, OutputError))

    def run(self) -> int:
        team, batches = self._pool.team, plan_batches(self._plan.files, self._plan.families)
        tasks = [task for batch in batches for task in batch]
        self._staging.folder, token, finished = team.lead(lambda: self._start(tasks))
        if finished is not None:
            team.together(lambda: self._check_shared(token))
            pending = [left for batch in batches if (left := tuple(task for task in batch if task not in finished))]
            sizes = list(map(batch_size, pending))
            mine = [pending[at] for at in share_of(sizes, team.rank, team.size)]
            written = team.together(lambda: self._write_batches(mine, sum(sizes)))
            for crcs in team.gather(written):
                self._crcs |= crcs
            self._pool.check()
            self._order.judge_doubts(list(self._pool.doubts.values()))
            team.lead(self._commit)
        team.lead(self._write_pointers)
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

    def _start(self, tasks: list[Task]) -> tuple[str, str, set[Task] | None]:
        """The staging folder, a token in it, and the tasks that are done; None if the output is in place already."""
        staging, digest = self._staging, self._digest()
        if not source.exists(staging.folder):
            self._order.check_destination()
        staging.acquire()
        if staging.was_committed(digest):
            return staging.folder, "", None
        self._is_anothers = staging.has_unfinished_work()  # a run that merely lacks --force must not discard it
        self._order.check_destination()
        self._is_anothers = False
        staging.prepare(digest)
        wanted = set(tasks)
        for done in read_journals(staging.folder, staging.new):
            if done.crcs.keys() <= wanted and not done.crcs.keys() <= self._crcs.keys():
                self._crcs |= done.crcs
                self._pool.ledger.add(done.entries)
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
        return staging.folder, staging.leave_token() if self._pool.team.size > 1 else "", set(self._crcs)

    def _check_shared(self, token: str) -> None:
        if self._pool.team.rank and not self._staging.has_token(token):
            raise OutputError(
                f"{self._order.destination}: worker {self._pool.team.rank} does not see what worker 0 wrote beside "
                "it. Choose an output on a file system that all nodes share."
            )

    def _write_batches(self, batches: list[Batch], total: int) -> dict[Task, list[int]]:
        pool, written = self._pool, {}
        copier = Copier(self._plan.files, self._staging.new, pool.advance, pool.open_files)

        def write(batch: Batch, reader: Reader) -> None:
            crcs = copier.write(batch, reader)
            written.update(crcs)
            journal.add(Done(crcs, list(reader.ledger.entries()), dict(reader.doubts)))

        with Journal(self._staging.folder, self._staging.new) as journal:
            light = sum(map(batch_size, batches)) < len(batches) * _LIGHT_BYTES
            pool.run(batches, write, total, shared=True, light=light)
        return written

    def _commit(self) -> None:
        by_file: dict[str, dict[Task, list[int]]] = defaultdict(dict)
        for task, part_crcs in sorted(self._crcs.items()):
            by_file[task.path][task] = part_crcs
        crcs = {path: source_crcs(file, by_file[path]) for path, file in self._plan.files.items()}
        frames = {path: self._plan.files[path].frame(crcs[path]) for path, done in by_file.items() if len(done) > 1}
        frames |= {path: [(0, data)] for path, data in self._plan.last_files(crcs).items()}
        for path, parts in frames.items():
            with sink.Sink(os.path.join(self._staging.new, path), truncate=path not in by_file) as out:
                out.write_parts(parts)
        for path in frames:
            sink.flush(os.path.join(self._staging.new, path))
        source.require_unchanged(self._order.stamps)
        self._staging.commit(replace=self._order.check_destination())

    def _write_pointers(self) -> None:
        self._is_in_place = True
        parent, name = os.path.split(self._order.destination)
        for pointer, text in self._plan.pointers.items():
            temporary = os.path.join(self._staging.folder, "pointer")
            if os.path.realpath(parent) != os.path.dirname(self._staging.folder):  # the output is a link to elsewhere
                temporary = os.path.join(parent, f".{pointer}.{name[:100]}.tmp")
            sink.replace_text(os.path.join(parent, pointer), text, temporary)
