"""Reads ranges of objects: small ones through a cache, and large ones as streams that outlast cuts."""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import NamedTuple, Protocol

from unickpt.errors import RESTORE, DamagedCheckpointError, StorageError
from unickpt.storage.store import Range

_BLOCK_BYTES = 16 << 10
_SMALL_BYTES = 64 << 10  # a read up to this size is cached; and a gap up to it costs less than a request
_CACHE_BYTES = 32 << 20
_LONGEST_RUN = (2 << 20) // _BLOCK_BYTES
_SKIPPED_BYTES = 1 << 20  # of an open stream, which is quicker than a new request
_STREAMS = 16  # a thread may read the TP ranks' files in turn
_AT_ONCE = 32
PAUSES = (0.0, 0.1, 0.2, 0.5, 1.0, 2.0, 4.0, 8.0)  # seconds, between attempts that made no progress


class Entry(NamedTuple):
    """An object."""

    size: int
    version: str
    modified: float | None = None


class Body(Protocol):
    """An answer's bytes. Where the connection is cut, it just ends."""

    def readinto(self, out: memoryview, /) -> int: ...
    def close(self) -> None: ...


Fetch = Callable[[str, Entry, int, int], Body]


class _Stream:
    """A range, from front to back."""

    def __init__(self, fetch: Fetch, path: str, entry: Entry, start: int, stop: int) -> None:
        self._fetch, self._entry = fetch, entry
        self.path, self.position, self.stop = path, start, stop
        self._body: Body | None = None

    def read_into(self, out: memoryview) -> None:
        pauses = iter(PAUSES)
        while out:
            self._body = self._body or self._fetch(self.path, self._entry, self.position, self.stop)
            if count := self._body.readinto(out):
                out, self.position, pauses = out[count:], self.position + count, iter(PAUSES)
                continue
            self.close()
            if (pause := next(pauses, None)) is None:
                raise StorageError(
                    f"{self.path}: its download breaks off at byte {self.position:,}. Check the network."
                )
            time.sleep(pause)

    def close(self) -> None:
        if self._body:
            self._body.close()
        self._body = None


class BlockCache:
    """The blocks that were last used, for all threads. Headers take hundreds of tiny reads."""

    def __init__(self, fetch: Fetch) -> None:
        self._fetch = fetch
        self._blocks: OrderedDict[tuple[str, Entry, int], bytes] = OrderedDict()
        self._lock = threading.Lock()

    def clear(self) -> None:
        with self._lock:
            self._blocks.clear()

    def fill(self, path: str, entry: Entry, ranges: Iterable[Range]) -> None:
        """Fetches what it lacks of these, all at once."""
        wanted = {number for start, stop in ranges for number in _numbers(max(start, 0), min(stop, entry.size))}
        runs: list[range] = []
        for number in sorted(number for number in wanted if (path, entry, number) not in self._blocks):
            is_near = runs and (number - runs[-1].stop) * _BLOCK_BYTES <= _SMALL_BYTES and len(runs[-1]) < _LONGEST_RUN
            runs.append(range(runs.pop().start if is_near else number, number + 1))
        with ThreadPoolExecutor(_AT_ONCE) as threads:
            list(threads.map(lambda run: len(self._load(path, entry, run)), runs))

    def read_into(self, path: str, entry: Entry, offset: int, out: memoryview) -> None:
        numbers = _numbers(offset, offset + len(out))
        with self._lock:
            blocks = [self._blocks[key] for number in numbers if (key := (path, entry, number)) in self._blocks]
            for number in numbers[: len(blocks)] if len(blocks) == len(numbers) else ():
                self._blocks.move_to_end((path, entry, number))
        if len(blocks) < len(numbers):
            run = _numbers(offset, min(offset + _SMALL_BYTES, entry.size))
            blocks = self._load(path, entry, run)[: len(numbers)]
        out[:] = memoryview(b"".join(blocks))[offset % _BLOCK_BYTES :][: len(out)]

    def _load(self, path: str, entry: Entry, run: range) -> list[bytes]:
        start, stop = run.start * _BLOCK_BYTES, min(run.stop * _BLOCK_BYTES, entry.size)
        with closing(_Stream(self._fetch, path, entry, start, stop)) as stream:
            stream.read_into(data := memoryview(bytearray(stop - start)))
        blocks = [bytes(data[at : at + _BLOCK_BYTES]) for at in range(0, len(data), _BLOCK_BYTES)]
        with self._lock:
            self._blocks.update(((path, entry, number), block) for number, block in zip(run, blocks, strict=True))
            while len(self._blocks) * _BLOCK_BYTES > _CACHE_BYTES:
                self._blocks.popitem(last=False)
        return blocks


def _numbers(start: int, stop: int) -> range:
    return range(start // _BLOCK_BYTES, -(-stop // _BLOCK_BYTES) if start < stop else 0)


class ObjectReader:
    """A `RangeReader`. It asks for all that is expected in one request, and takes the answer as it is needed."""

    def __init__(self, entry_of: Callable[[str], Entry], fetch: Fetch, blocks: BlockCache) -> None:
        self._entry_of, self._fetch, self._blocks = entry_of, fetch, blocks
        self._streams: list[_Stream] = []

    def size_of(self, path: str) -> int:
        return self._entry_of(path).size

    def read_into(self, path: str, offset: int, out: memoryview, until: int = 0) -> None:
        if not out:
            return
        if not (stream := self._take(path, offset, stop := offset + len(out))):
            if stop > (entry := self._entry_of(path)).size:
                raise DamagedCheckpointError(f"{path}: became shorter while it was being read. {RESTORE}")
            if (stop := min(max(stop, until), entry.size)) - offset <= _SMALL_BYTES:
                self._blocks.read_into(path, entry, offset, out)
                return
            stream = _Stream(self._fetch, path, entry, offset, stop)
        self._streams.append(stream)
        stream.read_into(memoryview(bytearray(offset - stream.position)))
        stream.read_into(out)
        if stream.position == stream.stop or len(self._streams) > _STREAMS:
            self._streams.pop(-1 if stream.position == stream.stop else 0).close()

    def _take(self, path: str, start: int, stop: int) -> _Stream | None:
        for stream in self._streams:
            if stream.path == path and 0 <= start - stream.position <= _SKIPPED_BYTES and stop <= stream.stop:
                self._streams.remove(stream)
                return stream
        return None

    def close(self) -> None:
        while self._streams:
            self._streams.pop().close()
