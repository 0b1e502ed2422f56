"""Lists and reads buckets."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from unickpt.errors import OutputError, StorageError, UsageError, changed_error, missing_error
from unickpt.storage.objects.reading import Body, Entry
from unickpt.storage.objects.store import Denied, ObjectStore
from unickpt.storage.s3 import client
from unickpt.storage.s3.client import ABSENT, UNMET, call, get_error_code, get_version, list_entries, split
from unickpt.storage.s3.staging import S3Staging
from unickpt.storage.s3.uploads import plan_of
from unickpt.storage.store import FileStatus, Staging

_SMALLEST_PART = 8 << 20
_MOST_PARTS = 10_000
_PIECE_BYTES = 1 << 20  # urllib3 reads into a new buffer, and copies that


class S3Store(ObjectStore):
    """Amazon's S3, and the servers that speak its protocol."""

    def part_bytes(self, largest_file: int) -> int:
        return max(_SMALLEST_PART, 1 << (largest_file // _MOST_PARTS).bit_length())

    def forget(self, everything: bool) -> None:
        super().forget(everything)
        if everything:
            client.follow_environment()

    def resolve(self, path: str, follow_links: bool = False) -> str:
        bucket = split(resolved := super().resolve(path))[0]
        if ":" in bucket or "@" in bucket:
            raise UsageError(
                "An s3:// URL names a bucket and a key, and no host or credentials. Those go in AWS_ENDPOINT_URL, "
                "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
            )
        if not bucket:
            raise UsageError("The s3:// URL names no bucket. Give s3://BUCKET/FOLDER.")
        return resolved

    def entries(self, folder: str, deep: bool) -> Iterator[tuple[str, Entry | None]]:
        return list_entries(folder, deep)

    def probe(self, path: str) -> Entry | None:
        """The answer to a HEAD has no body, and so would not tell one refusal from another."""
        answer = call("get_object", path, (*ABSENT, "InvalidRange"), Range="bytes=0-0")
        if get_error_code(answer) in ABSENT:
            return None
        if get_error_code(answer):
            return Entry(0, get_version(call("head_object", path)))
        _Body(answer["Body"]).readinto(memoryview(bytearray(1)))
        return Entry(
            int(answer.get("ContentRange", "").rpartition("/")[2] or answer["ContentLength"]), get_version(answer)
        )

    def fetch(self, path: str, entry: Entry, start: int, stop: int) -> Body:
        wanted, refusals = f"{start}-{stop - 1}", (*ABSENT, *UNMET, "InvalidRange")
        answer = call("get_object", path, refusals, Range=f"bytes={wanted}", IfMatch=f'"{entry.version}"')
        if get_error_code(answer) in ABSENT:
            raise missing_error(path)
        if get_error_code(answer) or get_version(answer) != entry.version:
            raise changed_error(path)
        if answer.get("ContentRange", f"bytes 0-{entry.size - 1}").partition("/")[0] != f"bytes {wanted}":
            raise StorageError(f"{path}: the server does not send the range that is asked for. Check any proxy.")
        return _Body(answer["Body"])

    def is_as_written(self, path: str, status: FileStatus, last: FileStatus | None) -> bool:
        return plan_of(call("head_object", path, ABSENT)) is not None

    def stage(self, destination: str, single_file: str | None, companions: Sequence[str], part_bytes: int) -> Staging:
        if not split(destination)[1]:
            raise OutputError(f"{destination}: is a whole bucket. Give a folder in it, such as {destination}/out.")
        above = destination
        while split(above := os.path.dirname(above))[1]:
            with suppress(Denied):
                if (entry := self.probe(above)) and entry.size:
                    raise OutputError(f"{destination}: is under {above}, which is a file. Choose another output.")
        return S3Staging(destination, single_file, companions, part_bytes)


class _Body:
    def __init__(self, body: Any) -> None:
        self._body = body

    def readinto(self, out: memoryview) -> int:
        try:
            return int(self._body.readinto(out[:_PIECE_BYTES]))
        except Exception:  # a cut has many classes, in botocore, urllib3 and ssl
            return 0

    def close(self) -> None:
        self._body.close()
