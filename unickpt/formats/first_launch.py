"""Tells the folder of a first launch from one whose saves were not recognised. Only the first lets a job start anew."""

import os
import re
from collections.abc import Iterator

from unickpt.errors import CheckpointNotFoundError
from unickpt.storage import source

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


def require_no_save(folder: str) -> None:
    """Raises unless the folder is yet to be made, or holds nothing that may be a save."""
    if not source.is_folder(folder):
        if _STEP.fullmatch(os.path.basename(folder)):
            raise CheckpointNotFoundError(
                f"{folder}: does not exist, and has the name of one step. `unickpt inspect --all` lists a run's steps."
            )
    elif found := next(_find_traces(folder, _DEEPEST), None):
        raise CheckpointNotFoundError(
            f"{folder}: holds no checkpoint to resume from, but {os.path.relpath(found, folder)} in it may be a save "
            "or a part of one, so the job does not start from step 0. To load that, give its own path. To start anew, "
            "move it away, or give another folder."
        )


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
