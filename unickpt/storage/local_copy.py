"""Local copies of a few small files, for a framework that can only read from a disk."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

from unickpt.storage import source


@contextmanager
def local_copy(folder: str, pattern: str) -> Iterator[str]:
    """A temporary folder with those files of `folder` whose names match."""
    origin = re.sub(r"\W+", "_", folder, flags=re.ASCII)[-150:]  # the framework's errors will name the copy
    with tempfile.TemporaryDirectory(prefix="unickpt-", suffix=f"-copy-of-{origin}") as copy:
        for name in filter(re.compile(pattern).fullmatch, source.list_folder(folder).files):
            with source.open_binary(os.path.join(folder, name)) as saved, open(os.path.join(copy, name), "wb") as file:
                shutil.copyfileobj(saved, file)
        yield copy
