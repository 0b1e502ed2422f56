"""What `unickpt inspect --all` reports, as plain JSON data."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from datetime import datetime, timezone
from typing import Any

from unickpt.checkpoint.find import (
    Located,
    find_all_checkpoints,
    get_series,
    list_folders_between,
    list_other_steps,
    locate,
)
from unickpt.checkpoint.saves import find_trainers_folder, list_cut_short
from unickpt.errors import CheckpointNotFoundError, DamagedCheckpointError, StorageFailure, UnickptError
from unickpt.formats.options import ReadOptions
from unickpt.storage import source

_DEEPEST = 4
_LAST_NUMBER = re.compile(r"([0-9]{1,12})\D*$")


def list_checkpoints(path: str, options: ReadOptions) -> dict[str, Any]:
    """A run's checkpoints, by step."""
    if not (found := find_all_checkpoints(path)):
        locate(path)  # it says why
        raise CheckpointNotFoundError(f"{path}: holds no checkpoint.")
    default, problems = None, []
    try:
        default = locate(path).path
    except StorageFailure:
        raise
    except DamagedCheckpointError as error:  # a pointer that names nothing
        problems = [*error.problems]
    except UnickptError:  # nothing chooses among them
        pass
    rows = [_row(path, located, options) for located in found]
    rows += [
        _folder_row(path, folder) | {"complete": False, "problems": [f"{folder}: holds no checkpoint's files."]}
        for folder in _barely_begun(path, found)
    ]
    rows = [row | {"is_default": row["path"] == default} for row in rows]
    rows.sort(key=lambda row: (row["step"] or 0, row["name"]))
    return {"path": path, "checkpoints": rows, "problems": problems}


def _barely_begun(run: str, found: list[Located]) -> set[str]:
    """Folders that are named as the checkpoints are, and hold none."""
    used = {folder for located in found for folder in list_folders_between(run, located.path)}
    series = {get_series(folder): folder for folder in used}
    return {sibling for folder in series.values() for sibling in list_other_steps(folder)} - used


def _folder_row(run: str, path: str) -> dict[str, Any]:
    name = path.removeprefix(f"{run}/") if path != run else os.path.basename(run)
    step = int(match[1]) if (match := _LAST_NUMBER.search(name)) else None
    files = dict(_files_under(path, _DEEPEST))
    times = [time for file in files if (time := source.modified(file)) is not None]
    saved = datetime.fromtimestamp(max(times), timezone.utc).isoformat(timespec="seconds") if times else None
    row = {"name": name, "path": path, "format": None, "layout": None, "step": step}
    return row | {"files": len(files), "bytes": sum(files.values()), "time": saved}


def _row(run: str, located: Located, options: ReadOptions) -> dict[str, Any]:
    row: dict[str, Any] = _folder_row(run, located.path) | {"format": located.format.name}
    try:
        index = located.read(options)
        row["format"] = index.origin.format
        step = index.progress.recorded_step
        row |= {"layout": asdict(index.saved_layout), "step": row["step"] if step is None else step}
        damage = [*index.messages("suspect"), *list_cut_short(index)]
        damage += around.check(index) if (around := find_trainers_folder(located)) else []
        damage += [error.problems[0] for error in index.errors if isinstance(error, DamagedCheckpointError)]
        row |= {"complete": not damage, "problems": list(dict.fromkeys(damage))}
    except StorageFailure:
        raise
    except UnickptError as error:  # of one that is intact but cannot be read, nothing is known
        row |= {"complete": False if isinstance(error, DamagedCheckpointError) else None, "problems": [*error.problems]}
    return row


def _files_under(path: str, depth: int) -> Iterator[tuple[str, int]]:
    if not source.is_folder(path):
        with suppress(DamagedCheckpointError):  # a dangling link
            yield path, source.stamp(path)[0]
    elif depth and source.may_list(path):
        for name in (name for names in source.list_folder(path) for name in names):
            yield from _files_under(os.path.join(path, name), depth - 1)
