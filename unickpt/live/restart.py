"""Agree on the save that a job resumes from. What the job has saved and loaded so far is kept here too."""

import logging
import os
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from unickpt.checkpoint.newest import Candidates, Save, Search, find_candidates
from unickpt.checkpoint.verify import verify_all
from unickpt.distributed.communicator import Communicator
from unickpt.errors import (
    CheckpointNotFoundError,
    DamagedCheckpointError,
    StorageFailure,
    UnickptError,
    WorkerLostError,
    counted,
)
from unickpt.live.mirror import Mirror, make_token
from unickpt.live.request import Request
from unickpt.live.summary import tell
from unickpt.storage import stores
from unickpt.storage.local.save_folder import SaveFolder
from unickpt.storage.objects.store import Denied
from unickpt.storage.save_marks import PREVIOUS
from unickpt.storage.source import PathLike, absolute
from unickpt.transfer.pool import Pool


@dataclass
class Job:
    """The options of `install` that also hold for `load`, and this process's history."""

    fallback: int = 0
    mirror: Mirror | None = None
    runs: set[str] = field(default_factory=set)  # the folders that it has resumed from or saved to
    step: int = 0  # of its last load
    newest_time: int = 0  # of the mirrored saves that it has seen or made


job = Job()


def configure(fallback: int, mirror: Mirror | None) -> None:
    old, job.fallback = job.mirror, fallback
    if old and mirror and old.url == mirror.url:
        old.keep = mirror.keep
        return
    job.mirror = mirror
    if old:
        old.finish()


def choose_save(
    request: Request, given: PathLike, comm: Communicator, is_trainers: bool = False, is_run: bool = False
) -> Save | None:
    """None on a first launch. All ranks call it, in a storage session. `given` is this rank's own path."""
    folder, mirror = os.fspath(request.load_dir), job.mirror
    fallback = job.fallback if request.fallback is None else request.fallback
    is_new = bool(mirror and mirror.connect(comm))
    search = Search(folder, request.tag, is_trainers, is_run, request.optimizer, fallback)
    if mirror:
        search = search._replace(mirror=mirror.url, spellings=frozenset(comm.gather(absolute(given))))
    found = comm.on_rank0(partial(_search, search))
    job.newest_time = max(job.newest_time, found.newest_time)
    if mirror and found.is_mirrored_run:
        mirror.holds_this_run = True
    notes, save = found.notes, None
    if found.saves:
        save = _find_sound(found, request, comm, notes) if fallback and not found.is_named else found.saves[0][0]
    elif not found.is_first_launch:
        return Save(folder, None, is_default=True)
    if notes:
        tell(comm, logging.WARNING, [f"resuming from {save.path}." if save else f"{folder} has no whole save.", *notes])
    if save:
        own = to_own_path(save.path, folder, given)
        job.runs |= {absolute(given), os.path.dirname(absolute(given)), os.path.dirname(own)}
        if mirror and is_new and found.saves[0] == [save] and not stores.is_url(own):
            _upload_if_missing(save, own, mirror, comm)
    return save


def to_own_path(path: str, folder: str, given: PathLike) -> str:
    """A path under the session's `folder`, as this rank spells it."""
    return absolute(given) + path[len(folder) :] if f"{path}/".startswith(f"{folder}/") else path


def _search(search: Search) -> Candidates:
    """A job that saved straight to a URL may have been killed as it showed a save that is all there."""
    if search.mirror:
        absolute(search.mirror)  # the store then counts a refusal there as an error
    try:
        found = find_candidates(search)
        runs = {os.path.dirname(path) for path in found.unfinished if not found.saves}
    except DamagedCheckpointError:
        found, runs = None, {search.folder}
    if urls := [run for run in runs if run.startswith("s3://") and run != search.mirror]:
        with suppress(Denied):
            Mirror(urls[0]).bucket.recover(discard_rest=False)
        stores.forget()
    return found if found and not urls else find_candidates(search)


def _find_sound(found: Candidates, request: Request, comm: Communicator, notes: list[str]) -> Save:
    """Each is read once before the job is touched, so that a damaged one leaves nothing of itself there."""
    damage: list[str] = []
    for save in (save for copies in found.saves for save in copies):
        try:
            pool = partial(Pool, comm=comm, checksums=request.verify)
            problems = verify_all(save.path, None, request.rules, request.strict, pool, damage_only=True).problems
        except (StorageFailure, WorkerLostError):
            raise
        except (DamagedCheckpointError, CheckpointNotFoundError) as error:
            problems = list(error.problems)
        except UnickptError:  # nothing shows damage, and the load says what stands in its way
            problems = []
        if not problems:
            return save
        notes.append(f"Skipped {save.path}, which is damaged: {problems[0]}")
        damage += problems[:3]
    earlier = counted(len(found.saves) - 1, "save")
    raise DamagedCheckpointError(
        f"{request.load_dir}: its newest save is damaged, and fallback has found nothing sound in {earlier} before it. "
        "Nothing was loaded.",
        *damage,
    )


def _upload_if_missing(save: Save, own: str, mirror: Mirror, comm: Communicator) -> None:
    """The job that made the save was killed before its upload. This one may have no further save to make."""
    if (record := save.record) and record.url == mirror.url and record.name == os.path.basename(own):
        if os.path.basename(os.path.dirname(own)) != PREVIOUS:
            folder = SaveFolder(own, comm.broadcast(make_token()), "dcp")
            comm.on_all_ranks(partial(folder.claim, comm.rank))
            leader = comm.on_all_ranks(folder.read_claim)
            comm.on_all_ranks(lambda: folder.release() if leader == comm.rank else None)
            mirror.add(folder, leader, record, os.path.dirname(own), comm)
