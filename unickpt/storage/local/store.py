"""The store for paths without a scheme."""

import os
from collections.abc import Sequence

from unickpt.storage.local.reading import (
    Descriptors,
    exists,
    is_folder,
    reading,
    require_way_to,
    scan,
    stamp_of,
    survey,
)
from unickpt.storage.local.staging import LocalStaging
from unickpt.storage.store import FileStatus, RangeReader, Staging, Store


class LocalStore(Store):
    """Any mounted file system."""

    list = staticmethod(scan)
    stat = staticmethod(stamp_of)
    exists = staticmethod(exists)
    is_folder = staticmethod(is_folder)
    require_way_to = staticmethod(require_way_to)
    is_link = staticmethod(os.path.islink)
    survey = staticmethod(survey)

    def change_time(self, path: str) -> int:
        with reading(path):
            return os.stat(path).st_ctime_ns

    def is_as_written(self, path: str, status: FileStatus, last: FileStatus | None) -> bool:
        """A write, a rename onto it and a forged mtime all move a file's ctime. Moving its folder does not."""
        return last is not None and status.changed < last.written

    def identity(self, path: str) -> object:
        """Without the device's number, which each client of a network file system chooses itself."""
        with reading(path):
            status = os.stat(path)
        return status.st_ino, status.st_ctime_ns

    def may_list(self, path: str) -> bool:
        return os.access(path, os.R_OK | os.X_OK)

    def resolve(self, path: str, follow_links: bool = False) -> str:
        """The absolute path. Links keep their names, unless `..` follows one, where only the disk knows the way."""
        return os.path.realpath(path) if follow_links or ".." in path.split(os.sep) else os.path.abspath(path)

    def reader(self, open_files: int) -> RangeReader:
        return Descriptors(open_files)

    def stage(self, destination: str, single_file: str | None, companions: Sequence[str], part_bytes: int) -> Staging:
        return LocalStaging(destination, single_file, companions)
