"""Choose the checkpoint that a job resumes from, or show that this is its first launch."""

import os
import re
from collections.abc import Collection, Iterator

from unickpt.checkpoint.find import follow_pointer, locate
from unickpt.containers.torch_load import TORCH_SUFFIXES
from unickpt.core.index import Index
from unickpt.core.report import Issue
from unickpt.errors import RESTORE, AmbiguousCheckpointError, CheckpointNotFoundError, DamagedCheckpointError, listed
from unickpt.formats.options import ReadOptions
from unickpt.formats.pytorch.names import OPTIMIZER_FILES
from unickpt.frameworks.deepspeed.info import Wrapper, get_deepspeed_info
from unickpt.frameworks.deepspeed.names import LATEST, LATEST_UNIVERSAL, POINTERS, UNIVERSAL_SUFFIX, parse_step
from unickpt.frameworks.huggingface.trainer_folder import has_lost_weights
from unickpt.frameworks.megatron.dist_checkpoint import TRACKER
from unickpt.storage import source
from unickpt.storage.source import PathLike, absolute

_STEP = re.compile(r"(checkpoint-|global_step|(step|iter)[-_])[0-9]+(\.\w+)?")
_MARK_OF_A_SAVE = re.compile(
    r"latest(_universal|_checkpointed_iteration\.txt)?|trainer_state\.json|\.metadata|.*\.index\.json"
    r"|\.unickpt-unfinished|\..*\.unickpt-partial"
)
_LOG_OR_CONFIG = re.compile(
    r"\..*|(\w+_)?(args|config|hparams)\.(bin|pkl|pt)|events\.out\.tfevents\..*|latest-run"
    r"|.*\.(json|jsonl|ya?ml|toml|txt|md|csv|log|out|err|py|sh|wandb|lock|pid|npz|xlsx|whl|zip)"
)
_OF_WEIGHTS = re.compile(r".*\.(pt|pth|bin|ckpt|safetensors|distcp|pkl)(\W.*)?")
_DEEPEST = 8  # links can make a loop
_OF_A_SAVE = re.compile(rb"PK\x03\x04|\x80[\x02-\x05]|.{4}\x00{4}\{|\x89HDF", re.DOTALL)


def is_log_or_config(name: str) -> bool:
    return bool(_LOG_OR_CONFIG.fullmatch(name)) and not _MARK_OF_A_SAVE.fullmatch(name)


def require_no_save(folder: str, skipped: Collection[str] = ()) -> None:
    """Raises unless the folder is yet to be made, or holds nothing that may be a save but the `skipped` ones."""
    if not source.is_folder(folder):
        if _STEP.fullmatch(os.path.basename(folder)):
            raise CheckpointNotFoundError(
                f"{folder}: does not exist, and has the name of one step. `unickpt inspect --all` lists a run's steps."
            )
        return
    inside = tuple(f"{path}/" for path in skipped)
    pointers = [os.path.join(folder, name) for name in (LATEST, TRACKER) if skipped]
    traces = (path for path in _find_traces(folder, _DEEPEST) if not f"{path}/".startswith(inside))
    if found := next((path for path in traces if path not in pointers), None):
        raise CheckpointNotFoundError(
            f"{folder}: holds no checkpoint to resume from, but {os.path.relpath(found, folder)} in it may be a save "
            "or a part of one, so the job does not start from step 0. To load that, give its own path. To start "
            "a new run, move it away, or give another folder."
        )


def may_hold_a_save(folder: str) -> bool:
    return source.is_folder(folder) and any(_find_traces(folder, _DEEPEST))


def _find_traces(folder: str, depth: int) -> Iterator[str]:
    """The paths that are named or begin as a save's files do."""
    files, folders = source.list_folder(folder)
    for name in (*files, *(name for name in folders if name.startswith("."))):
        path = os.path.join(folder, name)
        if _MARK_OF_A_SAVE.fullmatch(name):
            yield path
    for name in files:
        path = os.path.join(folder, name)
        if not is_log_or_config(name) and (_OF_WEIGHTS.fullmatch(name) or _STEP.fullmatch(name) or _holds_data(path)):
            yield path
    for name in folders if depth else ():
        if not name.startswith(".") and source.may_list(path := os.path.join(folder, name)):
            yield from _find_traces(path, depth - 1)


def _holds_data(path: str) -> bool:
    """Whether it begins as a zip, a pickle, safetensors or HDF5. A link to nothing raises: a save may be there."""
    with source.open_binary(path) as file:
        return bool(_OF_A_SAVE.match(file.read(16)))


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
        raise next(iter(broken.values()), None) or CheckpointNotFoundError(f"{folder}: `latest` is not a file.")
    # At the same step the original has everything, unless it takes rules that only the conversion was given.
    best = max(found, key=lambda index: (index.progress.step, not index.errors, _had_rules(index, found[0])))
    for pointer, failure in broken.items():
        if not _is_superseded(folder, pointer, best):
            raise failure
        warning = f"{folder}/{pointer}: names a folder that is damaged or gone, but not a later step. It is ignored."
        best = best.with_issues(Issue.each("warning", [warning]))
    return best


def _had_rules(index: Index, original: Index) -> bool:
    is_ours = get_deepspeed_info(index).wrapper is not Wrapper.STOCK_UNIVERSAL
    return is_ours and bool(set(index.origin.rules_used) - set(original.origin.rules_used))


def _is_superseded(folder: str, pointer: str, best: Index) -> bool:
    """People delete the original once it is converted, and the conversion once the job has saved again."""
    tag = source.read_text(os.path.join(folder, pointer)).strip().rstrip("/")
    is_gone = not source.exists(os.path.join(folder, tag))
    if (step := parse_step(tag.removesuffix(UNIVERSAL_SUFFIX))) is not None:
        return step < best.progress.step or (step == best.progress.step and is_gone)
    return is_gone and (pointer == LATEST_UNIVERSAL or os.path.basename(best.path) == tag + UNIVERSAL_SUFFIX)
