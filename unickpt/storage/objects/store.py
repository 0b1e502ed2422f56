"""Folders made of keys. Listings are remembered, and a read gets the very version that was listed."""

import hashlib
import os
import threading
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from unickpt.errors import StorageError, missing_error
from unickpt.storage.objects.reading import BlockCache, Body, Entry, ObjectReader
from unickpt.storage.store import FileStatus, Listing, Range, RangeReader, Stamp, Store


class Denied(StorageError):
    """The credentials are good, but not for this."""


class _Folder(NamedTuple):
    files: dict[str, Entry]
    folders: set[str]


def _upwards(path: str) -> Iterator[str]:
    """The path and the folders above it, as far as its bucket."""
    while path.partition("://")[2]:
        yield path
        path = os.path.dirname(path)


def _number_of(version: str) -> int:
    return int.from_bytes(hashlib.sha256(version.encode()).digest()[:8], "big")


class ObjectStore(Store):
    """A subclass makes the three kinds of request."""

    is_remote = True

    def __init__(self) -> None:
        self._start_afresh()
        os.register_at_fork(after_in_child=self._start_afresh)

    def _start_afresh(self) -> None:
        self._lock = threading.RLock()
        self._blocks = BlockCache(self.fetch)
        self.forget(everything=True)

    @abstractmethod
    def entries(self, folder: str, deep: bool) -> Iterable[tuple[str, Entry | None]]:
        """The names under a folder, with None for a folder; with `deep`, the relative paths of all its files."""

    @abstractmethod
    def probe(self, path: str) -> Entry | None:
        """One object, without listing its folder."""

    @abstractmethod
    def fetch(self, path: str, entry: Entry, start: int, stop: int) -> Body:
        """Raises if the object is no longer that entry."""

    def forget(self, everything: bool) -> None:
        with self._lock:
            self._folders: dict[str, _Folder | None] = {}
            self._probed: dict[str, Entry | None] = {}
            self._listed_trees: set[str] = set()
            self._denied: set[str] = set()
            if everything:
                self._trees: set[str] = set()
                self._given: set[str] = set()
                self._blocks.clear()

    def resolve(self, path: str, follow_links: bool = False) -> str:
        self._given.add(path := super().resolve(path))
        return path

    def expect_folder(self, path: str) -> None:
        self._trees.add(path)

    def expect_reads(self, path: str, ranges: Iterable[Range]) -> None:
        self._blocks.fill(path, self.entry(path), ranges)

    def _is_in_a_tree(self, path: str) -> bool:
        """If so, all there is to know of it has been listed."""
        tree = next((above for above in _upwards(path) if above in self._trees), None)
        if tree and tree not in self._listed_trees:
            self._note(tree, self._allowed_entries(tree, deep=True))
            self._listed_trees.add(tree)
        return bool(tree)

    def _note(self, root: str, entries: list[tuple[str, Entry | None]]) -> None:
        found = {root: _Folder({}, set())}
        for name, entry in entries:
            *above, last = name.split("/")
            if {"", ".", ".."}.intersection(above):  # no path leads there
                continue
            path = root
            for part in above:
                found[path].folders.add(part)
                found.setdefault(path := f"{path}/{part}", _Folder({}, set()))
            if last and entry:  # a key that ends with a slash only marks its folder
                found[path].files[last] = entry
            elif last:
                found[path].folders.add(last)
        for folder in found.values():
            for name in folder.folders & folder.files.keys():
                del folder.files[name]
        self._folders |= found if entries or os.path.dirname(root).endswith(":") else {root: None}

    def _allowed_entries(self, folder: str, deep: bool) -> list[tuple[str, Entry | None]]:
        try:
            return list(self.entries(folder, deep))
        except Denied:
            if self._is_given(folder) and not self._probe(folder):
                raise
            return []

    def _is_given(self, path: str) -> bool:
        """We also look beside a checkpoint, where a user may well have no rights."""
        return not self._given or not self._given.isdisjoint(_upwards(path))

    def _probe(self, path: str) -> Entry | None:
        if path not in self._probed:
            try:
                self._probed[path] = self.probe(path) if "/" in path.partition("://")[2] else None
            except Denied:
                if self._is_given(path):
                    raise
                self._probed[path] = None
                self._denied.add(path)
        return self._probed.get(path)

    def _folder(self, path: str) -> _Folder | None:
        parent, name = os.path.split(path)
        with self._lock:
            if path.partition("://")[2] and not self._is_in_a_tree(path) and path not in self._folders:
                if (above := self._folders.get(parent)) and name not in above.folders:
                    return None
                self._note(path, self._allowed_entries(path, deep=False))
            return self._folders.get(path)

    def _known_parent(self, path: str) -> _Folder | None:
        parent = os.path.dirname(path)
        with self._lock:
            is_whole = self._is_in_a_tree(parent)
            return self._folders.get(parent) or (_Folder({}, set()) if is_whole else None)

    def _file(self, path: str) -> Entry | None:
        parent = self._known_parent(path)
        return parent.files.get(os.path.basename(path)) if parent else self._probe(path)

    def entry(self, path: str) -> Entry:
        if (entry := self._file(path)) is None:
            raise missing_error(path)
        return entry

    def is_folder(self, path: str) -> bool:
        parent = self._known_parent(path)
        return os.path.basename(path) in parent.folders if parent else self._folder(path) is not None

    def exists(self, path: str) -> bool:
        return self.is_folder(path) or self._file(path) is not None

    def is_denied(self, path: str) -> bool:
        return path in self._denied

    def stat(self, path: str) -> Stamp:
        if self._folders.get(path) or (not self._file(path) and self.is_folder(path)):
            return 0, 0
        size, version, _ = self.entry(path)
        return size, _number_of(version)

    def survey(self, folder: str) -> Iterator[tuple[str, FileStatus]]:
        """With the keys that no path leads to. One that only marks a folder is not a file."""
        for name, entry in self.entries(folder, deep=True):
            if entry and name.rpartition("/")[2]:
                yield name, FileStatus(entry.size, _number_of(entry.version))

    def modified(self, path: str) -> float | None:
        return self.entry(path).modified

    def list(self, path: str) -> Listing:
        if not (folder := self._folder(path)) and self._is_given(path) and not self.is_folder(path):
            raise missing_error(path)
        files, folders = folder or ((), ())
        return Listing(sorted(files), sorted(folders))

    def reader(self, open_files: int) -> RangeReader:
        return ObjectReader(self.entry, self.fetch, self._blocks)
