"""What a place that holds checkpoints has to offer. Paths are strings, with slashes between their parts."""

import posixpath
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

Stamp = tuple[int, int]  # a file's size, and a number that changes when it does
Range = tuple[int, int]  # a start and a stop
PartName = tuple[str, int, int, bool]  # a file, a start, a stop, and whether that is the whole file
UNFINISHED = ".unickpt-unfinished"  # is in a folder whose files cannot appear all at once, until they all have


class Listing(NamedTuple):
    """The names in a folder, sorted."""

    files: list[str]  # dangling links too, so that they are reported as such
    folders: list[str]


class FileStatus(NamedTuple):
    """A file in an output folder."""

    size: int
    changed: int  # a number that changes when it does
    is_regular: bool = True  # and no link
    written: int = 0  # on a disk, when its contents were written, on the clock of `changed`


class RangeReader(Protocol):
    """Reads for one thread, and may keep descriptors or connections open until `close`."""

    def size_of(self, path: str) -> int: ...
    def close(self) -> None: ...

    def read_into(self, path: str, offset: int, out: memoryview, until: int = 0) -> None:
        """`until` is how far the next reads are likely to continue."""


class Sink(Protocol):
    """One part of an output file, written in any order. Offsets are the file's, and what is not written is zero."""

    def write(self, offset: int, data: bytes | memoryview) -> None: ...
    def close(self) -> None: ...

    def pause(self) -> None:
        """Tells it that no write comes for a while, so that it may give up its descriptor. A failure ends with this."""


class Staging(ABC):
    """An output that nobody takes for a checkpoint before `commit`. Worker 0 makes it, and the others get a copy.

    The methods that have a default are for locks, free space, and continuing after a kill.
    """

    def begin(self, digest: str, check_destination: Callable[[], object]) -> bool:
        """Takes the destination, and keeps earlier work under the same digest.

        False if such a run has committed already.
        """
        check_destination()
        return True

    def free_bytes(self, rewritten: Iterable[str]) -> int | None:
        return None

    def prepare(self, names: Sequence[str], divided: Sequence[str]) -> None:
        """Makes ready for these files, of which the `divided` have several parts, before any worker begins."""
        return

    def join(self, worker: int) -> None:
        """Raises unless this worker can write here. Each calls it before its first part."""
        return

    def require_ownership(self) -> None:
        """Raises if a rival run has taken over."""
        return

    @abstractmethod
    def part(self, name: str, start: int, stop: int, is_whole_file: bool) -> Sink: ...

    def flush(self, name: str) -> None:
        """Makes a file's closed parts outlast a crash."""
        return

    def receipt(self, part: PartName) -> Any:
        """What a later run needs in order to adopt a flushed part, as JSON."""
        return None

    def adopt(self, receipts: Sequence[tuple[PartName, Any]]) -> list[bool]:
        """Takes over those parts of earlier runs that are as they were left, and tells which."""
        return [False] * len(receipts)

    def report(self) -> Any:
        """What worker 0 has to `learn` of this worker's parts."""
        return None

    def learn(self, report: Any) -> None:
        return

    def write_journal(self, name: str, offset: int, data: bytes) -> None:
        return

    def read_journals(self) -> Iterator[Iterable[bytes]]:
        """The lines of each journal that earlier runs left."""
        return iter(())

    def discard_journals(self) -> None:
        """Makes sure that no later run continues from them."""
        return

    @abstractmethod
    def commit(self, replace: bool) -> None:
        """Shows all the files at once."""

    @abstractmethod
    def point(self, pointers: Mapping[str, str]) -> None:
        """Writes these small files beside the committed output."""

    @abstractmethod
    def close(self, error: BaseException | None) -> None:
        """Clears away what no later run can use."""


class Store(ABC):
    """A file system or an object store. Its failures are `UnickptError`s."""

    is_remote = False  # a request takes long, so it pays to have many under way

    def part_bytes(self, largest_file: int) -> int:
        """0 where written bytes can be patched. Else the size of the parts, which are final once closed."""
        return 0

    def forget(self, everything: bool) -> None:
        """Drops what it remembers of its files. With `everything`, also what it was told to expect."""
        return

    def expect_folder(self, path: str) -> None:
        """A hint: most files under this folder will be looked at."""
        return

    def expect_reads(self, path: str, ranges: Iterable[Range]) -> None:
        """A hint: these small ranges will be read next."""
        return

    @abstractmethod
    def list(self, path: str) -> Listing: ...

    @abstractmethod
    def stat(self, path: str) -> Stamp: ...

    @abstractmethod
    def exists(self, path: str) -> bool: ...

    @abstractmethod
    def is_folder(self, path: str) -> bool: ...

    def modified(self, path: str) -> float | None:
        """When a file was written, in seconds since 1970."""
        return self.stat(path)[1] / 1e9

    def change_time(self, path: str) -> int:
        """A time that moves with every change of a file, and that no program can set; 0 if there is none."""
        return 0

    def is_link(self, path: str) -> bool:
        return False

    def survey(self, folder: str) -> Iterator[tuple[str, FileStatus]]:
        """All that replacing a folder would delete, at any depth, by its path in the folder."""
        files, folders = self.list(folder)
        yield from ((name, FileStatus(*self.stat(f"{folder}/{name}"))) for name in files)
        for inner in folders:
            yield from ((f"{inner}/{name}", status) for name, status in self.survey(f"{folder}/{inner}"))

    def is_as_written(self, path: str, status: FileStatus, last: FileStatus | None) -> bool:
        """Whether the store shows, without a read, that a file is as a staging left it. That wrote `last` after it."""
        return False

    def identity(self, path: str) -> object:
        """It differs between the folders that two disks have at one path."""
        return self.stat(path)

    def may_list(self, path: str) -> bool:
        return True

    def require_way_to(self, path: str) -> None:
        """Raises where `exists` would say no only because something on the way hides the path."""
        return

    def is_denied(self, path: str) -> bool:
        """Whether a path that seemed absent may be there, since the store refused to tell."""
        return False

    def resolve(self, path: str, follow_links: bool = False) -> str:
        """The one spelling of a path that a user gave."""
        scheme, _, rest = path.partition(":")
        return f"{scheme}:/{posixpath.normpath('/' + rest.lstrip('/'))}"  # pathlib makes one slash of the two

    @abstractmethod
    def reader(self, open_files: int) -> RangeReader: ...

    @abstractmethod
    def stage(self, destination: str, single_file: str | None, companions: Sequence[str], part_bytes: int) -> Staging:
        """The staging of a folder, or of one `single_file`. `companions` are beside that, and change along with it."""
