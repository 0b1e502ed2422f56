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
from unickpt.storage.s3.client import ABSENT, UNMET, call, code_of, read_whole

BEAT_SECONDS = 2.0
SILENT_BEATS = 4  # after these its holder counts as dead. If it is not, its next change fails, and it stops


class _Found(NamedTuple):
    facts: dict[str, Any]
    etag: str
    age: float  # in seconds, by the server's clock


class Lease:
    """Its holder rewrites it every few seconds. `facts` go along, for the run that comes after a kill."""

    def __init__(self, path: str) -> None:
        self._path, self._run, self._etag, self._changes = path, uuid.uuid4().hex, "", 0
        self._lock, self._ending = threading.Lock(), threading.Event()
        self.facts: dict[str, Any] = {}
        self.is_held = False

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
        if self.note(run=self._run):
            self._warn_unless_conditions_hold()
            threading.Thread(target=self._beat, daemon=True).start()
        return self.is_held

    def _warn_unless_conditions_hold(self) -> None:
        with self._lock:
            answer = call("put_object", self._path, UNMET, Body=self._text(), IfNoneMatch="*")
        if not code_of(answer):
            self._etag = answer["ETag"]
            logging.getLogger("unickpt").warning(
                "%s: this server ignores the conditions of a write, so nothing keeps two conversions into one output "
                "apart. Run only one.",
                self._path,
            )

    def _text(self) -> bytes:
        return json.dumps(self.facts | {"change": self._changes}).encode()

    def note(self, **facts: Any) -> bool:
        """Adds these facts. False if the lease is no longer ours."""
        with self._lock:
            self.facts, self._changes = self.facts | facts, self._changes + 1
            while self.is_held:
                condition = {"IfMatch": self._etag} if self._etag else {"IfNoneMatch": "*"}
                answer = call("put_object", self._path, (*UNMET, *ABSENT), Body=self._text(), **condition)
                if not code_of(answer):
                    self._etag = answer["ETag"]
                    break
                # A request that is sent again can fail against its own first try.
                found = self.read()
                if found and found.facts.get("run") == self._run:
                    self._etag = found.etag
                else:
                    self.is_held = False
            return self.is_held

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
