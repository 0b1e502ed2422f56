"""The start of every command: where its files lie, be that a bucket, several folders or the nodes' own disks."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from unickpt.core.garbage import collecting_seldom
from unickpt.errors import UnickptError, WorkerLostError
from unickpt.storage import stores
from unickpt.storage.gathering import OwnDisk
from unickpt.storage.source import PathLike, absolute, is_folder
from unickpt.storage.stores import Access, access, own_store_for
from unickpt.transfer.communicator import Communicator
from unickpt.transfer.nodes import gathered

Also = PathLike | Iterable[PathLike]


@contextmanager
def reaching(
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
        is_far = any(own_store_for(each).is_far for each in (*paths, *others))
        is_far |= any(not isinstance(disk, OwnDisk) for disk in gathering.disks) if gathering else False
        with Access(is_far, gathering, opened={}).in_force():
            try:
                yield shared_path
            except UnickptError as error:
                if gathering and not isinstance(error, WorkerLostError):
                    error.args = error.problems = tuple(with_true_names(error.problems))
                raise


def _reachable(given: PathLike) -> str:
    """A path that cannot be reached must not pass for one with no checkpoint yet."""
    path = absolute(given)
    own_store_for(path).require_way_to(path)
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
    if (gathering := access().gathering) is None:
        return list(messages)
    path = re.compile(rf"{re.escape(gathering.root)}/[^\n:,]*?(?=[:,.]?(?: |$))", re.MULTILINE)
    return [path.sub(lambda match: gathering.true_name(match[0]), message) for message in messages]
