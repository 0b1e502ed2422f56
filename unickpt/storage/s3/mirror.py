"""Put a job's saves into a bucket. Each node uploads its own files, hidden, and rank 0 then shows them all.

The nodes agree through the bucket alone, since the job's process group is busy training:

.unickpt-mirror/<token>/
    save           the save's record, and the ranks that upload
    rank-<N>       one rank's finished uploads. With all of these, any later job can show the save
"""

import json
import os
import re
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from typing import TypeVar

from unickpt.errors import OutputError, StorageError, UnickptError, listed
from unickpt.storage import stores
from unickpt.storage.objects.store import Denied
from unickpt.storage.s3 import client
from unickpt.storage.s3.client import call, list_entries, list_sizes, list_uploads, map_in_threads, read_whole
from unickpt.storage.s3.uploads import Upload, Uploads, abort, plan_of
from unickpt.storage.save_marks import MIRRORED, SAVING, MirroredSave, describe_saving

Result = TypeVar("Result")
PAUSES = (1.0, 4.0, 15.0)  # seconds between rounds of the client's own attempts
_PATIENCE = 1800  # seconds without a further node's finishing
_BUFFER_BYTES = 96 << 20
_WORK = ".unickpt-mirror"


def _retry(step: Callable[[], Result]) -> Result:
    for pause in PAUSES:
        try:
            return step()
        except Denied:
            raise
        except StorageError:
            time.sleep(pause)
    return step()


def _put(path: str, data: bytes) -> None:
    _retry(partial(client.upload, "put_object", path, data))


def _delete(paths: Iterable[str]) -> None:
    map_in_threads(lambda path: _retry(partial(call, "delete_object", path)), paths)


def _newest_first(records: dict[str, MirroredSave | None]) -> list[MirroredSave]:
    """Of the saves that were put there under their present names."""
    return sorted((save for name, save in records.items() if save and save.name == name), key=lambda save: -save.time)


class MirrorBucket:
    """The folder in a bucket that holds one run's saves. Its methods may run in any thread."""

    def __init__(self, url: str) -> None:
        self.url, self._work = url, f"{url}/{_WORK}"

    def require_writable(self) -> None:
        """So that wrong keys show before the first step, and not after the second save."""
        _put(path := f"{self._work}/probe", b"")
        _delete([path])

    def read_record(self, name: str) -> MirroredSave | None:
        found = read_whole(path := f"{self.url}/{name}/{MIRRORED}")
        return MirroredSave.from_json(found[1], path) if found else None

    def _read_records(self) -> dict[str, MirroredSave | None]:
        names = [name for name, entry in list_entries(self.url, deep=False) if entry is None and name != _WORK]
        return dict(zip(names, map_in_threads(self.read_record, names), strict=True))

    def list_records(self) -> list[MirroredSave]:
        return _newest_first(self._read_records())

    def send(self, token: str, rank: int, save: MirroredSave, ranks: list[int], folder: str, names: list[str]) -> None:
        """Uploads this rank's files from `folder`, and leaves them hidden."""
        _put(f"{self._work}/{token}/save", json.dumps({"ranks": ranks, "save": save.to_json().decode()}).encode())
        uploads, local = Uploads(f"{self.url}/{save.name}", token), stores.get_own_store(folder)
        part_bytes = stores.get_own_store(self.url).part_bytes(max(save.sizes.values()))

        def send_part(part: tuple[str, int]) -> None:
            name, start = part
            data = bytearray(min(part_bytes, save.sizes[name] - start))
            with closing(local.reader(1)) as files:
                files.read_into(f"{folder}/{name}", start, memoryview(data))
            _retry(partial(uploads.send, name, start, start // part_bytes + 1, data))

        stamps = {name: local.stat(f"{folder}/{name}") for name in names}
        map_in_threads(lambda name: _retry(partial(uploads.open, name)), names)
        parts = [(name, start) for name in names for start in range(0, save.sizes[name] or 1, part_bytes)]
        with ThreadPoolExecutor(max(_BUFFER_BYTES // part_bytes, 1)) as threads:
            list(threads.map(send_part, parts))
        if changed := [
            name
            for name in names
            if stamps[name] != local.stat(f"{folder}/{name}") or stamps[name][0] != save.sizes[name]
        ]:
            raise OutputError(
                f"{save.folder}/{save.name}: {listed(changed)} changed during the upload. Write nothing to a save's "
                "files once the trainer has finished it."
            )
        receipt = {name: [upload.id, list(upload.parts.items())] for name, upload in uploads.by_name.items()}
        _put(f"{self._work}/{token}/rank-{rank}", json.dumps(receipt).encode())

    def report_failure(self, token: str, rank: int, error: BaseException) -> None:
        """So that rank 0 does not wait."""
        with suppress(UnickptError):
            client.upload("put_object", f"{self._work}/{token}/failed-{rank}", str(error).encode(errors="replace"))

    def await_ranks(self, token: str, ranks: list[int], cancelled: threading.Event) -> None:
        waiting, deadline, pause = set(ranks), time.monotonic() + _PATIENCE, 0.02
        while True:
            names = _retry(partial(list_sizes, f"{self._work}/{token}"))
            for name in (name for name in names if name.startswith("failed-")):
                found = read_whole(f"{self._work}/{token}/{name}")
                raise StorageError(found[1].decode() if found else f"{self.url}: an upload failed on another node.")
            if done := {rank for rank in waiting if f"rank-{rank}" in names}:
                waiting, deadline = waiting - done, time.monotonic() + _PATIENCE
            if not waiting:
                return
            if cancelled.wait(pause := min(pause * 1.5, 2)) or time.monotonic() > deadline:
                raise StorageError(f"{self.url}: rank {listed(sorted(waiting))} did not finish uploading. See its log.")

    def show(self, token: str, save: MirroredSave, ranks: list[int], moves_pointer: bool = True) -> None:
        """Completes all uploads. Until the last, a marker keeps readers away. After a kill it can be repeated."""
        folder = f"{self.url}/{save.name}"
        present, old = _retry(partial(list_sizes, folder)), _retry(partial(self.read_record, save.name))
        foreign = sorted(present.keys() & save.sizes.keys() - set(old.sizes if old else ()))
        if foreign and SAVING not in present:
            raise OutputError(
                f"{folder}: holds {listed(foreign)}, which unickpt did not put there. Move that away, or give another "
                "folder in the bucket."
            )
        if old != save or SAVING in present:
            self._replace(token, save, ranks, old)
        if save.pointer and moves_pointer:
            _put(f"{self.url}/{save.pointer}", os.fsencode(save.name))
        self._forget(token)

    def _replace(self, token: str, save: MirroredSave, ranks: list[int], old: MirroredSave | None) -> None:
        uploads = Uploads(folder := f"{self.url}/{save.name}", token)
        receipts = map_in_threads(lambda rank: _retry(partial(read_whole, f"{self._work}/{token}/rank-{rank}")), ranks)
        for _, text in filter(None, receipts):
            uploads.by_name |= {name: Upload(id_, dict(parts)) for name, (id_, parts) in json.loads(text).items()}
        _put(f"{folder}/{SAVING}", describe_saving(is_first=old is None))
        done = map_in_threads(lambda name: _retry(partial(uploads.complete, name, True)), uploads.by_name)
        present = _retry(partial(list_sizes, folder))
        if not all(done) or any(present.get(name) != size for name, size in save.sizes.items()):
            raise OutputError(f"{folder}: another program aborted its uploads. Give each job a mirror of its own.")
        _delete(f"{folder}/{name}" for name in (old.sizes if old else ()) if name not in save.sizes)
        _put(f"{folder}/{MIRRORED}", save.to_json())
        _delete([f"{folder}/{SAVING}"])

    def _forget(self, token: str) -> None:
        _delete([f"{self._work}/{token}/save"])
        _delete(f"{self._work}/{token}/{name}" for name in _retry(partial(list_sizes, f"{self._work}/{token}")))

    def recover(self, discard_rest: bool) -> None:
        """Shows the saves that a killed job had uploaded whole. `discard_rest` aborts its other uploads."""
        names = list_sizes(self._work)
        for token in sorted({name.partition("/")[0] for name in names}):  # they begin with the time
            if found := read_whole(path := f"{self._work}/{token}/save"):
                plan = json.loads(found[1])
                save = MirroredSave.from_json(plan["save"], path)
                newer = [each.name for each in self.list_records() if each.time > save.time]
                if save.name not in newer and all(f"{token}/rank-{rank}" in names for rank in plan["ranks"]):
                    with suppress(OutputError):  # the bucket has expired the uploads
                        self.show(token, save, plan["ranks"], moves_pointer=not newer)
                if discard_rest:
                    paths = {f"{self.url}/{save.name}/{name}" for name in save.sizes}
                    left = [upload for upload in list_uploads(f"{self.url}/{save.name}") if upload[0] in paths]
                    map_in_threads(lambda upload: abort(*upload), left)
            if discard_rest:
                self._forget(token)

    def prune(self, newest: MirroredSave, keep: int) -> None:
        """Removes the saves of its series that have `keep` whole ones after them."""
        series, whole = re.sub("[0-9]+", "0", newest.name), 0
        records = {
            name: save for name, save in _retry(self._read_records).items() if re.sub("[0-9]+", "0", name) == series
        }
        for name in (name for name, save in records.items() if save is None):
            if [*_retry(partial(list_sizes, f"{self.url}/{name}"))] == [SAVING]:  # its removal was killed at the end
                _delete([f"{self.url}/{name}/{SAVING}"])
        for save in _newest_first(records):
            present = _retry(partial(list_sizes, folder := f"{self.url}/{save.name}"))
            if whole < keep:
                whole += SAVING not in present and save.sizes.items() <= present.items()
            elif save.name not in (newest.best, self._read_pointer()):
                _put(f"{folder}/{SAVING}", describe_saving(is_first=False))
                paths = [f"{folder}/{name}" for name in save.sizes if name in present]
                heads = map_in_threads(lambda path: _retry(partial(call, "head_object", path, client.ABSENT)), paths)
                _delete(path for path, head in zip(paths, heads, strict=True) if plan_of(head))
                _delete([f"{folder}/{MIRRORED}"])
                _delete([f"{folder}/{SAVING}"])

    def _read_pointer(self) -> str | None:
        found = _retry(partial(read_whole, f"{self.url}/latest"))
        return os.fsdecode(found[1]).strip() if found else None
