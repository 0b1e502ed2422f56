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
    r"\..*|training_args\.bin|events\.out\.tfevents\..*|.*(token|piece).*\.model|.*(idx|index)\.npy|Thumbs\.db"
    r"|.*\.(json|jsonl|ya?ml|toml|ini|cfg|txt|md|csv|tsv|log|out|err|py|pyc|sh|jinja|wandb|html|pdf|png|jpe?g|svg|gif)"
    r"|.*\.(log|json|jsonl|txt)\.gz|.*\.(db|sqlite|arrow|parquet|lock|pid)|latest-run"
)
_OF_WEIGHTS = re.compile(r".*\.(pt|pth|bin|ckpt|safetensors|distcp|pkl)(\W.*)?")
_DEEPEST = 8  # links can make a loop
_HEAD_BYTES = 512


def is_log_or_config(name: str) -> bool:
    return bool(_LOG_OR_CONFIG.fullmatch(name)) and not _MARK_OF_A_SAVE.fullmatch(name)


def require_no_save(folder: str) -> None:
    """Raises unless the folder is yet to be made, or holds only logs and configuration."""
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
    """The paths that are not known to be anything else than a save."""
    files, folders = source.list_folder(folder)
    for name in (*files, *folders):
        path = os.path.join(folder, name)
        if _MARK_OF_A_SAVE.fullmatch(name):
            yield path
    for name in files:
        path = os.path.join(folder, name)
        if not is_log_or_config(name) and (_OF_WEIGHTS.fullmatch(name) or _STEP.fullmatch(name) or not _is_text(path)):
            yield path
    for name in folders if depth else ():
        if not name.startswith(".") and source.may_list(path := os.path.join(folder, name)):
            yield from _find_traces(path, depth - 1)


def _is_text(path: str) -> bool:
    """Logs have all kinds of names. Pickles, archives and tensor files all begin with bytes that no text has."""
    with source.open_binary(path) as file:
        head = file.read(_HEAD_BYTES)
    return not head.startswith(b"\x80") and not re.search(rb"[\x00-\x06]", head)
