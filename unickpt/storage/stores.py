"""Chooses the store that a path is in."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial

from unickpt.errors import UsageError, listed
from unickpt.storage.gathering import NodeLocalStore
from unickpt.storage.local.store import LocalStore
from unickpt.storage.store import Store


def _open_s3() -> Store:
    from unickpt.storage.s3.store import S3Store  # boto3 is an extra, and takes long to import

    return S3Store()


def _open_by_fsspec(scheme: str) -> Store:
    from unickpt.storage.by_fsspec import FsspecStore

    return FsspecStore(scheme)


STORES: dict[str, Callable[[], Store]] = {  # by the scheme of their URLs
    "s3": _open_s3,
    **{scheme: partial(_open_by_fsspec, scheme) for scheme in ("gs", "az", "hf")},
}
_made: dict[Callable[[], Store], Store] = {}
_LOCAL = LocalStore()
_URL = re.compile(r"([A-Za-z][\w+.:-]*):(/|$)")  # pathlib makes one slash of the two; above a bucket there is none


@dataclass(frozen=True)
class Access:
    """How one command reaches its files."""

    is_remote: bool = False
    gathering: NodeLocalStore | None = None  # it stands in for the paths under its root
    opened: dict[str, bytes] | None = field(default=None, compare=False)  # so far, with the digest of each text

    @contextmanager
    def in_force(self) -> Iterator[None]:
        token = _access.set(self)
        try:
            yield
        finally:
            _access.reset(token)


_access = ContextVar("access", default=Access())  # noqa: B039


def get_access() -> Access:
    return _access.get()


def get_store(path: str) -> Store:
    gathering = _access.get().gathering
    return gathering if gathering and gathering.covers(path) else get_own_store(path)


def get_own_store(path: str) -> Store:
    """The store that this process has at a path, without what other disks add to it."""
    if not (url := _URL.match(path)) or not (url[2] or url[1] in STORES):
        return _LOCAL
    if (make := STORES.get(url[1])) is None:
        raise UsageError(
            f"{url[1]}://...: is a URL, and unickpt knows only {listed([f'{scheme}://' for scheme in STORES])}. Give "
            f"the path of a mount or of a copy. If you do mean a local folder named '{url[1]}:', put ./ before it."
        )
    return _made.get(make) or _made.setdefault(make, make())


def is_url(path: str) -> bool:
    return get_own_store(path) is not _LOCAL


def forget(everything: bool = False) -> None:
    """Has every store look again."""
    for store in filter(None, (*_made.values(), get_access().gathering)):
        store.forget(everything)
