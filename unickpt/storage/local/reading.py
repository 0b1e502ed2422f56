"""Lists and reads local files, and outlasts the passing failures of network file systems."""

import errno
import os
import stat
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from typing import TypeVar

from unickpt.core import limits
from unickpt.errors import RESTORE, CheckpointNotFoundError, DamagedCheckpointError, ReadFailure, missing_error
from unickpt.storage.store import FileStatus, Listing, Stamp

Result = TypeVar("Result")
# NFS answers so after a failover, and Lustre after an eviction. A new descriptor often works.
TRANSIENT_ERRORS = frozenset({errno.ESTALE, errno.EIO, errno.ETIMEDOUT, errno.ENOTCONN, errno.ESHUTDOWN})
_RETRY_PAUSES = (0.0, 0.5, 2.0, 8.0)  # seconds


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
        return missing_error(path)
    if error.errno in TRANSIENT_ERRORS:
        return ReadFailure(f"{path}: cannot be read ({error.strerror}). Check its storage, and then try again.")
    return ReadFailure(f"{path}: cannot be read ({error.strerror}). Check its permissions and its storage.")


def _retry(path: str, attempt: Callable[[], Result], reset: Callable[[], None] = lambda: None) -> Result:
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


def refresh(path: str) -> None:
    """List every folder above a path, which makes an NFS client forget the names that it remembers as absent."""
    parent = os.path.dirname(path)
    if parent != path:
        refresh(parent)
        with suppress(OSError), os.scandir(parent) as entries:
            next(entries, None)


def _open(path: str) -> int:
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # a named pipe must not hang us
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise DamagedCheckpointError(f"{path}: is not a regular file. {RESTORE}")
    os.set_blocking(descriptor, True)
    return descriptor


def _look_up(path: str, follow_links: bool) -> os.stat_result | None:
    """None if there is nothing that we may see. Storage that fails does not pass for that."""

    def attempt() -> os.stat_result | None:
        try:
            return os.stat(path, follow_symlinks=follow_links)
        except OSError as error:
            if error.errno in TRANSIENT_ERRORS:
                raise
            return None
        except ValueError:  # a null character
            return None

    return _retry(path, attempt)


def exists(path: str) -> bool:
    return _look_up(path, follow_links=False) is not None


def is_folder(path: str) -> bool:
    return (status := _look_up(path, follow_links=True)) is not None and stat.S_ISDIR(status.st_mode)


def require_way_to(path: str) -> None:
    """Raises unless the path is there, or the last folder on the way to it shows that it is not."""
    last = path
    while not exists(last) and last != os.path.dirname(last):
        last = os.path.dirname(last)
    stamp_of(last)  # a link has to lead somewhere
    if is_folder(last):
        _retry(last, lambda: os.stat(os.path.join(last, ".")))  # and a folder has to let us in
    elif last != path:
        raise CheckpointNotFoundError(f"{path}: is under {last}, which is a file. Check the path.")


def scan(path: str) -> Listing:
    def attempt() -> Listing:
        listing = Listing([], [])
        with os.scandir(path) as entries:
            for entry in sorted(entries, key=lambda entry: entry.name):
                (listing.folders if is_folder(entry.path) else listing.files).append(entry.name)
        return listing

    return _retry(path, attempt)


def survey(folder: str) -> Iterator[tuple[str, FileStatus]]:
    """It follows no link."""

    def look(path: str) -> list[tuple[str, os.stat_result]]:
        with os.scandir(path) as entries:
            return [(entry.name, entry.stat(follow_symlinks=False)) for entry in entries]

    pending = [""]
    while pending:
        path = f"{folder}/{(prefix := pending.pop())}"
        for name, status in _retry(path, partial(look, path)):
            if stat.S_ISDIR(status.st_mode):
                pending.append(f"{prefix}{name}/")
            else:
                is_regular = stat.S_ISREG(status.st_mode)
                yield prefix + name, FileStatus(status.st_size, status.st_ctime_ns, is_regular, status.st_mtime_ns)


def stamp_of(path: str) -> Stamp:
    status = _retry(path, lambda: os.stat(path))
    return status.st_size, status.st_mtime_ns


class Descriptors:
    """A `RangeReader` that keeps the files that it used last open."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._descriptors: OrderedDict[str, int] = OrderedDict()

    def size_of(self, path: str) -> int:
        return _retry(path, lambda: os.fstat(self._descriptor(path)).st_size, self.close)

    def read_into(self, path: str, offset: int, out: memoryview, until: int = 0) -> None:
        while out:
            try:
                count = os.preadv(self._descriptor(path), [out], offset)
            except OSError:
                count = self._read_anew(path, offset, out)
            if not count:
                raise DamagedCheckpointError(f"{path}: became shorter while it was being read. {RESTORE}")
            out, offset = out[count:], offset + count

    def _read_anew(self, path: str, offset: int, out: memoryview) -> int:
        self.close()
        return _retry(path, lambda: os.preadv(self._descriptor(path), [out], offset), self.close)

    def _descriptor(self, path: str) -> int:
        if path not in self._descriptors:
            if len(self._descriptors) >= self._capacity:
                os.close(self._descriptors.popitem(last=False)[1])
            self._descriptors[path] = _open(path)
        self._descriptors.move_to_end(path)
        return self._descriptors[path]

    def close(self) -> None:
        while self._descriptors:
            with suppress(OSError):  # a stale descriptor may fail here too, and is closed all the same
                os.close(self._descriptors.popitem()[1])


def read_small(path: str) -> str:
    """One of the staging folder's own notes."""
    with closing(Descriptors(1)) as files:
        data = bytearray(min(files.size_of(path), limits.TEXT_BYTES))
        files.read_into(path, 0, memoryview(data))
    return os.fsdecode(bytes(data))
