"""The hidden files that the plugin keeps in a job's save folders."""

import json
from typing import Any, NamedTuple

from unickpt.errors import parsing

SAVING = ".unickpt-saving"  # is there from before a save's first file until after its last
PREVIOUS = ".unickpt-previous"  # meanwhile holds the save that is being overwritten, under its own name
JOB = ".unickpt-job"  # the job's settings that the trainer's own files do not record
MIRRORED = ".unickpt-mirrored"  # a `MirroredSave`
FIRST = "This is its run's first save."


def describe_saving(is_first: bool) -> bytes:
    """The text of SAVING."""
    return f"A job is writing this save, or was killed while it did. {FIRST if is_first else ''}\n".encode()


class MirroredSave(NamedTuple):
    """One save that is for a bucket. Its copies on the disks and in the bucket have the same."""

    name: str
    url: str  # of the mirror
    folder: str  # the run's, on rank 0
    time: int  # in nanoseconds, and later than that of the save that the job resumed from
    sizes: dict[str, int]
    disks: int
    pointer: str | None  # the file beside it that is to name it
    best: str | None  # the save that the trainer will want at its end

    def to_json(self) -> bytes:
        return json.dumps({"version": 1, **self._asdict()}).encode()

    @classmethod
    def from_json(cls, text: str | bytes, path: str) -> "MirroredSave":
        with parsing(path, "the record of a mirrored save"):
            values: dict[str, Any] = json.loads(text)
            return cls(*(values[key] for key in cls._fields))
