"""What the plugin does around a trainer's own save: mark it as unfinished meanwhile, and hand it to the mirror."""

import json
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

from unickpt.distributed.communicator import Communicator
from unickpt.errors import OutputError, UnickptError
from unickpt.live.mirror import Mirror, make_token
from unickpt.live.restart import job
from unickpt.storage.local import save_folder
from unickpt.storage.local.save_folder import SaveFolder
from unickpt.storage.local_copy import make_temporary_folder
from unickpt.storage.save_marks import JOB, MirroredSave
from unickpt.storage.source import absolute
from unickpt.storage.stores import is_url

_is_saving = ContextVar("is_saving", default=False)
_postponed: ContextVar[list[Callable[[], None]] | None] = ContextVar("postponed", default=None)
_urls: dict[str, Mirror] = {}  # that the job saves to directly


@dataclass
class NewSave:
    """A save that a trainer is about to make."""

    path: str  # its folder, or a URL
    writer: str
    facts: dict[str, Any] | None = None  # for a job that resumes from it
    pointer: str | None = None
    best: str | None = None
    work: str | None = None  # where hidden folders do no harm, if not beside it


def is_saving() -> bool:
    """The Trainer and accelerate save through DeepSpeed and DCP, and only the outermost save counts."""
    return _is_saving.get()


def refuse_url(folder: Any, remedy: str) -> None:
    if isinstance(folder, (str, os.PathLike)) and is_url(os.fspath(folder)):
        raise OutputError(f"{folder}: the framework would take this URL for a local folder. {remedy}")


@contextmanager
def saving(new: NewSave, comm: Communicator) -> Iterator[str]:
    """The local folder for the trainer to save to. All ranks enter it."""
    path, token = absolute(new.path), comm.broadcast(make_token())
    run, name = os.path.split(path)
    local = f"{comm.on_all_ranks(partial(make_temporary_folder, token))}/{name}" if is_url(path) else path
    if job.mirror:
        job.mirror.await_room(name, comm)
    folder = SaveFolder(local, token, new.writer)
    is_leader = comm.on_all_ranks(partial(folder.claim, comm.rank))
    leader, was_torn = comm.on_all_ranks(lambda: (folder.read_claim(), folder.is_marked()))

    def on_each_disk(step: Callable[[], None]) -> None:
        comm.on_all_ranks(step if is_leader else lambda: None)

    def begin() -> None:
        folder.begin(is_first=run not in job.runs)
        if new.facts:
            save_folder.write_file(f"{local}/{JOB}", json.dumps({"version": 1, **new.facts}).encode())

    if not any(comm.gather(was_torn)):
        on_each_disk(folder.keep_previous)
    on_each_disk(begin)
    with skipping_inner_saves():
        yield local
    comm.gather(None)  # every rank has written its files
    mirror = None if is_url(path) else job.mirror
    try:
        if mirror:  # it raises only now, since an error before the save would cost the steps since the last
            mirror.require_run(run, comm)
            record = mirror.record(folder, leader, _make_record(new, mirror.url, path), comm)[0]
    finally:
        on_each_disk(folder.finish)
        on_each_disk(folder.clear_up)
    job.runs.add(run)
    if is_url(path):
        _upload_now(new, path, folder, leader, comm)
    elif mirror:
        upload = partial(_upload_later, mirror, record, new.work or run, folder, leader, comm)
        upload() if (postponed := _postponed.get()) is None else postponed.append(upload)


@contextmanager
def skipping_inner_saves() -> Iterator[None]:
    token = _is_saving.set(True)
    try:
        yield
    finally:
        _is_saving.reset(token)


@contextmanager
def postponing_uploads() -> Iterator[None]:
    """Uploads begin at the end, since callbacks add files to a save."""
    token = _postponed.set(uploads := list[Callable[[], None]]())
    try:
        yield
    finally:
        _postponed.reset(token)
    for upload in uploads:
        upload()


def _make_record(new: NewSave, url: str, path: str) -> MirroredSave:
    """Another node's clock may have been ahead."""
    job.newest_time = max(time.time_ns(), job.newest_time + 1)
    run, name = os.path.split(path)
    return MirroredSave(name, url, run, job.newest_time, {}, 0, new.pointer, new.best)


def _upload_later(
    mirror: Mirror, record: MirroredSave, work: str, folder: SaveFolder, leader: int, comm: Communicator
) -> None:
    mirror.raise_failures(comm)
    mirror.add(folder, leader, record, work, comm)


def _upload_now(new: NewSave, url: str, folder: SaveFolder, leader: int, comm: Communicator) -> None:
    """The bucket has the only lasting copy, so the save returns once that is whole."""
    run, temporary = os.path.dirname(url), os.path.dirname(folder.path)
    try:
        if run not in _urls:
            _urls[run] = Mirror(run)
        _urls[run].add(folder, leader, _make_record(new, run, url), temporary, comm)
        _urls[run].await_uploads(comm)
    except UnickptError as error:
        raise OutputError(
            *error.problems, f"The save is in {folder.path}, on each node. Copy it from there."
        ) from error
    if leader == comm.rank:
        save_folder.remove_folder(temporary)
