"""Local copies of a save's files, for a framework that can only read from a disk."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from unickpt.storage import source
from unickpt.storage.ahead import map_ahead
from unickpt.storage.local.save_folder import writing

_CHUNK_BYTES = 8 << 20


def copy_files(folder: str, destination: str, names: Mapping[str, str]) -> None:
    """`names` has the original's name for each of the copy's."""

    def copy(name: str) -> None:
        with source.open_binary(f"{folder}/{names[name]}") as saved, writing(path := f"{destination}/{name}"):
            os.makedirs(os.path.dirname(path), exist_ok=True)
            with open(path, "wb") as file:
                shutil.copyfileobj(saved, file, _CHUNK_BYTES)

    list(map_ahead(copy, names))


@contextmanager
def local_copy(folder: str, names: Mapping[str, str]) -> Iterator[str]:
    """A temporary folder with these files of `folder`."""
    origin = re.sub(r"\W+", "_", folder, flags=re.ASCII)[-150:]  # the framework's errors will name the copy
    with tempfile.TemporaryDirectory(prefix="unickpt-", suffix=f"-copy-of-{origin}") as copy:
        copy_files(folder, copy, names)
        yield copy


def make_temporary_folder(token: str) -> str:
    """The same for all ranks of a node, and for their user alone."""
    with writing(path := os.path.join(tempfile.gettempdir(), f"unickpt-{token}")):
        os.makedirs(path, mode=0o700, exist_ok=True)
    return path
