"""The frameworks save by themselves, and only to a disk. Whoever resumes from a URL may well try to save to one."""

from typing import Any

from unickpt.formats.notices import log
from unickpt.storage.source import absolute
from unickpt.storage.stores import STORES


def warn_if_url(folder: Any, is_main: bool) -> None:
    """An error would cost the step that is being saved."""
    if is_main and str(folder).startswith(tuple(f"{scheme}:/" for scheme in STORES)):
        log.warning(
            f"unickpt: NOTHING IS SAVED TO {folder}. The framework takes it for the local folder "
            f"{absolute(f'./{folder}')}, which a resume from the URL does not read. Save to a disk, and upload that."
        )
