"""Folders on several disks, as one. Each holds a part of a checkpoint, as after a save to node-local storage."""

import hashlib
import os
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import NamedTuple, Protocol

from unickpt.errors import DamagedCheckpointError, OutputError, missing_error
from unickpt.storage.store import Listing, Range, RangeReader, Staging, Stamp, Store

_EDGE_BYTES = 16 << 10  # a zip ends with the checksums of its records, and safetensors begins with ours
_COPY = "@disk"  # after a path and before a number, it names one disk's copy
_AT_ONCE = 32


class Scan(NamedTuple):
    """One disk's folder."""

    files: dict[str, Stamp | str]  # or why it cannot be read
    folders: list[str]


class Disk(Protocol):
    """One of the folders. Its methods take paths as that disk spells them."""

    root: str
    ranks: Sequence[int]  # that read it themselves
    label: str  # follows a path in a message

    def scan(self, folder: str) -> Scan | None: ...
    def fingerprints(self, paths: list[str]) -> list[bytes]: ...
    def reader(self, open_files: int) -> RangeReader: ...


class OwnDisk:
    """A folder that this process reads itself."""

    def __init__(self, root: str, store: Store, ranks: Sequence[int] = (0,), label: str = "") -> None:
        self.root, self.store, self.ranks, self.label = root, store, ranks, label

    def scan(self, folder: str) -> Scan | None:
        if not self.store.is_folder(folder) or not self.store.may_list(folder):
            return None
        files, folders = self.store.list(folder)
        return Scan({name: self._stamp(os.path.join(folder, name)) for name in files}, folders)

    def _stamp(self, path: str) -> Stamp | str:
        try:
            return self.store.stat(path)
        except DamagedCheckpointError as error:
            return error.problems[0]

    def fingerprints(self, paths: list[str]) -> list[bytes]:
        with closing(self.reader(1)) as files:
            return [_fingerprint(files, path) for path in paths]

    def reader(self, open_files: int) -> RangeReader:
        return self.store.reader(open_files)


def _fingerprint(files: RangeReader, path: str) -> bytes:
    digest = hashlib.sha256()
    try:
        edge = memoryview(bytearray(min(size := files.size_of(path), _EDGE_BYTES)))
        for start in (0, size - len(edge)):
            files.read_into(path, start, edge)
            digest.update(edge)
    except DamagedCheckpointError:  # it is reported if the file is ever read
        return os.urandom(8)
    return digest.digest()


class Version(NamedTuple):
    """Equal copies of a file."""

    stamp: Stamp | str
    disks: list[int]


class Table(NamedTuple):
    """A folder of all disks together."""

    files: dict[str, list[Version]]  # the first is the one that is read
    folders: set[str]


class NodeLocalStore(Store):
    """The disks' folders, under the path `root`. With `ask_leader`, another process does the listing."""

    def __init__(
        self, root: str, store: Store, disks: Sequence[Disk], ask_leader: Callable[[str], Table | None] | None = None
    ) -> None:
        self.root, self.disks, self._store = root, disks, store
        self._inside, self._survey = f"{root}/", ask_leader or self._merged
        self._tables: dict[str, Table | None] = {}
        self._lock = threading.Lock()

    def covers(self, path: str) -> bool:
        return path.startswith(self._inside) or path == self.root

    def _on(self, disk: Disk, path: str) -> str:
        return disk.root + path[len(self.root) :]

    def table(self, folder: str) -> Table | None:
        with self._lock:
            if folder not in self._tables:
                self._tables[folder] = self._survey(folder)
            return self._tables[folder]

    def forget(self, everything: bool) -> None:
        with self._lock:
            self._tables.clear()

    def _merged(self, folder: str) -> Table | None:
        with ThreadPoolExecutor(_AT_ONCE) as threads:
            found = threads.map(lambda disk: disk.scan(self._on(disk, folder)), self.disks)
            scans = _in_rank_order({number: scan for number, scan in enumerate(found) if scan})
            stamps: dict[str, dict[int, Stamp | str]] = defaultdict(dict)
            for number, scan in scans.items():
                for name, stamp in scan.files.items():
                    stamps[name][number] = stamp
            doubtful = {name for name, copies in stamps.items() if len(set(copies.values())) > 1}

            def marks(number: int) -> dict[str, bytes]:
                disk, names = self.disks[number], sorted(doubtful & scans[number].files.keys())
                paths = [self._on(disk, f"{folder}/{name}") for name in names]
                return dict(zip(names, disk.fingerprints(paths) if names else (), strict=True))

            marked = dict(zip(scans, threads.map(marks, scans), strict=True))
        files = {name: _versions(name, copies, marked) for name, copies in stamps.items()}
        return Table(files, {name for scan in scans.values() for name in scan.folders}) if scans else None

    def _versions_of(self, path: str) -> list[Version]:
        folder, name = os.path.split(path)
        if path == self.root or not (table := self.table(folder)):
            return []
        stem, _, number = name.rpartition(_COPY)
        return table.files.get(name) or [each for each in table.files.get(stem, ()) if str(each.disks[0]) == number]

    def other_copies(self, path: str) -> list[str]:
        return [f"{path}{_COPY}{version.disks[0]}" for version in self._versions_of(path)[1:]]

    def holders(self, path: str) -> set[int]:
        """The ranks that have a file on their own disk."""
        return {rank for each in self._versions_of(path)[:1] for at in each.disks for rank in self.disks[at].ranks}

    def place_of(self, path: str) -> tuple[Disk, str]:
        """The disk to read a file from, which is our own if that has it, and its path there."""
        if not (versions := self._versions_of(path)):
            raise missing_error(path)
        disks = [self.disks[number] for number in versions[0].disks]
        disk = next((disk for disk in disks if isinstance(disk, OwnDisk)), disks[0])
        return disk, self._on(disk, path).removesuffix(f"{_COPY}{versions[0].disks[0]}")

    def own_copy(self, path: str) -> str | None:
        """The path of a file of this name on our own disk."""
        disks = (self.disks[number] for version in self._versions_of(path) for number in version.disks)
        return next((self._on(disk, path) for disk in disks if isinstance(disk, OwnDisk)), None)

    def true_name(self, path: str) -> str:
        """For people. It is the same on every rank."""
        for version in self._versions_of(path)[:1] if self.covers(path) else ():
            disk = self.disks[number := version.disks[0]]
            return self._on(disk, path).removesuffix(f"{_COPY}{number}") + disk.label
        return path

    def list(self, path: str) -> Listing:
        if (table := self.table(path)) is None:
            raise missing_error(path)
        return Listing(sorted(table.files), sorted(table.folders))

    def stat(self, path: str) -> Stamp:
        if not (versions := self._versions_of(path)):
            if self.is_folder(path):
                return 0, 0
            raise missing_error(path)
        if isinstance(stamp := versions[0].stamp, str):
            raise DamagedCheckpointError(stamp)
        return stamp

    def modified(self, path: str) -> float | None:
        disk, own_path = self.place_of(path)
        return disk.store.modified(own_path) if isinstance(disk, OwnDisk) else super().modified(path)

    def exists(self, path: str) -> bool:
        return bool(self._versions_of(path)) or self.is_folder(path)

    def is_folder(self, path: str) -> bool:
        folder, name = os.path.split(path)
        return path == self.root or bool((table := self.table(folder)) and name in table.folders)

    def may_list(self, path: str) -> bool:
        return self.table(path) is not None

    def resolve(self, path: str, follow_links: bool = False) -> str:
        if follow_links and self._versions_of(path) and isinstance((place := self.place_of(path))[0], OwnDisk):
            return place[0].store.resolve(place[1], follow_links)
        return self._store.resolve(path, follow_links)

    def expect_reads(self, path: str, ranges: Iterable[Range]) -> None:
        if isinstance((place := self.place_of(path))[0], OwnDisk):
            place[0].store.expect_reads(place[1], ranges)

    def reader(self, open_files: int) -> RangeReader:
        return _Reader(self, open_files)

    def stage(self, destination: str, single_file: str | None, companions: Sequence[str], part_bytes: int) -> Staging:
        raise OutputError(f"{destination}: is on several disks, so it cannot be written.")


def _in_rank_order(scans: dict[int, Scan]) -> dict[int, Scan]:
    """By the first name that each has alone. So the disk of the saving job's rank 0 leads, wherever it is now."""
    counts = Counter(name for scan in scans.values() for name in scan.files)
    own = {number: [name for name in scan.files if counts[name] == 1] for number, scan in scans.items()}
    first = {number: min((name for name in names if "rank" in name), default="") for number, names in own.items()}
    return {number: scans[number] for number in sorted(scans, key=lambda number: (not first[number], first[number]))}


def _versions(name: str, copies: dict[int, Stamp | str], marks: dict[int, dict[str, bytes]]) -> list[Version]:
    readable = {number: stamp for number, stamp in copies.items() if not isinstance(stamp, str)}
    versions: dict[object, Version] = {}
    for number, stamp in (readable or copies).items():
        versions.setdefault((stamp[0], marks[number].get(name)), Version(stamp, [])).disks.append(number)
    return list(versions.values())


class _Reader:
    def __init__(self, gathering: NodeLocalStore, open_files: int) -> None:
        self._gathering, self._open_files = gathering, open_files
        self._readers: dict[object, RangeReader] = {}

    def size_of(self, path: str) -> int:
        return self._gathering.stat(path)[0]

    def read_into(self, path: str, offset: int, out: memoryview, until: int = 0) -> None:
        disk, own_path = self._gathering.place_of(path)
        if (key := disk.store if isinstance(disk, OwnDisk) else disk) not in self._readers:
            self._readers[key] = disk.reader(self._open_files)
        self._readers[key].read_into(own_path, offset, out, until)

    def close(self) -> None:
        for reader in self._readers.values():
            reader.close()
