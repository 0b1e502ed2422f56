"""Upload a job's finished saves in the background, one after another."""

import os
import socket
import sys
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from unickpt.distributed.communicator import Communicator
from unickpt.errors import OutputError, StorageError, UnickptError, UsageError, raise_all
from unickpt.storage.local import save_folder
from unickpt.storage.local.save_folder import SaveFolder
from unickpt.storage.save_marks import MIRRORED, MirroredSave
from unickpt.storage.source import absolute

_BACKLOG = 3  # saves whose files are held on the disk; one more makes training wait
_GRACE_SECONDS = 20  # for an upload, in a job that has failed


def make_token() -> str:
    return f"{time.time_ns():020}-{os.urandom(4).hex()}"


@dataclass
class _Upload:
    """This rank's part of one save."""

    token: str
    save: MirroredSave
    rank: int
    ranks: list[int]  # all that upload
    names: list[str]
    held: str  # the folder to read them from
    is_linked: bool
    cancelled: threading.Event = field(default_factory=threading.Event)


class Mirror:
    """One on each rank. All ranks call the methods that take a communicator."""

    def __init__(self, url: str, keep: int | None = None) -> None:
        if not isinstance(url, (str, os.PathLike)) or not (url := absolute(url)).startswith("s3://"):
            raise UsageError(f"{url}: unickpt uploads saves only to S3. Give a URL such as s3://BUCKET/FOLDER.")
        from unickpt.storage.s3.mirror import MirrorBucket

        self.url, self.keep, self.bucket = url, keep, MirrorBucket(url)
        self.is_connected = False  # it has dealt with what killed jobs left
        self.holds_this_run = False
        self._run: str | None = None
        self._queue: deque[_Upload] = deque()
        self._changed = threading.Condition()
        self._failures: list[UnickptError] = []
        self._owner: int | None = None  # the process that uploads, and not one that it forks

    def connect(self, comm: Communicator) -> bool:
        """True the first time."""
        if self.is_connected:
            return False
        comm.on_rank0(self.bucket.require_writable)
        comm.on_rank0(lambda: self.bucket.recover(discard_rest=True))
        self.is_connected = True
        return True

    def require_run(self, run: str, comm: Communicator) -> None:
        """Raises if a save in this folder would take the place of another run's."""
        self.connect(comm)
        self._run = self._run or run

        def check() -> None:
            if run != self._run:
                raise OutputError(
                    f"{run}: this save is on the disk, but not in the mirror, which holds the saves of {self._run} "
                    "alone. Make each save one folder directly in there. For a further run, call "
                    "unickpt.install(mirror=...) with another URL first."
                )
            if not self.holds_this_run and (saves := self.bucket.list_records()):
                raise OutputError(
                    f"{self.url}: holds a run's saves up to {saves[0].name}, and this job did not resume from them. "
                    f"Its own save in {run} is not uploaded. Have the script load that folder even when it is empty, "
                    "or give a new run a mirror of its own."
                )

        comm.on_rank0(check)
        self.holds_this_run = True

    def await_room(self, name: str, comm: Communicator) -> None:
        """Before a save. One of the same name may write over files that are still being read."""
        self._wait(comm, lambda: len(self._queue) >= _BACKLOG or any(each.save.name == name for each in self._queue))

    def await_uploads(self, comm: Communicator) -> None:
        self._wait(comm, lambda: bool(self._queue))
        self.raise_failures(comm)

    def _wait(self, comm: Communicator, is_busy: Callable[[], bool]) -> None:
        """It polls, since NCCL's watchdog ends a rank that waits long in one collective."""
        while True:
            with self._changed:
                own = is_busy(), bool(self._failures)
            states = comm.gather(own)
            if not any(busy for busy, _ in states):
                return
            with self._changed:
                if any(failed for _, failed in states):
                    for upload in self._queue:
                        upload.cancelled.set()
                self._changed.wait(0.1)

    def raise_failures(self, comm: Communicator) -> None:
        with self._changed:
            own, self._failures = self._failures, []
        raise_all([failure for failures in comm.gather(own) for failure in failures])

    def record(
        self, folder: SaveFolder, leader: int, save: MirroredSave, comm: Communicator
    ) -> tuple[MirroredSave, dict[int, list[str]]]:
        """Lists a save's files in it. With that record, a later job can upload it or miss a node's part of it."""
        sizes = comm.on_all_ranks(lambda: folder.list_sizes() if leader == comm.rank else {})
        seen = comm.collect((socket.gethostname(), leader, sizes))
        save, shares = comm.on_rank0(lambda: _share_out(seen, save))
        write = partial(save_folder.write_file, f"{folder.path}/{MIRRORED}", save.to_json())
        comm.on_all_ranks(write if leader == comm.rank and save.sizes else lambda: None)
        return save, shares

    def add(self, folder: SaveFolder, leader: int, save: MirroredSave, work: str, comm: Communicator) -> None:
        """Queues a finished save. `leader` has claimed this rank's disk, and `work` is a folder on it for links."""
        token, (save, shares) = comm.broadcast(make_token()), self.record(folder, leader, save, comm)
        if not save.sizes:  # the script has removed it
            return

        def hold() -> _Upload | None:
            if (names := shares.get(comm.rank)) is None:
                return None
            is_linked = save_folder.link_files(
                folder.path, held := save_folder.get_held_path(work, token, comm.rank), names
            )
            return _Upload(token, save, comm.rank, sorted(shares), names, held if is_linked else folder.path, is_linked)

        if self._owner is None:
            comm.on_all_ranks(lambda: save_folder.remove_held(work) if leader == comm.rank else None)
            self._owner = os.getpid()
            # Handlers of atexit run too late: by then no thread can be started, and multiprocessing skips them.
            threading._register_atexit(self._finish_at_exit)  # type: ignore[attr-defined]
        if upload := comm.on_all_ranks(hold):
            with self._changed:
                self._queue.append(upload)
                if len(self._queue) == 1:
                    threading.Thread(target=self._work, name="unickpt-mirror", daemon=True).start()
        if not all(comm.gather(upload is None or upload.is_linked)):  # nothing else would keep the files
            self.await_uploads(comm)

    def _work(self) -> None:
        while True:
            upload, failure = self._queue[0], None
            try:
                self._upload(upload)
            except Exception as error:
                cause = error if isinstance(error, UnickptError) else f"{type(error).__name__}: {error}"
                kind = OutputError if isinstance(error, OutputError) else StorageError
                failure = kind(f"{self.url}/{upload.save.name}: was not uploaded from rank {upload.rank}. {cause}")
                self.bucket.report_failure(upload.token, upload.rank, failure)
            with self._changed:
                self._failures += [failure] if failure else []
                self._queue.popleft()
                self._changed.notify_all()
                if not self._queue:
                    return

    def _upload(self, upload: _Upload) -> None:
        try:
            self.bucket.send(upload.token, upload.rank, upload.save, upload.ranks, upload.held, upload.names)
        finally:
            if upload.is_linked:
                save_folder.remove_folder(upload.held)
        if upload.rank == 0:
            self.bucket.await_ranks(upload.token, upload.ranks, upload.cancelled)
            self.bucket.show(upload.token, upload.save, upload.ranks)
            if self.keep:
                self.bucket.prune(upload.save, self.keep)

    def finish(self, seconds: float | None = None) -> None:
        """Waits for this rank's uploads, and raises if one has failed."""
        if self._owner == os.getpid():
            with self._changed:
                self._changed.wait_for(lambda: not self._queue, seconds)
            self.raise_failures(Communicator())

    def _finish_at_exit(self) -> None:
        try:
            self.finish(_GRACE_SECONDS if getattr(sys, "last_value", None) else None)
        except UnickptError as error:
            print(f"unickpt: {error}", file=sys.stderr, flush=True)
            sys.stdout.flush()
            os._exit(1)  # an exception would leave the exit status at 0


def _share_out(seen: list[Any], save: MirroredSave) -> tuple[MirroredSave, dict[int, list[str]]]:
    """The save with its files, and those that each node's first rank uploads. Nodes that share a disk share them."""
    uploaders: dict[int, dict[str, int]] = defaultdict(dict)  # by the disk's leader and the host
    for rank, (host, leader, _) in enumerate(seen):
        uploaders[leader].setdefault(host, rank)
    sizes: dict[str, int] = {}
    shares: dict[int, list[str]] = {}
    for leader, hosts in uploaders.items():
        loads = dict.fromkeys(hosts.values(), 0)
        shares |= {rank: [] for rank in loads}
        for name, size in sorted(seen[leader][2].items(), key=lambda item: -item[1]):
            if name not in sizes:
                rank = min(loads, key=loads.__getitem__)
                sizes[name], loads[rank] = size, loads[rank] + size
                shares[rank].append(name)
    return save._replace(sizes=sizes, disks=len(uploaders)), shares
