"""Choose the save that a restarted job resumes from: the newest whole one, on its disks or in its mirror."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cmp_to_key
from itertools import islice
from typing import NamedTuple

from unickpt.checkpoint.find import clean_tag, find_all_checkpoints, sort_key
from unickpt.checkpoint.open import read_step
from unickpt.checkpoint.resume_point import may_hold_a_save, require_no_save
from unickpt.checkpoint.saves import (
    Run,
    find_gaps,
    find_previous,
    is_first_save,
    is_one_save,
    list_saves,
    read_mirrored,
    was_begun_after_pointer,
)
from unickpt.errors import AmbiguousCheckpointError, DamagedCheckpointError, listed
from unickpt.formats.registry import recognise
from unickpt.frameworks.huggingface import trainer_save
from unickpt.frameworks.huggingface.trainer_folder import TRAINER_STATE
from unickpt.storage import source, stores
from unickpt.storage.save_marks import MIRRORED, PREVIOUS, MirroredSave


class Save(NamedTuple):
    """A finished save."""

    path: str
    record: MirroredSave | None
    is_default: bool = False  # the path that the job gave leads to it by itself

    def is_copy_of(self, other: "Save") -> bool:
        return self.record is not None and self.record == other.record


class Search(NamedTuple):
    """What a job asks for."""

    folder: str
    tag: str | None = None
    is_trainers: bool = False  # of a run's saves, only checkpoint-N counts
    is_run: bool = False  # the folder cannot be one save
    needs_training_state: bool = True
    fallback: int = 0
    mirror: str | None = None
    spellings: frozenset[str] = frozenset()  # of the folder, on all ranks


@dataclass
class Candidates:
    """The saves to try in turn, each with its copies. With none, the path is loaded as it was given."""

    saves: list[list[Save]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    is_first_launch: bool = False
    is_named: bool = False  # the job has asked for one save, and not for the newest
    is_mirrored_run: bool = False  # the mirror holds this run, and not one that this folder has nothing to do with
    unfinished: list[str] = field(default_factory=list)
    newest_time: int = 0  # of all records that were seen


def find_candidates(search: Search) -> Candidates:
    return _Finder(search).find()


class _Finder:
    def __init__(self, search: Search) -> None:
        self._search, self._found = search, Candidates()
        self._unfinished: dict[str, str] = {}  # why, by path
        self._lost: set[str] = set()  # those of them that were finished, on a node that is gone

    def find(self) -> Candidates:
        search, found = self._search, self._found
        if (tag := "" if search.tag is None else clean_tag(search.tag)) is None:
            return found
        path = f"{search.folder}/{tag}" if tag else search.folder
        is_named = found.is_named = search.tag is not None or (not search.is_run and self._names_a_save(path))
        saves = self._find_named(path) if is_named else self._find_in_run(path)
        found.newest_time = max((save.record.time for save in saves if save.record), default=0)
        for save in sorted(saves, key=cmp_to_key(_compare)):
            if found.saves and save.is_copy_of(found.saves[-1][0]):
                found.saves[-1].append(save)
            else:
                found.saves.append([save])
        del found.saves[1 if is_named else search.fallback + 1 :]
        if found.saves and found.saves[0][1:] and (gaps := find_gaps(found.saves[0][0].path)):
            found.notes.append(f"Its copy in the mirror is taken, since {gaps[0]}")
            del found.saves[0][0]
        found.notes += [f"Skipped {path}, which is unfinished: {why}." for path, why in self._unfinished.items()]
        found.unfinished = list(self._unfinished)
        return found

    def _names_a_save(self, path: str) -> bool:
        mirror = self._search.mirror
        if is_one_save(path):
            return True
        if self._search.is_trainers and source.exists(f"{path}/{TRAINER_STATE}"):  # the run's folder has one at its end
            return not list_saves(path, is_trainers=True).saves
        return bool(mirror and not source.exists(path) and read_mirrored(f"{mirror}/{os.path.basename(path)}"))

    def _find_named(self, path: str) -> list[Save]:
        """Only its own earlier contents, and its copy in the mirror, may stand in for a save that the job names."""
        saves = []
        if is_first_save(path) is not None:
            self._unfinished[path] = "its job was killed while it saved"
            saves += self._find_previous(path)
        elif why := self._explain_lost_disk(path):
            self._unfinished[path] = why
        elif source.exists(path):
            saves.append(Save(path, read_mirrored(path), is_default=True))
        if not (mirror := self._search.mirror) or path.startswith(f"{mirror}/"):
            self._found.is_mirrored_run = bool(mirror)
            return saves
        copy, is_own = f"{mirror}/{os.path.basename(path)}", self._has_own_record(saves)
        record = read_mirrored(copy) if is_first_save(copy) is None else None
        newest = record or (None if is_own else self._read_newest_record(mirror))
        is_same = is_own or bool(newest and self._is_same_run(newest, os.path.dirname(path), saves))
        self._found.is_mirrored_run = is_same
        if is_same and newest and saves and not (is_own or record):
            later = f"{mirror}/{newest.name}"
            if _compare(saves[0], Save(later, newest)) > 0:
                raise AmbiguousCheckpointError(
                    f"{path}: is not from the run in the mirror, which has come further, to {later}. Have the script "
                    "load its run's folder, even when that is empty; or give a new run a mirror of its own."
                )
        return [*saves, Save(copy, record)] if is_same and record else saves

    def _read_newest_record(self, mirror: str) -> MirroredSave | None:
        records = map(read_mirrored, list_saves(mirror, self._search.is_trainers, depth=0).saves)
        return max(filter(None, records), key=lambda record: record.time, default=None)

    def _has_own_record(self, saves: list[Save]) -> bool:
        return any(save.record and save.record.url == self._search.mirror for save in saves)

    def _find_in_run(self, folder: str) -> list[Save]:
        search = self._search
        has_weights = not search.needs_training_state and source.is_folder(folder) and recognise(folder)
        run = Run(folder) if has_weights else self._list_local(folder)
        saves = list(islice(self._list_finished(run), search.fallback + 1))
        if search.mirror and (search.is_run or run.saves or not may_hold_a_save(folder)):
            present = [save for save in saves if source.exists(save.path)]  # a pointer may outlast its save
            copies = self._find_in_mirror(search.mirror, run, present)
            names = {os.path.basename(copy.path) for copy in copies}
            saves = [save for save in saves if save in present or os.path.basename(save.path) not in names] + copies
        if not saves and search.needs_training_state and (self._unfinished or search.is_run):
            self._require_first_launch(folder)
            self._found.is_first_launch = True
        return saves

    def _list_local(self, folder: str) -> Run:
        try:
            return list_saves(folder, self._search.is_trainers)
        except AmbiguousCheckpointError:  # the nodes' pointers differ, but mirrored saves record their own order
            if not self._search.mirror:
                raise
            return list_saves(folder, follows_pointer=False)

    def _find_in_mirror(self, mirror: str, local: Run, saves: list[Save]) -> list[Save]:
        if local.folder == mirror:
            self._found.is_mirrored_run = True
            return []
        run = list_saves(mirror, self._search.is_trainers, depth=0)
        # What others have put into the bucket counts only if it is shown to be whole.
        run.saves = [path for path in run.saves if is_first_save(path) is not None or _is_ours_or_whole(path)]
        mine, self._unfinished = self._unfinished, {}
        copies = [
            save._replace(is_default=False) for save in islice(self._list_finished(run), self._search.fallback + 1)
        ]
        records = [save.record for save in copies if save.record]
        is_same = self._has_own_record(saves) or not copies
        is_same = is_same or (self._is_same_run(records[0], local.folder, saves) if records else not saves)
        self._unfinished = mine | self._unfinished if is_same else mine
        self._found.is_mirrored_run = is_same
        return copies if is_same else []

    def _is_same_run(self, record: MirroredSave, folder: str, saves: list[Save]) -> bool:
        """A run is known by its folder. A job also loads others, such as a teacher's, and those are not empty."""
        search = self._search
        inner = folder.removeprefix(search.folder)
        own = {each + inner if inner != folder else os.path.dirname(each) for each in search.spellings}
        if record.folder in {folder, *own}:
            return True
        if not saves and search.needs_training_state:
            raise AmbiguousCheckpointError(
                f"{search.mirror}: holds the run that saved to {record.folder}, and this job asks for {folder}. Give a "
                "new run a mirror of its own. To continue that run from another folder, load the mirror's URL."
            )
        return False

    def _list_finished(self, run: Run) -> Iterator[Save]:
        if run.pointed == run.folder:  # the load says what is wrong with the pointer
            yield Save(run.folder, None, is_default=True)
        if self._search.mirror:
            run.saves = _in_order_of_time(run.saves)
        for at, path in enumerate(run.saves):
            if path == run.folder:
                continue
            if why := self._explain_lost_disk(path):
                self._unfinished[path] = why
                self._lost.add(path)
            elif why := run.explain_unfinished(path):
                self._unfinished[path] = why
                yield from (save for save in self._find_previous(path) if not run.explain_unfinished(save.path))
            elif run.pointed in run.saves[at + 1 :] and not was_begun_after_pointer(run, path):
                self._found.notes.append(f"Skipped {path}, since the pointer beside it names an earlier save.")
            else:
                yield Save(path, read_mirrored(path), is_default=path == run.pointed)

    def _find_previous(self, path: str) -> list[Save]:
        if (previous := find_previous(path)) is None:
            return []
        if self._explain_lost_disk(previous):
            self._lost.add(path)
            return []
        return [Save(previous, read_mirrored(previous))]

    def _explain_lost_disk(self, path: str) -> str | None:
        """A mirror is there for nodes that go and come, so this is no damage."""
        mirror = self._search.mirror
        if not mirror or path.startswith(f"{mirror}/") or (record := read_mirrored(path)) is None:
            return None
        if source.list_other_copies(f"{path}/{MIRRORED}"):
            return "a node has come back with an older save of this name"
        is_whole = record.disks <= 1 or all(source.exists(f"{path}/{name}") for name in record.sizes)
        return None if is_whole else "a node's files are gone"

    def _require_first_launch(self, folder: str) -> None:
        """A job has saved only once before its first whole save, unless its saves say themselves that it failed to."""
        torn = [path for path in self._unfinished if path not in self._lost]
        marks = list(map(is_first_save, torn))
        if False in marks or (marks.count(None) > 1 and not self._lost):
            raise DamagedCheckpointError(
                f"{folder}: holds no whole save, but its run had saved before, so the job does not start from step 0. "
                f"If a node's disk is missing, bring it back. To start a new run, move {listed(torn)} away.",
                *(f"{path}: is unfinished: {why}." for path, why in self._unfinished.items()),
            )
        if source.is_folder(folder):
            require_no_save(folder, skipped=self._unfinished.keys())


def _is_ours_or_whole(path: str) -> bool:
    if read_mirrored(path):
        return True
    stores.get_store(path).expect_folder(path)  # only a deep listing leaves out a removed save's empty folders
    writer = trainer_save.detect_writer(path) if source.is_folder(path) else None
    problems = list(trainer_save.check_save(path, writer, True)) if writer else []
    return bool(find_all_checkpoints(path)) and not problems and not find_gaps(path)


def _in_order_of_time(saves: list[str]) -> list[str]:
    """A run that went back has left saves with higher numbers. Those without a record keep their places."""
    times = {path: record.time for path in saves if (record := read_mirrored(path))}
    newest_first = iter(sorted(times, key=times.__getitem__, reverse=True))
    return [next(newest_first) if path in times else path for path in saves]


def _compare(one: Save, other: Save) -> int:
    """The newer comes first. Copies keep their order, so the disk's comes before the mirror's."""
    if one.record and other.record:
        return other.record.time - one.record.time
    if os.path.dirname(one.path) == os.path.dirname(other.path) or PREVIOUS in f"{one.path}{other.path}":
        return 0
    first, second = (sort_key(os.path.basename(save.path)) for save in (one, other))
    if first == second:  # a save that was never mirrored may be of a job that began anew
        steps = [read_step(save.path) or 0 for save in (one, other)]
        return steps[1] - steps[0] or bool(other.record) - bool(one.record)
    return (first < second) - (first > second)
