"""Stages an output in a hidden folder beside its destination."""

import os
import shutil
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from unickpt.errors import DamagedCheckpointError, OutputError, StorageFailure
from unickpt.storage.local import sink
from unickpt.storage.local.reading import reading, scan, stamp_of
from unickpt.storage.local.sink import FileSink
from unickpt.storage.local.staging_folder import StagingFolder, await_token
from unickpt.storage.store import PartName, Sink, Staging, Stamp

_JOURNAL = "journal."
_OWNERSHIP_SECONDS = 0.02  # a rival takes longer than this to write a file of its own


class LocalStaging(Staging):
    """Decides what of the staging folder a failed run leaves for the next."""

    def __init__(self, destination: str, single_file: str | None, companions: Sequence[str]) -> None:
        self._destination = destination
        beside = {name: os.path.join(os.path.dirname(destination), name) for name in companions}
        self._area = StagingFolder(destination, single_file, beside)
        self._has_begun = False
        self._must_stay = False
        self._next_look = 0.0

    def path_of(self, name: str) -> str:
        return os.path.join(self._area.new, name)

    def begin(self, digest: str, check_destination: Callable[[], object]) -> bool:
        area = self._area
        if not os.path.lexists(area.folder):
            check_destination()
        area.acquire()
        if area.was_committed(digest):
            return False
        self._must_stay = area.has_unfinished_work()  # a run that merely lacks --force must not discard it
        check_destination()
        self._has_begun, self._must_stay = self._must_stay, False
        area.prepare(digest)
        return True

    def free_bytes(self, rewritten: Iterable[str]) -> int | None:
        usage = shutil.disk_usage(self._area.new)
        freed = sum(stamp[0] for stamp in map(self._stamp, rewritten) if stamp)
        return usage.free + freed if usage.total else None  # some network file systems report no sizes at all

    def join(self, worker: int) -> None:
        self._has_begun = True
        if worker and not await_token(self._area.folder, self._area.token):
            raise OutputError(
                f"{self._destination}: worker {worker} does not see what worker 0 wrote beside it. Choose an output "
                "on a file system that all nodes share."
            )

    def require_ownership(self) -> None:
        self._area.require_ownership()

    def part(self, name: str, start: int, stop: int, is_whole_file: bool) -> Sink:
        if time.monotonic() >= self._next_look:  # after a stall, the file may be a rival's
            self.require_ownership()
            self._next_look = time.monotonic() + _OWNERSHIP_SECONDS
        return FileSink(self.path_of(name), truncate=is_whole_file)

    def flush(self, name: str) -> None:
        sink.flush(self.path_of(name))

    def _stamp(self, name: str) -> Stamp | None:
        return stamp_of(path) if os.path.lexists(path := self.path_of(name)) else None

    def receipt(self, part: PartName) -> Any:
        return self._stamp(part[0])

    def adopt(self, receipts: Sequence[tuple[PartName, Any]]) -> list[bool]:
        return [
            (now := self._stamp(name)) is not None and (list(now) == then if is_whole_file else now[0] >= then[0])
            for (name, _, _, is_whole_file), then in receipts
        ]

    def write_journal(self, name: str, offset: int, data: bytes) -> None:
        with FileSink(os.path.join(self._area.folder, _JOURNAL + name)) as file:
            file.write(offset, data)

    def read_journals(self) -> Iterator[Iterable[bytes]]:
        folder = self._area.folder
        return (_lines(os.path.join(folder, name)) for name in scan(folder).files if name.startswith(_JOURNAL))

    def discard_journals(self) -> None:
        with sink.writing(folder := self._area.folder):
            for name in scan(folder).files:
                if name.startswith(_JOURNAL):
                    os.unlink(os.path.join(folder, name))

    def commit(self, replace: bool) -> None:
        self._area.commit(replace)

    def point(self, pointers: Mapping[str, str]) -> None:
        self._must_stay = True
        parent, name = os.path.split(self._destination)
        for pointer, text in pointers.items():
            real = os.path.realpath(os.path.join(parent, pointer))  # a link stays one
            temporary = os.path.join(self._area.folder, "pointer")
            if os.path.dirname(real) != os.path.dirname(self._area.folder):  # it may be on another file system
                temporary = os.path.join(os.path.dirname(real), f".{pointer}.{name[:100]}.tmp")
            sink.replace_text(real, text, temporary)

    def close(self, error: BaseException | None) -> None:
        try:
            if error is None or not (self._must_stay or self._is_worth_keeping(error)):
                self._area.remove()
        finally:
            self._area.release()

    def _is_worth_keeping(self, error: BaseException) -> bool:
        """Work on a damaged source is useless, and work on a full disk is in the way."""
        if isinstance(error, StorageFailure):
            return self._has_begun and self._area.can_be_continued
        return not isinstance(error, (DamagedCheckpointError, OutputError))


def _lines(path: str) -> Iterator[bytes]:
    with reading(path), open(path, "rb") as file:
        yield from file
