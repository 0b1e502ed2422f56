"""Stages an output as uploads that are not yet completed, so that it is hidden and an old output stays meanwhile.

.<name>.unickpt-partial/
    lease                 who writes, under which digest, and whether the files have begun to appear
    <digest>.journal.*    the finished parts
    <digest>.uploads      all uploads with their parts, written before the first is completed
"""

import json
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from unickpt.errors import DamagedCheckpointError, OutputError, StorageError, StorageFailure, busy_error
from unickpt.storage import stores
from unickpt.storage.s3 import client
from unickpt.storage.s3.client import call, list_sizes, list_uploads, map_in_threads, read_whole
from unickpt.storage.s3.lease import Lease
from unickpt.storage.s3.uploads import PartSink, Upload, Uploads, abort
from unickpt.storage.store import UNFINISHED, PartName, Sink, Staging

_LEASE = "lease"
_WHY_UNFINISHED = b"unickpt has not finished writing this folder. Run the same command again.\n"
_put = partial(client.upload, "put_object")


class S3Staging(Staging):
    """Only worker 0 has the lease."""

    def __init__(self, destination: str, single_file: str | None, companions: Sequence[str], part_bytes: int) -> None:
        parent, name = os.path.split(destination)
        self._destination, self._single_file, self._companions = destination, single_file, companions
        self._part_bytes, self._work = part_bytes, f"{parent}/.{name}.unickpt-partial"
        self._lease = Lease(f"{self._work}/{_LEASE}")
        self._uploads = Uploads(parent if single_file else destination, "")
        self._digest, self._paths = "", set[str]()
        self._follows_another = False
        self._must_stay = False

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key not in ("_lease", "_paths")}

    def begin(self, digest: str, check_destination: Callable[[], object]) -> bool:
        self._digest, self._uploads = digest, Uploads(self._uploads.folder, digest)
        if (found := self._lease.read()) is None:
            check_destination()
        if not self._lease.acquire(found):
            raise busy_error(self._destination)
        self._follows_another = self._must_stay = found is not None  # a run that merely lacks --force must leave it
        if self._lease.facts.get("showing") == digest and self._finish_earlier_commit():
            return False
        stores.forget()
        check_destination()
        self._must_stay = False
        self._note(showing=None)
        if self._follows_another:
            self._remove_work(lambda name: not name.startswith(digest))
        return True

    def _note(self, **facts: Any) -> None:
        self._lease.note(**facts)
        self.require_ownership()

    def require_ownership(self) -> None:
        if not self._lease.is_held:
            raise busy_error(self._destination)

    def prepare(self, names: Sequence[str], divided: Sequence[str]) -> None:
        self._paths = set(map(self._uploads.path_of, names))
        map_in_threads(self._uploads.open, divided)
        if self._follows_another:
            self._abort_uploads(keep={upload.id for upload in self._uploads.by_name.values()})

    def _number_of(self, start: int) -> int:
        return start // self._part_bytes + 1

    def part(self, name: str, start: int, stop: int, is_whole_file: bool) -> Sink:
        return PartSink(start, stop, partial(self._uploads.send, name, start, self._number_of(start)))

    def receipt(self, part: PartName) -> Any:
        return self._uploads.receipt(part)

    def adopt(self, receipts: Sequence[tuple[PartName, Any]]) -> list[bool]:
        return self._uploads.adopt(receipts, self._number_of)

    def report(self) -> dict[str, Upload]:
        return self._uploads.by_name

    def learn(self, report: dict[str, Upload]) -> None:
        for name, upload in report.items():
            self._uploads.by_name.setdefault(name, upload).parts |= upload.parts

    def write_journal(self, name: str, offset: int, data: bytes) -> None:
        _put(f"{self._work}/{self._digest}.journal.{name}.{offset:015}", data)

    def read_journals(self) -> Iterator[Iterable[bytes]]:
        names = list_sizes(self._work) if self._follows_another else ()
        paths = sorted(f"{self._work}/{name}" for name in names if name.startswith(f"{self._digest}.journal."))
        journals: dict[str, bytearray] = defaultdict(bytearray)
        for path, found in zip(paths, map_in_threads(read_whole, paths), strict=True):
            name, _, offset = path.rpartition(".")
            if found and int(offset) == len(journals[name]):
                journals[name] += found[1]
        return (bytes(text).splitlines() for text in journals.values())

    def discard_journals(self) -> None:
        self._remove_work(lambda name: True)

    def commit(self, replace: bool) -> None:
        """The old files go before the first new one comes, and a marker keeps readers away in between."""
        listed = {name: [upload.id, list(upload.parts.items())] for name, upload in self._uploads.by_name.items()}
        _put(f"{self._work}/{self._digest}.uploads", json.dumps(listed).encode())
        self._note()
        self._must_stay = True
        if not self._single_file:
            _put(self._uploads.path_of(UNFINISHED), _WHY_UNFINISHED)
            map_in_threads(self._delete, list_sizes(self._destination).keys() - {UNFINISHED} if replace else ())
        elif replace and self._companions:
            for name in (self._single_file, *self._companions):
                self._delete(name)
        self._note(showing=self._digest)
        if not self._show(may_replace=replace):
            self.require_ownership()
            raise OutputError(
                f"{self._destination}: another program wrote there meanwhile, or aborted the uploads. Run the same "
                "command again."
            )

    def _delete(self, name: str) -> None:
        self.require_ownership()
        call("delete_object", self._uploads.path_of(name))

    def _show(self, may_replace: bool) -> bool:
        """A single file comes after its companions, so that it is never beside another run's."""
        complete, uploads = partial(self._uploads.complete, may_replace=may_replace), self._uploads.by_name
        if not all(map_in_threads(complete, uploads.keys() - {self._single_file or ""})):
            return False
        if self._single_file:
            return complete(self._single_file)
        if is_whole := self._are_all_in(list_sizes(self._destination)):
            self._delete(UNFINISHED)
        return is_whole

    def _are_all_in(self, sizes: dict[str, int]) -> bool:
        return all(sizes.get(name) == upload.size for name, upload in self._uploads.by_name.items())

    def _finish_earlier_commit(self) -> bool:
        if found := read_whole(f"{self._work}/{self._digest}.uploads"):
            for name, (upload_id, parts) in json.loads(found[1]).items():
                self._uploads.by_name[name] = Upload(upload_id, dict(parts))
        if found and not self._single_file and UNFINISHED not in (present := list_sizes(self._destination)):
            if self._are_all_in(present):  # else somebody has removed the rest
                return True
        elif found and self._show(may_replace=False):
            return True
        self._uploads.by_name.clear()
        return False

    def point(self, pointers: Mapping[str, str]) -> None:
        self._note()
        for name, text in pointers.items():
            _put(f"{os.path.dirname(self._destination)}/{name}", os.fsencode(text))

    def _abort_uploads(self, keep: set[str]) -> None:
        """Also those that no journal knows. Parts are billed until their upload is aborted."""
        names = [self._single_file, *self._companions] if self._single_file else []
        is_all_ours = self._follows_another and not self._single_file  # whose files we do not know
        known = {*self._paths, *map(self._uploads.path_of, [*names, *self._uploads.by_name])}
        found = {upload for upload in list_uploads(self._uploads.folder) if is_all_ours or upload[0] in known}
        found |= {(self._uploads.path_of(name), upload.id) for name, upload in self._uploads.by_name.items()}
        map_in_threads(lambda upload: abort(*upload), [upload for upload in found if upload[1] not in keep])

    def _remove_work(self, is_meant: Callable[[str], bool]) -> None:
        paths = [f"{self._work}/{name}" for name in list_sizes(self._work) if name != _LEASE and is_meant(name)]
        map_in_threads(partial(call, "delete_object"), paths)

    def close(self, error: BaseException | None) -> None:
        is_hopeless = isinstance(error, (DamagedCheckpointError, OutputError)) and not isinstance(error, StorageFailure)
        keep = error is not None and (self._must_stay or not is_hopeless)
        try:
            with suppress(StorageError):  # the next run clears up
                if self._lease.note():
                    if not keep:
                        self._abort_uploads(set() if error else {each.id for each in self._uploads.by_name.values()})
                        self._remove_work(lambda name: True)
                    self._lease.release(keep)
                elif self._uploads.by_name and self._lease.read() is None:  # whoever took over has left already
                    map_in_threads(
                        lambda item: abort(self._uploads.path_of(item[0]), item[1].id), self._uploads.by_name.items()
                    )
                    self._remove_work(lambda name: name.startswith(self._digest))
        finally:
            self._lease.stop()
            stores.forget()
