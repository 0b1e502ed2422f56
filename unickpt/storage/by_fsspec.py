"""Reads gs://, az:// and hf:// through fsspec, with the credentials that its file systems find themselves."""

import io
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from unickpt.errors import OutputError, StorageError, UsageError, changed_error, missing_error
from unickpt.storage.objects.reading import Body, Entry
from unickpt.storage.objects.store import Denied, ObjectStore
from unickpt.storage.store import Staging

_REQUEST_BYTES = 8 << 20  # an answer is held whole
_VERSION_KEYS = ("generation", "etag", "blob_id", "mtime", "last_modified", "created")
_DENIAL = re.compile(r"Forbidden|(?<![^ (])40[13]\b")  # a status, and no digits of a path
_URL_SECRETS = re.compile(r"(?<=://)[^/\s]*@|\?\S+")
_AZURE_ACCOUNT = re.compile(r"az://(?:[^/@]+@)?([^/@.]+)\.(?:dfs|blob)\.core\.windows\.net(?=/|$)")


class _Root(NamedTuple):
    """What has to exist before "nothing there" means an empty prefix."""

    noun: str
    pattern: re.Pattern[str]
    example: str
    advice: str


_ROOTS = {
    "gs": _Root("bucket", re.compile("gs://[^/]+"), "gs://BUCKET/FOLDER", "Check its name."),
    "az": _Root(
        "container",
        re.compile(r"az://([^/@]+\.dfs\.core\.windows\.net/)?(?![^/@]+\.windows\.net)[^/]+"),
        "az://CONTAINER/FOLDER",
        "Check its name, the account and the credentials.",
    ),
    "hf": _Root(
        "repository",
        re.compile(
            r"hf://((models|datasets|spaces|kernels|buckets)/|(?!(models|datasets|spaces|kernels|buckets)/))"
            r"[^/]+/[^/@]+(@(refs/(pr|convert)/)?[^/]+)?"
        ),
        "hf://OWNER/NAME/FOLDER",
        "Check its name, its revision and HF_TOKEN.",
    ),
}


class FsspecStore(ObjectStore):
    """It cannot ask for one version, so a change shows only when the command looks again at its end.

    Its file systems report a wrong bucket, repository or token just as they do a prefix with nothing under it.
    """

    def __init__(self, scheme: str) -> None:
        self._scheme = scheme
        self._used: dict[int, Any] = {}
        super().__init__()

    def forget(self, everything: bool) -> None:
        super().forget(everything)
        while self._used:
            self._used.popitem()[1].invalidate_cache()  # the hub's keeps its listings, whatever it is told

    def resolve(self, path: str, follow_links: bool = False) -> str:
        if self._scheme == "az" and "?" in path:
            raise UsageError("An az:// URL takes no query. A signature goes in AZURE_STORAGE_SAS_TOKEN.")
        return super().resolve(path)

    def _system(self, path: str) -> Any:
        """fsspec keeps one for each process."""
        account = {"account_name": match[1]} if (match := _AZURE_ACCOUNT.match(path)) else {}
        try:
            import fsspec

            system = fsspec.filesystem(self._scheme, use_listings_cache=False, **account)
        except ImportError as error:
            raise UsageError(f"{self._scheme}:// needs an extra: pip install 'unickpt[{self._scheme}]'") from error
        if match and (used := system.service_client.account_name) != match[1]:  # a connection string outranks it
            raise UsageError(f"{path}: the connection string is for the account {used}. Set the one for {match[1]}.")
        self._used[id(system)] = system
        return system

    @contextmanager
    def _asking(self, path: str) -> Iterator[Any]:
        try:
            yield self._system(path)
        except (FileNotFoundError, UsageError):
            raise
        except Exception as error:  # each file system has classes of its own
            cause = _URL_SECRETS.sub("", f"{type(error).__name__}: {error}")[:300]
            is_denied = isinstance(error, PermissionError) or getattr(error, "status_code", None) in (401, 403)
            kind = Denied if is_denied or _DENIAL.search(cause) else StorageError
            raise kind(f"{path}: cannot be reached ({cause}). Check the credentials and the network.") from None

    def _root_of(self, path: str) -> str | None:
        return match[0] if (match := _ROOTS[self._scheme].pattern.match(path)) else None

    def _is_outside(self, path: str) -> bool:
        """Above or beside the bucket or repository that was given, where no file of it can be."""
        return not self._is_given(path) and self._root_of(path) in (None, path) and not self._holds_given(path)

    def _holds_given(self, root: str) -> bool:
        return root in map(self._root_of, list(self._given))

    def _require_root(self, path: str) -> None:
        kind = _ROOTS[self._scheme]
        if (root := self._root_of(path)) is None:
            raise UsageError(f"{path}: names no {kind.noun}. Give {kind.example}.")
        try:
            with self._asking(root) as system:
                system.ls(root)
        except FileNotFoundError:
            raise StorageError(
                f"{path}: the {kind.noun} {root} does not exist, or is hidden from these credentials. {kind.advice}"
            ) from None

    def entries(self, folder: str, deep: bool) -> Iterable[tuple[str, Entry | None]]:
        if self._is_outside(folder) or (deep and self._probe(folder)):
            return []
        found: dict[str, Entry | None] = {}
        if self._root_of(folder):
            with suppress(FileNotFoundError), self._asking(folder) as system:
                infos = system.find(folder, detail=True).values() if deep else system.ls(folder, detail=True)
                own = (
                    system.resolve_path(folder).unresolve() if self._scheme == "hf" else system._strip_protocol(folder)
                )
                found = {_relative(info["name"], own): _entry(info) for info in infos}
        if not found and (not self._given or folder in self._given):
            self._require_root(folder)
        return [(name, entry) for name, entry in found.items() if name]

    def probe(self, path: str) -> Entry | None:
        if self._root_of(path) in (None, path):
            return None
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


def _relative(name: str, folder: str) -> str:
    """Empty for the folder itself. Both are spelled as the file system does, which is not as the URL is."""
    if not f"{name}/".startswith(f"{folder}/"):
        raise ValueError(f"the listing of {folder} names {name}")
    return name[len(folder) + 1 :].rstrip("/")


def _entry(info: dict[str, Any]) -> Entry | None:
    version = next((str(info[key]) for key in _VERSION_KEYS if info.get(key)), "")
    return None if info["type"] == "directory" else Entry(int(info["size"]), version)
