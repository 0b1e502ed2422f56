"""What an output may replace."""

import os
from collections.abc import Callable

from unickpt.core.index import Index
from unickpt.errors import OutputError
from unickpt.formats.deepspeed.read.folder import is_checkpoint_file, is_shard_file
from unickpt.formats.deepspeed.universal import manifest
from unickpt.formats.locate import POINTERS
from unickpt.storage import source


def is_universal_output(path: str) -> bool:
    """Ours or DeepSpeed's, unless a job has since saved into it."""
    if not source.is_folder(path):
        return False
    files, folders = source.list_folder(path)
    if any(map(is_shard_file, files)):
        return False
    if manifest.NAME in files or manifest.STATE_FILE in files:
        return "zero" in folders
    is_plain = set(folders) <= {"zero", "tmp"} and all(
        is_checkpoint_file(name) or name.startswith(".") for name in files
    )
    return is_plain and source.exists(os.path.join(path, manifest.OPTIMIZER_FILE))


def check_tag_name(destination: str) -> None:
    """The pointer needs its own name for itself, and its readers strip the name that it holds."""
    tag = os.path.basename(destination)
    if tag in POINTERS or tag != tag.strip():
        raise OutputError(
            f"{destination}: a `latest` or `latest_universal` file cannot point to that name. Choose another."
        )


def check_destination(destination: str, index: Index, force: bool, is_earlier_output: Callable[[str], bool]) -> bool:
    """Raises unless the output may be written. Returns whether it replaces an earlier one."""
    real = os.path.realpath(destination)
    if not source.exists(real):
        return False
    inside = real.rstrip(os.sep) + os.sep
    if any((os.path.realpath(path) + os.sep).startswith(inside) for path in (index.path, *index.files)) or (
        index.path + os.sep
    ).startswith(destination + os.sep):
        raise OutputError(
            f"{destination}: is the source or holds it, and the source is never changed. Choose another output."
        )
    if source.is_folder(real) and source.list_folder(real) == ([], []):
        return False
    if not is_earlier_output(real):
        raise OutputError(
            f"{destination}: exists, and is not an earlier output of this kind, so not even --force replaces it. "
            "Choose another output, or remove it yourself."
        )
    if not force:
        raise OutputError(f"{destination}: already exists. Pass --force to replace it, or choose another output.")
    return True
