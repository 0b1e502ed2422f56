"""All reading of checkpoint folders goes through here: list, size, read a range."""

import errno
import io
import os
import stat
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO, NamedTuple, TypeVar, cast

from unickpt.core import limits
from unickpt.errors import RESTORE, DamagedCheckpointError, ReadFailure

Result = TypeVar("Result")

# NFS answers so after a failover, and Lustre after an eviction. A new descriptor often works.
TRANSIENT_ERRORS = frozenset({errno.ESTALE, errno.EIO, errno.ETIMEDOUT, errno.ENOTCONN, errno.ESHUTDOWN})
_RETRY_PAUSES = (0.0, 0.5, 2.0, 8.0)  # seconds


class Listing(NamedTuple):
    files: list[str]  # dangling links too, so that they are reported as such
    folders: list[str]


@contextmanager
def reading(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise _unreadable(path, error) from error


def _unreadable(path: str, error: OSError) -> DamagedCheckpointError:
    if isinstance(error, FileNotFoundError) and os.path.islink(path):
        target = os.readlink(path)
        return DamagedCheckpointError(f"{path}: is a dangling link to {target}. Mount or restore what it points to.")
    if isinstance(error, FileNotFoundError):
        return DamagedCheckpointError(f"{path}: is missing, or was deleted while it was being read. {RESTORE}")
    if error.errno in TRANSIENT_ERRORS:
        return ReadFailure(f"{path}: cannot be read ({error.strerror}). Check its storage, and then try again.")
    return ReadFailure(f"{path}: cannot be read ({error.strerror}). Check its permissions and its storage.")


def _retried(path: str, attempt: Callable[[], Result], reset: Callable[[], None] = lambda: None) -> Result:
    """`reset` drops whatever the failed attempt used."""
    pauses = iter(_RETRY_PAUSES)
    while True:
        try:
            return attempt()
        except OSError as error:
            reset()
            if error.errno not in TRANSIENT_ERRORS or (pause := next(pauses, None)) is None:
                raise _unreadable(path, error) from error
            time.sleep(pause)


def list_folder(path: str) -> Listing:
    def scan() -> Listing:
        listing = Listing([], [])
        with os.scandir(path) as entries:
            for entry in sorted(entries, key=lambda entry: entry.name):
                (listing.folders if os.path.isdir(entry) else listing.files).append(entry.name)
        return listing

    return _retried(path, scan)


def refresh(path: str) -> None:
    """List every folder above a path, which makes an NFS client forget the names that it remembers as absent."""
    parent = os.path.dirname(path)
    if parent != path:
        refresh(parent)
        with suppress(OSError), os.scandir(parent) as entries:
            next(entries, None)


def is_folder(path: str) -> bool:
    return os.path.isdir(path)


def exists(path: str) -> bool:
    return os.path.lexists(path)


def stamp(path: str) -> tuple[int, int]:
    """Size and modification time: it changes when the file does."""
    status = _retried(path, lambda: os.stat(path))
    return status.st_size, status.st_mtime_ns


def stamps_in(folder: str) -> dict[str, tuple[int, int]]:
    """Of a folder's own files, to be taken before any is opened. What cannot be read is left for its reader to name."""
    stamps = {}
    with suppress(DamagedCheckpointError):
        for path in [os.path.join(folder, name) for name in list_folder(folder).files]:
            with suppress(DamagedCheckpointError):
                stamps[path] = stamp(path)
    return stamps


def read_tail(path: str, size: int) -> bytes:
    with open_binary(path) as file:
        file.seek(max(file.seek(0, os.SEEK_END) - size, 0))
        return file.read(size)


def require_unchanged(stamps: dict[str, tuple[int, int]]) -> None:
    for path, earlier in stamps.items():
        if stamp(path) != earlier:
            raise DamagedCheckpointError(
                f"{path}: changed while it was being read. Wait until the job has finished saving, and try again."
            )


def stays_inside(relative: str) -> bool:
    """Whether a name that a checkpoint supplies, joined to a folder, leads to something inside that folder."""
    return "\0" not in relative and all(part not in ("", ".", "..") for part in relative.split("/"))


def _open(path: str) -> int:
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # a named pipe must not hang us
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise DamagedCheckpointError(f"{path}: is not a regular file. {RESTORE}")
    os.set_blocking(descriptor, True)
    return descriptor


@contextmanager
def open_binary(path: str, start: int = 0, size: int | None = None) -> Iterator[BinaryIO]:
    """A file, or a range of it. Unbuffered, so that reading a header does not read the tensor behind it."""
    files = OpenFiles(1)
    try:
        with reading(path):
            yield cast(BinaryIO, Window(files, path, start, files.size_of(path) - start if size is None else size))
    finally:
        files.close()


def read_text(path: str, limit: int = limits.TEXT_BYTES) -> str:
    """Accepts the byte order marks that Windows editors write."""
    limits.check(path, "its size", stamp(path)[0], limit)
    with open_binary(path) as file:
        data = file.read()
    if data[:2] in (b"\xff\xfe", b"\xfe\xff"):
        return data.decode("utf-16", errors="replace")
    return data.decode("utf-8-sig", errors="surrogateescape")  # a pointer may name a folder in another encoding


class OpenFiles:
    """Reads ranges for one thread, and keeps the files that it used last open."""

    def __init__(self, capacity: int = 32) -> None:
        self._capacity = capacity
        self._descriptors: OrderedDict[str, int] = OrderedDict()
        self.bytes_read = 0
        self.paths: set[str] = set()

    def size_of(self, path: str) -> int:
        return _retried(path, lambda: os.fstat(self._descriptor(path)).st_size, self.close)

    def read_into(self, path: str, offset: int, buffer: memoryview) -> None:
        while buffer:
            count = self._read_some(path, offset, buffer)
            if not count:
                raise DamagedCheckpointError(f"{path}: became shorter while it was being read. {RESTORE}")
            self.bytes_read += count
            buffer, offset = buffer[count:], offset + count

    def _read_some(self, path: str, offset: int, buffer: memoryview) -> int:
        return _retried(path, lambda: os.preadv(self._descriptor(path), [buffer], offset), self.close)

    def _descriptor(self, path: str) -> int:
        if path not in self._descriptors:
            if len(self._descriptors) >= self._capacity:
                os.close(self._descriptors.popitem(last=False)[1])
            self._descriptors[path] = _open(path)
            self.paths.add(path)
        self._descriptors.move_to_end(path)
        return self._descriptors[path]

    def close(self) -> None:
        while self._descriptors:
            with suppress(OSError):  # a stale descriptor may fail here too, and is closed all the same
                os.close(self._descriptors.popitem()[1])


class Window(io.RawIOBase):
    """A range of a file, as a file. Only its end makes a read short."""

    def __init__(self, files: OpenFiles, path: str, start: int, size: int) -> None:
        self._files, self._path, self._start, self._size, self._position = files, path, start, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError(errno.EINVAL, "negative position")
        self._position = position
        return position

    def readall(self) -> bytes:
        return self.read(max(self._size - self._position, 0))

    def readinto(self, buffer: Any) -> int:
        wanted = memoryview(buffer)[: max(self._size - self._position, 0)]
        self._files.read_into(self._path, self._start + self._position, wanted)
        self._position += len(wanted)
        return len(wanted)
