"""What a place that holds checkpoints has to offer. Paths are strings, with slashes between their parts."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

Stamp = tuple[int, int]  # a file's size, and a number that changes when it does


class Listing(NamedTuple):
    """The names in a folder, sorted."""

    files: list[str]  # dangling links too, so that they are reported as such
    folders: list[str]


class RangeReader(Protocol):
    """Reads for one thread, and may keep descriptors or connections open until `close`."""

    def size_of(self, path: str) -> int: ...
    def read_into(self, path: str, offset: int, out: memoryview) -> None: ...
    def close(self) -> None: ...


class Sink(Protocol):
    """One part of an output file, written in any order. Offsets are the file's, and what is not written is zero."""

    def write(self, offset: int, data: bytes | memoryview) -> None: ...
    def close(self) -> None: ...

    def pause(self) -> None:
        """Tells it that no write comes for a while, so that it may give up its descriptor."""


class Staging(ABC):
    """An output that nobody takes for a checkpoint before `commit`. Worker 0 makes it, and the others get a copy.

    The methods that have a default are for locks, free space, and going on after a kill.
    """

    def begin(self, digest: str, check_destination: Callable[[], object]) -> bool:
        """Takes the destination, and keeps earlier work under the same digest.

        False if such a run has committed already.
        """
        check_destination()
        return True

    def free_bytes(self, rewritten: Iterable[str]) -> int | None:
        return None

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

    def stamp(self, name: str) -> Stamp | None:
        return None

    def write_journal(self, name: str, offset: int, data: bytes) -> None:
        return

    def read_journals(self) -> Iterator[Iterable[bytes]]:
        """The lines of each journal that earlier runs left."""
        return iter(())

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
    """A file system or an object store. Its failures are `DamagedCheckpointError`s and `OutputError`s."""

    # None where written bytes can be patched. Else a part is final once it is closed, and begins at a multiple of this
    # power of two.
    part_bytes: int | None = None

    @abstractmethod
    def list(self, path: str) -> Listing: ...

    @abstractmethod
    def stat(self, path: str) -> Stamp: ...

    @abstractmethod
    def exists(self, path: str) -> bool: ...

    @abstractmethod
    def is_folder(self, path: str) -> bool: ...

    def may_list(self, path: str) -> bool:
        return True

    def resolve(self, path: str, follow_links: bool = False) -> str:
        """The one spelling of a path that a user gave."""
        return re.sub(":/+", "://", path, count=1).rstrip("/")  # pathlib makes one slash of the two

    @abstractmethod
    def reader(self, open_files: int) -> RangeReader: ...

    @abstractmethod
    def stage(self, destination: str, single_file: str | None, companions: Sequence[str]) -> Staging:
        """The staging of a folder, or of one `single_file`. `companions` lie beside that, and change along with it."""
