"""Chooses the store that a path lies in."""

import re

from unickpt.errors import UsageError
from unickpt.storage.local.store import LocalStore
from unickpt.storage.store import Store

STORES: dict[str, Store] = {}  # by the scheme of their URLs
_LOCAL = LocalStore()
_URL = re.compile(r"([A-Za-z][\w+.:-]*):/")  # pathlib makes one slash of the two


def store_for(path: str) -> Store:
    if not (url := _URL.match(path)):
        return _LOCAL
    if url[1] not in STORES:
        raise UsageError(
            f"{path}: is a URL, and unickpt reads and writes only mounted file systems. Give the path of a mount or of "
            f"a copy. If you do mean a local folder named {path.partition('/')[0]!r}, put ./ before it."
        )
    return STORES[url[1]]
