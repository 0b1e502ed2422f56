"""Which checkpoint a job resumes from."""

import os
import re
from dataclasses import replace

from unickpt.core.index import Index
from unickpt.core.objects import number
from unickpt.errors import CheckpointNotFoundError, DamagedCheckpointError
from unickpt.formats.locate import POINTERS, Located, absolute, follow_pointer, locate
from unickpt.formats.options import ReadOptions
from unickpt.storage import source

_STEP_IN_TAG = re.compile(r"global_step([0-9]{1,18})(_universal)?")


def choose(load_dir: str | os.PathLike[str], tag: str | None, options: ReadOptions) -> Index | None:
    """None if the folder holds no checkpoint yet. A tag that is asked for must exist."""
    folder = absolute(load_dir)
    if tag is None and all(source.exists(os.path.join(folder, pointer)) for pointer in POINTERS):
        return _later_of_both(folder, options)
    try:
        located = follow_pointer(folder, POINTERS[1]) if tag is None and source.is_folder(folder) else None
        located = located or locate(folder, tag)
    except CheckpointNotFoundError:
        if tag is not None or os.path.isfile(folder):
            raise
        return None
    if tag is None and located.format.is_last_resort and located.path != folder:  # such as the base model
        return None
    return _read(located, options)


def _read(located: Located, options: ReadOptions) -> Index:
    return located.read(options)


def _later_of_both(folder: str, options: ReadOptions) -> Index:
    found: list[Index] = []
    broken: dict[str, DamagedCheckpointError] = {}
    for pointer in POINTERS:
        try:
            if located := follow_pointer(folder, pointer):
                found.append(_read(located, options))
        except DamagedCheckpointError as error:
            broken[pointer] = error
    if not found:
        raise next(iter(broken.values()), None) or CheckpointNotFoundError(f"{folder}: `latest` is no file.")
    # At the same step the original has everything, unless it takes rules that only the conversion was given.
    best = max(found, key=lambda index: (_step(index), not index.obstacles, _had_rules(index, found[0])))
    for pointer, failure in broken.items():
        if not _is_superseded(folder, pointer, best):
            raise failure
        warning = f"{folder}/{pointer}: names a folder that is damaged or gone, but not a later step. It is ignored."
        best = replace(best, warnings=[*best.warnings, warning])
    return best


def _step(index: Index) -> int:
    """Megatron can reset the engine's count, and keeps its own."""
    counts = (number(index.client_state.get("iteration")), number(index.engine_value("global_steps")))
    return next((count for count in (counts if "args" in index.client_state else counts[1:]) if type(count) is int), 0)


def _had_rules(index: Index, original: Index) -> bool:
    return bool(set(index.rules_used) - set(original.rules_used)) and "ds_to_universal" not in index.producer


def _is_superseded(folder: str, pointer: str, best: Index) -> bool:
    """People delete the original once it is converted, and the conversion once the job has saved again."""
    tag = source.read_text(os.path.join(folder, pointer)).strip().rstrip("/")
    is_gone = not source.exists(os.path.join(folder, tag))
    if match := _STEP_IN_TAG.fullmatch(tag):
        return int(match[1]) < _step(best) or (int(match[1]) == _step(best) and is_gone)
    return is_gone and (pointer == POINTERS[1] or os.path.basename(best.path) == f"{tag}_universal")
