"""Finds out which disks the workers see, and makes one folder of them."""

import hashlib
import os
import re
import socket
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np

from unickpt.distributed.communicator import Ask, Communicator
from unickpt.errors import CheckpointNotFoundError, DamagedCheckpointError, UsageError, listed
from unickpt.storage.gathering import Disk, NodeLocalStore, OwnDisk, Scan
from unickpt.storage.store import RangeReader
from unickpt.storage.stores import get_own_store

_MESSAGE_BYTES = 4 << 20
_STEP = re.compile(r"(step|iter|iteration|epoch)[_=-]?[0-9]+|checkpoint-[0-9]+")


class _Sight(NamedTuple):
    """What a worker finds at a path. It is the same for all that share the folder."""

    path: str
    is_folder: bool
    mark: bytes


class _Place(NamedTuple):
    path: str
    ranks: list[int]
    host: str


def _sight(path: str) -> _Sight | None:
    store = get_own_store(path)
    if store.is_remote:  # every node sees a bucket alike
        return _Sight(path, True, b"")
    if not store.exists(path):
        return None
    facts: list[object] = []
    with suppress(DamagedCheckpointError):  # reading it says why
        facts += [store.identity(path), store.is_folder(path) and store.list(path)]
    return _Sight(path, store.is_folder(path), hashlib.sha256(ascii(facts).encode()).digest()[:16])


def _places(paths: Sequence[str], comm: Communicator) -> tuple[str, list[_Place]]:
    """Rank 0's first path, and the disks. There are none where all workers see the same one folder, or nothing."""
    seen = comm.collect(comm.on_all_ranks(lambda: (socket.gethostname(), [_sight(path) for path in paths])))

    def compare_disks() -> tuple[str, list[_Place]]:
        places: dict[_Sight, _Place] = {}
        for rank, (host, sights) in enumerate(seen):
            for sight in dict.fromkeys(filter(None, sights)):
                places.setdefault(sight, _Place(sight.path, [], host)).ranks.append(rank)
        for at, path in enumerate(paths[1:], 1):
            if not any(sight for _, sights in seen for sight in sights[at : at + 1]):
                raise CheckpointNotFoundError(f"{path}: does not exist.")
        names = {os.path.basename(path) for path in (paths[0], *(sight.path for sight in places))}
        if len(names) > 1 and (files := [sight.path for sight in places if not sight.is_folder]):
            raise UsageError(f"{listed(files)}: files of different names are not one checkpoint. Give their folders.")
        if len(steps := {match[0] for name in names if (match := _STEP.search(name))}) > 1:
            raise UsageError(f"The folders {listed(sorted(steps))} are different steps. Give the same one everywhere.")
        is_shared = [(place.path, len(place.ranks)) for place in places.values()] in ([], [(paths[0], comm.size)])
        return paths[0], [] if is_shared else list(places.values())

    return comm.on_rank0(compare_disks)


@contextmanager
def gathered(paths: Sequence[str], comm: Communicator) -> Iterator[tuple[str, NodeLocalStore | None]]:
    """The path under which all workers see all their folders, and the store for it if they need one."""
    path, places = _places(paths, comm) if comm.size > 1 or paths[1:] else (paths[0], [])
    if not places:
        yield path, None
        return
    # What is beside a tag folder belongs to it too.
    spellings = [path, *(place.path for place in places)]
    has_parents = all(os.path.dirname(each) != "/" and not os.path.dirname(each).endswith(":") for each in spellings)
    root_of = os.path.dirname if has_parents and len({*map(os.path.basename, spellings)}) == 1 else str
    peers = _Peers(comm.rank)
    disks: list[Disk] = [
        OwnDisk(root_of(own), get_own_store(own), ranks, label)
        if comm.rank in ranks
        else _PeerDisk(root_of(own), ranks, label, number, peers)
        for number, (own, ranks, host) in enumerate(places)
        for label in [(f" (on {host}, rank {ranks[0]})" if len(ranks) < comm.size else "")]
    ]
    leader = (lambda folder: peers.ask(0, ("table", folder))) if comm.rank else None
    peers.gathering = NodeLocalStore(root_of(path), get_own_store(path), disks, leader)
    if comm.size == 1:
        yield path, peers.gathering
        return
    with comm.answering(peers.answer) as peers.ask:
        comm.gather(None)  # an answer may need to ask
        yield path, peers.gathering


class _Peers:
    """This worker's side of the talk."""

    ask: Ask
    gathering: NodeLocalStore

    def __init__(self, rank: int) -> None:
        self.rank = rank

    def answer(self, question: tuple[Any, ...]) -> Any:
        if question[0] == "table":
            return self.gathering.table(question[1])
        what, number, *arguments = question
        disk = self.gathering.disks[number]
        if what != "read":
            return (disk.scan if what == "scan" else disk.fingerprints)(*arguments)
        path, offset, size = arguments
        with closing(disk.reader(1)) as files:
            files.read_into(path, offset, out := np.empty(size, np.uint8).data)
        return out


class _PeerDisk:
    """Another node's disk, and its own `RangeReader`. That node's ranks share the askers between them."""

    def __init__(self, root: str, ranks: Sequence[int], label: str, number: int, peers: _Peers) -> None:
        self.root, self.ranks, self.label, self._number, self._peers = root, ranks, label, number, peers

    def _ask(self, what: str, *arguments: Any, into: memoryview | None = None) -> Any:
        rank = self.ranks[self._peers.rank % len(self.ranks)]
        return self._peers.ask(rank, (what, self._number, *arguments), into)

    def scan(self, folder: str) -> Scan | None:
        found: Scan | None = self._ask("scan", folder)
        return found

    def fingerprints(self, paths: list[str]) -> list[bytes]:
        return list(self._ask("fingerprints", paths))

    def reader(self, open_files: int) -> RangeReader:
        return self

    def size_of(self, path: str) -> int:
        raise TypeError("the listing has it")

    def read_into(self, path: str, offset: int, out: memoryview, until: int = 0) -> None:
        for start in range(0, len(out), _MESSAGE_BYTES):
            part = out[start : start + _MESSAGE_BYTES]
            self._ask("read", path, offset + start, len(part), into=part)

    def close(self) -> None:
        return
