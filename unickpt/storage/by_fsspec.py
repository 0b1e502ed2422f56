"""Reads gs://, az:// and hf:// through fsspec, with the credentials that its file systems find themselves."""

import io
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from unickpt.errors import OutputError, StorageError, UsageError, changed_error, missing_error
from unickpt.storage.objects.reading import Body, Entry
from unickpt.storage.objects.store import Denied, ObjectStore
from unickpt.storage.store import Staging

_REQUEST_BYTES = 8 << 20  # an answer is held whole
_VERSION_KEYS = ("generation", "etag", "blob_id", "mtime", "last_modified", "created")
_DENIAL = re.compile(r"Forbidden|(?<![^ (])40[13]\b")  # a status, and no digits of a path
_URL_SECRETS = re.compile(r"(?<=://)[^/\s]*@|\?\S+")


class FsspecStore(ObjectStore):
    """It cannot ask for one version, so a change shows only when the command looks again at its end."""

    def __init__(self, scheme: str) -> None:
        self._scheme = scheme
        super().__init__()

    def _system(self) -> Any:
        """fsspec keeps one for each process."""
        try:
            import fsspec

            return fsspec.filesystem(self._scheme, use_listings_cache=False)
        except ImportError as error:
            raise UsageError(f"{self._scheme}:// needs an extra: pip install 'unickpt[{self._scheme}]'") from error

    @contextmanager
    def _asking(self, path: str) -> Iterator[Any]:
        try:
            yield self._system()
        except (FileNotFoundError, UsageError):
            raise
        except Exception as error:  # each file system has classes of its own
            cause = _URL_SECRETS.sub("", f"{type(error).__name__}: {error}")[:300]
            kind = Denied if isinstance(error, PermissionError) or _DENIAL.search(cause) else StorageError
            raise kind(f"{path}: cannot be reached ({cause}). Check the credentials and the network.") from None

    def entries(self, folder: str, deep: bool) -> Iterable[tuple[str, Entry | None]]:
        if self._scheme == "hf" and "/" not in folder.partition("://")[2]:  # an account, which holds no files
            return []
        with suppress(FileNotFoundError), self._asking(folder) as system:
            found = system.find(folder, detail=True).values() if deep else system.ls(folder, detail=True)
            start = len(folder.partition("://")[2]) + 1
            return [(name, _entry(info)) for info in found if (name := _key(info["name"])[start:])]
        return []

    def probe(self, path: str) -> Entry | None:
        with suppress(FileNotFoundError), self._asking(path) as system:
            return _entry(system.info(path))
        return None

    def fetch(self, path: str, entry: Entry, start: int, stop: int) -> Body:
        stop = min(stop, start + _REQUEST_BYTES)
        try:
            with self._asking(path) as system:
                data = system.cat_file(path, start=start, end=stop)
        except FileNotFoundError:
            raise missing_error(path) from None
        if len(data) != stop - start:
            raise changed_error(path)
        return io.BytesIO(data)

    def stage(self, destination: str, single_file: str | None, companions: Sequence[str], part_bytes: int) -> Staging:
        raise OutputError(
            f"{destination}: {self._scheme}:// is only read. Give a folder or an s3:// URL as the output."
        )


def _key(name: str) -> str:
    return name.rpartition("://")[2].lstrip("/")


def _entry(info: dict[str, Any]) -> Entry | None:
    version = next((str(info[key]) for key in _VERSION_KEYS if info.get(key)), "")
    return None if info["type"] == "directory" else Entry(int(info["size"]), version)
