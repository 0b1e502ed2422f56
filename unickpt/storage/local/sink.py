"""Writes local files: ranges, flushes, and swaps."""

import ctypes
import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from unickpt.errors import OutputError, WriteFailure
from unickpt.storage.local.reading import TRANSIENT_ERRORS

_WRITEBACK_BYTES = 8 << 20
_SYNC_FILE_RANGE_WRITE = 2
_RENAME_EXCHANGE = 2
_CURRENT_FOLDER = -100
_libc = ctypes.CDLL(None, use_errno=True)


@contextmanager
def writing(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        start = f"{path}: cannot be written ({error.strerror})."
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise OutputError(f"{start} Free some space, or choose another disk.") from error
        if error.errno in TRANSIENT_ERRORS:
            raise WriteFailure(f"{start} Check its storage, and then run the same command to continue.") from error
        raise WriteFailure(f"{start} Choose an output that you can write to.") from error


class FileSink:
    """Writes ranges of one file, and has the disk start on them at once, so that little is left to flush.

    What has reached the disk leaves the page cache. Its pages serve the next writes, and nothing else is pushed out.
    """

    def __init__(self, path: str, truncate: bool = False) -> None:
        self._path = path
        self._unflushed = 0
        self._first: int | None = None  # from here on, writeback has been started
        self._open(os.O_TRUNC if truncate else 0)

    def _open(self, flags: int) -> None:
        flags |= os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW
        with writing(self._path):
            try:
                self._descriptor = os.open(self._path, flags, 0o666)
            except FileNotFoundError:
                os.makedirs(os.path.dirname(self._path), exist_ok=True)
                self._descriptor = os.open(self._path, flags, 0o666)

    def __enter__(self) -> "FileSink":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._descriptor >= 0:
            self._start_writeback(0, 0)
            descriptor, self._descriptor = self._descriptor, -1
            with writing(self._path):
                os.close(descriptor)

    pause = close

    def write(self, offset: int, data: bytes | memoryview) -> None:
        if self._descriptor < 0:
            self._open(0)
        rest = memoryview(data)
        with writing(self._path):
            while rest:
                if not (count := os.pwrite(self._descriptor, rest, offset)):
                    raise OSError(errno.EIO, "no byte was taken")
                rest, offset = rest[count:], offset + count
        self._unflushed += len(data)
        if self._unflushed >= _WRITEBACK_BYTES:
            start = max(offset - self._unflushed, 0)
            self._start_writeback(start, self._unflushed)
            self._unflushed = 0
            if self._first is not None and self._first < start:
                _uncache(self._descriptor, self._first, start - self._first)
            else:
                self._first = start

    def _start_writeback(self, offset: int, size: int) -> None:
        if hasattr(_libc, "sync_file_range"):
            _libc.sync_file_range(
                self._descriptor, ctypes.c_int64(offset), ctypes.c_int64(size), _SYNC_FILE_RANGE_WRITE
            )


def _uncache(descriptor: int, offset: int, size: int) -> None:
    """It is only advice, and spares every page that has yet to reach the disk."""
    if hasattr(os, "posix_fadvise"):
        with suppress(OSError):
            os.posix_fadvise(descriptor, offset, size, os.POSIX_FADV_DONTNEED)


def flush(path: str) -> None:
    """Wait until a file, or a folder's entries, are on the disk."""
    with writing(path):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
            _uncache(descriptor, 0, 0)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some file systems cannot flush a folder
                raise
        finally:
            os.close(descriptor)


def replace_text(path: str, text: str, temporary: str) -> None:
    """Replaces a small file, so that readers see the old text or the new."""
    try:
        with FileSink(temporary, truncate=True) as sink:
            sink.write(0, os.fsencode(text))
        flush(temporary)
        with writing(path):
            os.replace(temporary, path)
    except OutputError:
        with suppress(OSError):
            os.unlink(temporary)
        raise
    flush(os.path.dirname(path))


def exchange(first: str, second: str) -> bool:
    """Swap two paths in one step, if the file system can."""
    swap = getattr(_libc, "renameat2", None)
    return bool(
        swap and swap(_CURRENT_FOLDER, os.fsencode(first), _CURRENT_FOLDER, os.fsencode(second), _RENAME_EXCHANGE) == 0
    )
