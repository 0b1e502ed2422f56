"""All reading of checkpoint folders goes through here: list, size, read a range."""

import os
import stat
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO, NamedTuple

from unickpt.errors import RESTORE, DamagedCheckpointError
from unickpt.model import limits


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
    return DamagedCheckpointError(f"{path}: cannot be read ({error.strerror}). Check its permissions and its storage.")


def list_folder(path: str) -> Listing:
    listing = Listing([], [])
    with reading(path), os.scandir(path) as entries:
        for entry in sorted(entries, key=lambda entry: entry.name):
            (listing.folders if os.path.isdir(entry) else listing.files).append(entry.name)
    return listing


def is_folder(path: str) -> bool:
    return os.path.isdir(path)


def exists(path: str) -> bool:
    return os.path.lexists(path)


def stamp(path: str) -> tuple[int, int]:
    """Size and modification time: it changes when the file does."""
    with reading(path):
        status = os.stat(path)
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
def open_binary(path: str) -> Iterator[BinaryIO]:
    """Unbuffered, so that reading a header does not read the tensor behind it."""
    with reading(path), open(_open(path), "rb", buffering=0) as file:
        yield file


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

    def read_into(self, path: str, offset: int, buffer: memoryview) -> None:
        try:
            descriptor = self._descriptor(path)
            while buffer:
                count = os.preadv(descriptor, [buffer], offset)
                if not count:
                    raise DamagedCheckpointError(f"{path}: became shorter while it was being read. {RESTORE}")
                self.bytes_read += count
                buffer, offset = buffer[count:], offset + count
        except OSError as error:
            raise _unreadable(path, error) from error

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
            os.close(self._descriptors.popitem()[1])
