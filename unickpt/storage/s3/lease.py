"""A small object that names the one run that may write a destination. Every change of it is conditional."""

import json
import logging
import threading
import time
import uuid
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any, NamedTuple

from unickpt.errors import StorageError
from unickpt.storage.objects.reading import PAUSES
from unickpt.storage.s3.client import ABSENT, UNKNOWN, UNMET, call, get_error_code, read_whole, upload

BEAT_SECONDS = 2.0
SILENT_BEATS = 4  # after these its holder counts as dead. If it is not, its next change fails, and it stops


class _Found(NamedTuple):
    facts: dict[str, Any]
    etag: str
    age: float  # in seconds, by the server's clock


class Lease:
    """Its holder rewrites it every few seconds. `facts` go along, for the run that comes after a kill.

    Where a server has no conditional writes, it is read before each change, and once more a beat after it was taken.
    """

    def __init__(self, path: str) -> None:
        self._path, self._run, self._etag, self._changes = path, uuid.uuid4().hex, "", 0
        self._lock, self._ending = threading.Lock(), threading.Event()
        self.facts: dict[str, Any] = {}
        self.is_held = False
        self._has_conditions, self._quotes_etags = True, True

    def read(self) -> _Found | None:
        if (found := read_whole(self._path)) is None:
            return None
        answer, data = found
        now = answer["ResponseMetadata"]["HTTPHeaders"].get("date")
        age = (parsedate_to_datetime(now) - answer["LastModified"]).total_seconds() - 1 if now else 0
        with suppress(ValueError, TypeError):
            return _Found(dict(json.loads(data)), answer["ETag"], max(age, 0))
        return _Found({}, answer["ETag"], 0)

    def acquire(self, found: _Found | None) -> bool:
        """Takes it as it was `found`, with its facts. False if another run is alive, or was quicker."""
        deadline = time.monotonic() + BEAT_SECONDS * SILENT_BEATS - (found.age if found else 0)
        while found and found.facts.get("run") and time.monotonic() < deadline:
            time.sleep(BEAT_SECONDS / 8)
            earlier, found = found, self.read()
            if found and found.facts.get("run") and found.etag != earlier.etag:
                return False
        self.facts, self._etag = (found.facts, found.etag) if found else ({}, "")
        self.is_held = True
        if self.note(run=self._run) and self._is_alone():
            threading.Thread(target=self._beat, daemon=True).start()
        return self.is_held

    def _is_alone(self) -> bool:
        """Tries whether the server heeds conditions. If not, the last of the runs that began together stays."""
        if self._has_conditions:
            answer = upload("put_object", self._path, self._text(), (*UNMET, *UNKNOWN), IfNoneMatch="*")
            if get_error_code(answer) in UNMET:
                return True
            self._has_conditions, self._etag = False, answer.get("ETag", self._etag)
        logging.getLogger("unickpt").warning(
            "%s: this server ignores the conditions of a write, or has none. unickpt reads its lease back instead, "
            "which is slower to notice a second conversion into the same output.",
            self._path,
        )
        time.sleep(BEAT_SECONDS)
        return self.note()

    def _text(self) -> bytes:
        return json.dumps(self.facts | {"change": self._changes}).encode()

    def note(self, **facts: Any) -> bool:
        """Adds these facts. False if the lease is no longer ours."""
        with self._lock:
            self.facts, self._changes = self.facts | facts, self._changes + 1
            for pause in PAUSES:
                if not self._has_conditions:
                    self._look()
                if not self.is_held or self._put():
                    return self.is_held
                time.sleep(pause)
        raise StorageError(
            f"{self._path}: the server refuses every conditional write to it, though no other run has changed it. "
            "Check the server's settings and any proxy, or write to a disk."
        )

    def _put(self) -> bool:
        """One attempt. After a failure, the next differs by what was learnt."""
        etag = self._etag if self._quotes_etags else self._etag.strip('"')
        condition = ({"IfMatch": etag} if etag else {"IfNoneMatch": "*"}) if self._has_conditions else {}
        answer = upload("put_object", self._path, self._text(), (*UNMET, *ABSENT, *UNKNOWN), **condition)
        if not get_error_code(answer):
            self._etag = answer["ETag"]
            return True
        if get_error_code(answer) in UNKNOWN:
            self._has_conditions = False
        elif self._look():  # the condition was true. Ceph takes it only without quotes
            self._quotes_etags = not self._quotes_etags
        return False

    def _look(self) -> bool:
        """Whether it is as we last saw it. A request that is sent again can fail against its own first try."""
        found = self.read()
        if (found.etag if found else "").strip('"') == self._etag.strip('"'):
            return True
        if found and found.facts.get("run") == self._run:
            self._etag = found.etag
        else:
            self.is_held = False
        return False

    def _beat(self) -> None:
        while not self._ending.wait(BEAT_SECONDS):
            with suppress(StorageError):  # the work itself reports a store that stays away
                self.note()

    def release(self, keep: bool) -> None:
        """With `keep` the facts stay, and the next run need not wait."""
        self._ending.set()
        try:
            if self.note(run="" if keep else self._run) and not keep:
                with self._lock:
                    self.is_held = False
                    call("delete_object", self._path)
        finally:
            self.is_held = False

    def stop(self) -> None:
        self._ending.set()
