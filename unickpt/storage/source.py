"""Reads files and folders, in whichever store they lie."""

import errno
import hashlib
import io
import json
import os
import re
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO, cast

from zlib_ng import zlib_ng

from unickpt.core import limits
from unickpt.core.records import Span
from unickpt.errors import DamagedCheckpointError, UsageError, changed_error
from unickpt.storage import stores
from unickpt.storage.local.reading import reading
from unickpt.storage.store import Listing, Range, RangeReader, Stamp, Store
from unickpt.storage.stores import get_store

PathLike = str | os.PathLike[str]
_CHUNK_BYTES = 4 << 20


def absolute(path: PathLike, follow_links: bool = False) -> str:
    """A path that a user gave, as its store spells it."""
    if "\0" in (path := os.fspath(path)):
        raise UsageError(f"The path {path!r} contains a null character.")
    if (typo := re.match(rf"({'|'.join(stores.STORES)})(//|:(?=[^/]))", path)) and not exists(path):
        raise UsageError(f"{typo[0]}...: looks like a mistyped URL. Give {typo[1]}://..., or put ./ before it.")
    return get_store(path).resolve(path, follow_links)


def list_folder(path: str) -> Listing:
    return get_store(path).list(path.rstrip("/") or path)


def is_folder(path: str) -> bool:
    return get_store(path).is_folder(path.rstrip("/") or path)


def may_list(path: str) -> bool:
    return get_store(path).may_list(path)


def exists(path: str) -> bool:
    return get_store(path).exists(path)


def is_denied(path: str) -> bool:
    """Whether a file that seemed absent, beside the path that the user gave, may be there after all."""
    return get_store(path).is_denied(path)


def list_contents(folder: str) -> Listing:
    """Without the folders in it that are empty."""
    files, folders = list_folder(folder)
    return Listing(files, [name for name in folders if any(list_folder(os.path.join(folder, name)))])


def require_searchable(folder: str, depth: int) -> None:
    """Raises if a checkpoint could hide under a folder, in one that cannot be listed."""
    if not depth or not is_folder(folder):
        return
    get_store(folder).require_way_to(folder)
    for name in list_folder(folder).folders:
        if not name.startswith(".") and name != "lost+found":
            require_searchable(os.path.join(folder, name), depth - 1)


def stamp(path: str) -> Stamp:
    return get_store(path).stat(path)


def modified(path: str) -> float | None:
    return get_store(path).modified(path)


def list_stamps(folder: str) -> dict[str, Stamp]:
    """The stamps of a folder's files, from before any is opened. What cannot be read is left for its reader to name."""
    stamps = {}
    get_store(folder).expect_folder(folder)
    with suppress(DamagedCheckpointError):
        for path in [os.path.join(folder, name) for name in list_folder(folder).files]:
            with suppress(DamagedCheckpointError):
                stamps[path] = stamp(path)
    return stamps


def read_tail(path: str, size: int) -> bytes:
    with open_binary(path) as file:
        file.seek(max(file.seek(0, os.SEEK_END) - size, 0))
        return file.read(size)


def require_unchanged(stamps: Mapping[str, Stamp]) -> None:
    stores.forget()
    require_as_known(stamps)


def require_as_known(stamps: Mapping[str, Stamp]) -> None:
    """As `require_unchanged`, by what the stores remember. An object store reads just the version that it does."""
    for path, earlier in stamps.items():
        if stamp(path) != earlier:
            raise changed_error(path)


def expect_reads(path: str, ranges: Iterable[Range]) -> None:
    get_store(path).expect_reads(path, ranges)


def list_other_copies(path: str) -> list[str]:
    """Paths that read the other disks' files of this name, where they differ from it."""
    gathering = stores.get_access().gathering
    return gathering.other_copies(path) if gathering and gathering.covers(path) else []


def stays_inside(relative: str) -> bool:
    """Whether a name that a checkpoint supplies, joined to a folder, leads to something inside that folder."""
    return "\0" not in relative and all(part not in ("", ".", "..") for part in relative.split("/"))


@contextmanager
def open_binary(path: str, start: int = 0, size: int | None = None) -> Iterator[BinaryIO]:
    """A file, or a range of it. Unbuffered, so that reading a header does not read the tensor behind it."""
    files = get_store(path).reader(1)
    try:
        with reading(path):
            yield cast(BinaryIO, Window(files, path, start, files.size_of(path) - start if size is None else size))
    finally:
        files.close()
    if (opened := stores.get_access().opened) is not None:
        opened.setdefault(path, b"")


def compute_crc(path: str, start: int = 0, size: int | None = None) -> int:
    """The CRC-32 of a file, or of a range of it."""
    crc = 0
    with open_binary(path, start, size) as file:
        left = file.seek(0, os.SEEK_END)
        file.seek(0)
        while chunk := file.read(min(left, _CHUNK_BYTES)):
            crc, left = zlib_ng.crc32(chunk, crc), left - len(chunk)
    return crc


def read_json(path: str) -> Any:
    """Raises ValueError or RecursionError unless it is JSON."""
    return json.loads(read_text(path))


def read_text(path: str, limit: int = limits.TEXT_BYTES) -> str:
    """A file's text, also with the byte order marks that Windows editors write."""
    limits.check(path, "its size", stamp(path)[0], limit)
    with open_binary(path) as file:
        data = file.read()
    if (opened := stores.get_access().opened) is not None:
        opened[path] = hashlib.sha256(data).digest()
    encoding = json.detect_encoding(data)  # in UTF-8, a pointer may name a folder whose name is in another encoding
    return data.decode(encoding, "surrogateescape" if encoding.startswith("utf-8") else "replace")


class OpenFiles:
    """Reads ranges for one thread, from any store, and counts what it reads."""

    def __init__(self, capacity: int = 32) -> None:
        self._capacity = capacity
        self._readers: dict[Store, RangeReader] = {}
        self._expected: dict[str, list[Range]] = {}
        self.bytes_read = 0
        self.paths: set[str] = set()

    def expect(self, spans: Iterable[Span]) -> None:
        """A hint: the next reads are of these, so a far store may ask for each at once."""
        self._expected = {}
        spans = (span for span in spans if span.record.data is None)
        for path, start, size in sorted(
            (span.record.path, span.record.offset + span.start, span.size) for span in spans
        ):
            ranges, stop = self._expected.setdefault(path, []), start + size
            if ranges and start <= ranges[-1][1]:
                start, stop = ranges[-1][0], max(ranges.pop()[1], stop)
            ranges.append((start, stop))

    def read_into(self, path: str, offset: int, out: memoryview) -> None:
        if out:
            if (store := get_store(path)) not in self._readers:
                self._readers[store] = store.reader(self._capacity)
            ranges = self._expected.get(path)
            at = bisect_left(ranges, (offset + 1,)) if ranges else 0
            self._readers[store].read_into(path, offset, out, ranges[at - 1][1] if ranges and at else 0)
            self.bytes_read += len(out)
            self.paths.add(path)

    def read_rows(self, path: str, starts: range, width: int, out: memoryview) -> None:
        """`width` bytes from each start on, end to end. There are thousands, so it does little for each."""
        self.read_into(path, starts[0], out[:width])
        read = self._readers[get_store(path)].read_into
        for at, start in zip(range(width, len(starts) * width, width), starts[1:], strict=True):
            read(path, start, out[at : at + width])
        self.bytes_read += (len(starts) - 1) * width

    def close(self) -> None:
        for reader in self._readers.values():
            reader.close()


class Window(io.RawIOBase):
    """A range of a file, as a file. Only its end makes a read short."""

    def __init__(self, files: RangeReader, path: str, start: int, size: int) -> None:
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
