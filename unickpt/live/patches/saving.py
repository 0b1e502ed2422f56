"""The frameworks save by themselves, and only to a disk. Whoever resumes from a URL may well try to save to one."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from unickpt.errors import OutputError
from unickpt.storage.source import absolute
from unickpt.storage.stores import STORES

_is_saving = ContextVar("is_saving", default=False)


def refuse_url(folder: Any) -> None:
    if str(folder).startswith(tuple(f"{scheme}:/" for scheme in STORES)):
        raise OutputError(
            f"{folder}: the framework cannot save to a URL. It takes this one for the local folder "
            f"{absolute(f'./{folder}')}, which a resume from the URL does not read. Save to a disk, and upload that."
        )


@contextmanager
def refusing_url_afterwards(folder: Any) -> Iterator[None]:
    """Lets the outermost save finish first, since an error before it would cost the step that is being saved."""
    token = _is_saving.set(True)
    try:
        yield
    finally:
        _is_saving.reset(token)
    if not _is_saving.get():
        refuse_url(folder)
