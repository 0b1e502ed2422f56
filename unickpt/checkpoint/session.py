"""Resolve a path to local, remote or node-local storage, at the start of every command."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from unickpt.core.checks import FileCheck
from unickpt.core.garbage import collecting_seldom
from unickpt.core.index import Index
from unickpt.core.report import Issue
from unickpt.distributed.communicator import Communicator
from unickpt.distributed.nodes import gathered
from unickpt.errors import AmbiguousCheckpointError, UnickptError, WorkerLostError, listed
from unickpt.formats.deepspeed.read.model_file import ModelFile
from unickpt.formats.notices import log
from unickpt.frameworks.deepspeed.names import MODEL_FILE
from unickpt.frameworks.huggingface.trainer_folder import TRAINER_STATE, read_trainer_step
from unickpt.storage import source, stores
from unickpt.storage.gathering import OwnDisk
from unickpt.storage.source import PathLike, absolute, is_folder
from unickpt.storage.stores import Access, get_access, get_own_store

_LONGEST_POINTER = 4096
_REMEDY = "The nodes hold different saves under one name. Move the older files away, or resume from another tag."
Also = PathLike | Iterable[PathLike]


def read_pointer(path: str) -> str:
    """What a pointer names. Only rank 0's node writes one, so a node that led an earlier launch has an old one."""
    texts = {copy: source.read_text(copy, _LONGEST_POINTER).strip() for copy in (path, *source.list_other_copies(path))}
    if len(names := sorted(set(texts.values()))) == 1:
        return names[0]
    newest = texts[max(texts, key=lambda copy: source.stamp(copy)[1])]
    steps = {name: int(digits[-1]) for name in names if (digits := re.findall("[0-9]+", name))}
    if len(set(steps.values())) < len(names) or steps[newest] < max(steps.values()):
        raise AmbiguousCheckpointError(
            f"{os.path.dirname(path)}: the nodes' `{os.path.basename(path)}` files name {listed(names, 20)}, and "
            "nothing shows which is meant. Give the tag."
        )
    log.warning(f"{path}: the nodes' copies name {listed(names, 20)}. {newest} is the latest, and is taken.")
    return newest


def with_copy_checks(index: Index) -> Index:
    checks = {
        copy: FileCheck(partial(_compare, path, copy), [])
        for path in index.origin.files
        for copy in source.list_other_copies(path)
    }
    return index.with_origin(checks={**index.origin.checks, **checks}) if checks else index


def _compare(path: str, copy: str) -> Iterator[Issue]:
    """Each node saves the model's file itself, with its own random state and buffers. Shards are saved once."""
    folder, name = os.path.split(path)
    if MODEL_FILE.fullmatch(name):
        one, other = (ModelFile.open(each).counters for each in (path, copy))
    elif name == TRAINER_STATE:
        one, other = ({"global_step": read_trainer_step(each)} for each in (path, copy))
    elif re.search("rank|distcp|metadata", name) or not source.exists(os.path.join(folder, TRAINER_STATE)):
        yield Issue("suspect", (f"{copy}: differs from {path}. {_REMEDY}",))
        return
    else:
        return
    for key in [key for key in one if one[key] != other[key]][:1]:
        yield Issue("suspect", (f"{copy}: has {key} {other[key]}, but {path} has {one[key]}. {_REMEDY}",))


@contextmanager
def storage_session(
    path: PathLike, also: Also = (), comm: Communicator | None = None, beside: Iterable[PathLike | None] = ()
) -> Iterator[str]:
    """The path to read. All workers enter it, each with its own spelling. `beside` are the command's other paths."""
    comm = comm or Communicator()
    stores.forget(everything=True)
    more = [also] if isinstance(also, (str, os.PathLike)) else list(also)
    paths, others = comm.on_all_ranks(
        lambda: (
            _at_one_level([*map(_reachable, [path, *more])]),
            [absolute(each) for each in beside if each is not None],
        )
    )
    with collecting_seldom(), gathered(paths, comm) as (shared_path, gathering):
        is_remote = any(get_own_store(each).is_remote for each in (*paths, *others))
        is_remote |= any(not isinstance(disk, OwnDisk) for disk in gathering.disks) if gathering else False
        with Access(is_remote, gathering, opened={}).in_force():
            try:
                yield shared_path
            except UnickptError as error:
                if gathering and not isinstance(error, WorkerLostError):
                    error.args = error.problems = tuple(with_true_names(error.problems))
                raise


def _reachable(given: PathLike) -> str:
    """A path that cannot be reached must not pass for one with no checkpoint yet."""
    path = absolute(given)
    get_own_store(path).require_way_to(path)
    return path


def _at_one_level(paths: list[str]) -> list[str]:
    """One may be the tag folder, and another the folder above it."""
    first, name = paths[0], os.path.basename(paths[0])

    def aligned(path: str) -> str:
        if os.path.basename(path) == name:
            return path
        if is_folder(inner := os.path.join(path, name)):
            return inner
        is_deeper = os.path.dirname(path) != first and is_folder(os.path.join(first, os.path.basename(path)))
        return os.path.dirname(path) if is_deeper else path

    return [first, *map(aligned, paths[1:])]


def with_true_names(messages: Sequence[str]) -> list[str]:
    """With each file's path as the disk that holds it has it."""
    if (gathering := get_access().gathering) is None:
        return list(messages)
    path = re.compile(rf"{re.escape(gathering.root)}/[^\n:,]*?(?=[:,.]?(?: |$))", re.MULTILINE)
    return [path.sub(lambda match: gathering.true_name(match[0]), message) for message in messages]
