"""An output's multipart uploads. The server shows nothing of one until it is completed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from unickpt.storage.s3 import client
from unickpt.storage.s3.client import (
    ABSENT,
    UNKNOWN,
    UNMET,
    Answer,
    call,
    get_error_code,
    list_pages,
    map_in_threads,
    split,
)
from unickpt.storage.store import PartName

_GONE = ("NoSuchUpload", *ABSENT)
_MARK = "unickpt-plan"  # in an object's metadata


@dataclass
class Upload:
    """One file."""

    id: str
    parts: dict[int, tuple[int, str]] = field(default_factory=dict)  # by start: the stop, and the ETag

    @property
    def size(self) -> int:
        return max(stop for stop, _ in self.parts.values())


class Uploads:
    """Those of one plan, by their names in `folder`."""

    def __init__(self, folder: str, digest: str) -> None:
        self.folder, self._digest = folder, digest
        self.by_name: dict[str, Upload] = {}

    def path_of(self, name: str) -> str:
        return f"{self.folder}/{name}"

    def open(self, name: str) -> Upload:
        if name not in self.by_name:
            answer = call("create_multipart_upload", self.path_of(name), Metadata={_MARK: self._digest})
            self.by_name[name] = Upload(answer["UploadId"])
        return self.by_name[name]

    def send(self, name: str, start: int, number: int, data: bytearray) -> None:
        upload = self.open(name)
        answer = client.upload("upload_part", self.path_of(name), data, UploadId=upload.id, PartNumber=number)
        upload.parts[start] = start + len(data), answer["ETag"]

    def receipt(self, part: PartName) -> Any:
        upload = self.by_name.get(part[0])
        return [upload.id, upload.parts[part[1]][1]] if upload and part[1] in upload.parts else None

    def adopt(self, receipts: Sequence[tuple[PartName, Any]], number_of: Callable[[int], int]) -> list[bool]:
        def parts_of(name: str, upload_id: str) -> dict[int, str]:
            path = self.path_of(name)
            found = list_pages("list_parts", path, _GONE, Key=split(path)[1], UploadId=upload_id)
            return {part["PartNumber"]: part["ETag"].strip('"') for page in found for part in page.get("Parts", ())}

        earlier = list({(part[0], receipt[0]): None for part, receipt in receipts})
        stored = dict(zip(earlier, map_in_threads(lambda upload: parts_of(*upload), earlier), strict=True))
        adopted = []
        for (name, start, stop, _), (upload_id, etag) in receipts:
            is_there = stored[name, upload_id].get(number_of(start)) == etag.strip('"')
            adopted.append(is_there and self.by_name.setdefault(name, Upload(upload_id)).id == upload_id)
            if adopted[-1]:
                self.by_name[name].parts[start] = stop, etag
        return adopted

    def complete(self, name: str, may_replace: bool) -> bool:
        """Whether the file is now ours. It may have been before, as after an answer that was lost."""
        upload, path = self.by_name[name], self.path_of(name)
        parts = [
            {"PartNumber": at + 1, "ETag": upload.parts[start][1]} for at, start in enumerate(sorted(upload.parts))
        ]
        arguments = {"UploadId": upload.id, "MultipartUpload": {"Parts": parts}}
        finish = partial(call, "complete_multipart_upload", path, tolerated=_GONE, **arguments)
        answer = finish() if may_replace else finish(tolerated=(*_GONE, *UNMET, *UNKNOWN), IfNoneMatch="*")
        if not get_error_code(answer):
            return True
        found = call("head_object", path, ABSENT)
        if get_error_code(answer) in UNKNOWN and get_error_code(
            found
        ):  # it has no conditions, and nothing is in the way
            return not get_error_code(finish())
        return plan_of(found) == self._digest and found["ContentLength"] == upload.size


def plan_of(head: Answer) -> str | None:
    """The digest under which unickpt wrote an object. Whoever writes it again drops that."""
    return next((str(value) for key, value in head.get("Metadata", {}).items() if key.lower() == _MARK), None)


def abort(path: str, upload_id: str) -> None:
    call("abort_multipart_upload", path, _GONE, UploadId=upload_id)


class PartSink:
    """A part, which stays in memory until it is whole."""

    def __init__(self, start: int, stop: int, send: Callable[[bytearray], None]) -> None:
        self._start, self._data, self._send = start, bytearray(stop - start), send

    def write(self, offset: int, data: bytes | memoryview) -> None:
        memoryview(self._data)[offset - self._start : offset - self._start + len(data)] = data

    def pause(self) -> None:
        return

    def close(self) -> None:
        data, self._data = self._data, bytearray()
        self._send(data)
