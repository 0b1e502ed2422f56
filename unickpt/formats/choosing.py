"""Which checkpoint a job resumes from."""

import os

from unickpt.containers.torch_load import TORCH_SUFFIXES
from unickpt.core.index import Index
from unickpt.core.issues import Issue
from unickpt.errors import RESTORE, AmbiguousCheckpointError, CheckpointNotFoundError, DamagedCheckpointError, listed
from unickpt.formats.first_launch import is_log_or_config, require_no_save
from unickpt.formats.locate import follow_pointer, locate
from unickpt.formats.options import ReadOptions
from unickpt.formats.pytorch.recognising import OPTIMIZER_FILES
from unickpt.formats.trainer_folder import has_lost_weights
from unickpt.frameworks.deepspeed.info import Wrapper, info_of
from unickpt.frameworks.deepspeed.names import LATEST_UNIVERSAL, POINTERS, UNIVERSAL_SUFFIX, step_in_tag
from unickpt.storage import source
from unickpt.storage.source import PathLike, absolute


def choose(load_dir: PathLike, tag: str | None, options: ReadOptions) -> Index | None:
    """The checkpoint to resume from; None if the folder shows that nothing was saved yet. A given tag must exist."""
    folder = absolute(load_dir)
    if tag is None and all(source.exists(os.path.join(folder, pointer)) for pointer in POINTERS):
        return _later_of_both(folder, options)
    try:
        located = follow_pointer(folder, LATEST_UNIVERSAL) if tag is None and source.is_folder(folder) else None
        located = located or locate(folder, tag)
    except CheckpointNotFoundError:
        if tag is not None or (source.exists(folder) and not source.is_folder(folder)):
            raise
        if has_lost_weights(folder):
            raise CheckpointNotFoundError(
                f"{folder}: has the random state of a step, but not its weights, such as model.safetensors. {RESTORE}"
            ) from None
        return _read_single_file(folder, options)
    if tag is None and located.format.is_last_resort and located.path != folder:
        if set(OPTIMIZER_FILES).isdisjoint(source.list_folder(located.path).files):  # it may be the base model
            return _read_single_file(folder, options)
    return located.read(options)


def _read_single_file(folder: str, options: ReadOptions) -> Index | None:
    """The one file from torch.save in a folder that holds no other checkpoint; None if it holds no save at all."""
    files = source.list_folder(folder).files if source.is_folder(folder) else []
    names = [name for name in files if name.endswith(TORCH_SUFFIXES) and not is_log_or_config(name)]
    if len(names) > 1:
        raise AmbiguousCheckpointError(
            f"{folder}: holds several files: {listed(names, 50)}. Give the path of one. "
            "`unickpt inspect --all` describes them."
        )
    if names:
        return locate(os.path.join(folder, names[0])).read(options)
    source.require_searchable(folder, depth=3)
    require_no_save(folder)
    return None


def _later_of_both(folder: str, options: ReadOptions) -> Index:
    found: list[Index] = []
    broken: dict[str, DamagedCheckpointError] = {}
    for pointer in POINTERS:
        try:
            if located := follow_pointer(folder, pointer):
                found.append(located.read(options))
        except DamagedCheckpointError as error:
            broken[pointer] = error
    if not found:
        raise next(iter(broken.values()), None) or CheckpointNotFoundError(f"{folder}: `latest` is no file.")
    # At the same step the original has everything, unless it takes rules that only the conversion was given.
    best = max(found, key=lambda index: (index.progress.step, not index.obstacles, _had_rules(index, found[0])))
    for pointer, failure in broken.items():
        if not _is_superseded(folder, pointer, best):
            raise failure
        warning = f"{folder}/{pointer}: names a folder that is damaged or gone, but not a later step. It is ignored."
        best = best.with_issues(Issue.each("warning", [warning]))
    return best


def _had_rules(index: Index, original: Index) -> bool:
    is_ours = info_of(index).wrapper is not Wrapper.STOCK_UNIVERSAL
    return is_ours and bool(set(index.origin.rules_used) - set(original.origin.rules_used))


def _is_superseded(folder: str, pointer: str, best: Index) -> bool:
    """People delete the original once it is converted, and the conversion once the job has saved again."""
    tag = source.read_text(os.path.join(folder, pointer)).strip().rstrip("/")
    is_gone = not source.exists(os.path.join(folder, tag))
    if (step := step_in_tag(tag.removesuffix(UNIVERSAL_SUFFIX))) is not None:
        return step < best.progress.step or (step == best.progress.step and is_gone)
    return is_gone and (pointer == LATEST_UNIVERSAL or os.path.basename(best.path) == tag + UNIVERSAL_SUFFIX)
