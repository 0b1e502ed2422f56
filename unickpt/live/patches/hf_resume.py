"""What the Trainer and accelerate have in common: their folders, and when their own load will do."""

import os
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal

from unickpt.errors import (
    CheckpointNotFoundError,
    UnickptError,
    UnsafeCheckpointError,
    UnsupportedCheckpointError,
    UnsupportedEngineError,
    listed,
)
from unickpt.formats.notices import log
from unickpt.frameworks.deepspeed.names import LATEST
from unickpt.frameworks.huggingface.config import read_json
from unickpt.live.load import load_into
from unickpt.live.request import Request
from unickpt.storage import source, stores
from unickpt.storage.source import absolute

BackEnd = Literal["deepspeed", "fsdp", "ddp"]
RequestFor = Callable[[str], Request]  # for a folder, with the options of `install`
_THEIR_OWN = (
    r"(rng_state|random_states|scaler|sampler|dl_state_dict|custom_checkpoint|scheduler)[\w.]*"
    r"|(adapter_)?model[\w.-]*\.safetensors|pytorch_model[\w.-]*\.bin"
)
_ON_A_DISK = "This back end saved the folder, so its own load can take it from a copy on a disk."


def detect_back_end(folder: str) -> BackEnd:
    files, folders = source.list_folder(absolute(folder))
    if any(re.fullmatch(r"global_step.*|pytorch_model", name) for name in folders):
        return "deepspeed"
    return "fsdp" if any(name.startswith("pytorch_model_fsdp") for name in (*files, *folders)) else "ddp"


def find_url(given: Any) -> str | None:
    """The folder that a job is to resume from, if it lies where the framework cannot read."""
    if not isinstance(given, (str, os.PathLike)) or not stores.is_url(os.fspath(given)):
        return None
    stores.forget(everything=True)
    if not source.is_folder(url := absolute(given)):
        raise CheckpointNotFoundError(
            f"{url}: does not exist, or is not a folder. `unickpt inspect --all` lists a run's steps."
        )
    return url


def needs_a_disk(url: str, cause: str) -> UnsupportedEngineError:
    return UnsupportedEngineError(f"{url}: cannot be resumed from a URL with {cause}. Copy the folder to a disk.")


def has_file(folder: str, name: str) -> bool:
    return source.exists(os.path.join(absolute(folder), name))


def is_without_optimizer(folder: str) -> bool:
    """As `save_only_model` leaves it."""
    files, folders = source.list_folder(absolute(folder))
    is_model = any(name.endswith((".safetensors", ".bin")) and "model" in name for name in files)
    is_model |= detect_back_end(folder) == "fsdp"
    has_state = LATEST in files or any("optim" in name for name in (*files, *folders))  # the tag may have been lost
    return is_model and detect_back_end(folder) != "deepspeed" and not has_state


def resume(job: Any, request: Request, back_end: BackEnd, is_main: bool) -> bool:
    """Loads the folder. False if the framework is to load it itself, which it can for its own back end's on a disk."""
    folder = os.fspath(request.load_dir)
    is_own = detect_back_end(folder) == back_end
    is_lenient = is_own and back_end != "deepspeed"  # as the framework's own load is
    request = replace(request, needs_trained=True, read_by_caller=_THEIR_OWN)
    try:
        if detect_back_end(folder) == "ddp":
            _refuse_named_adapters(folder, is_own)
            _refuse_prompts(folder)
        if load_into(job, replace(request, match_strictly=request.match_strictly and not is_lenient))[0] is None:
            raise CheckpointNotFoundError(f"{folder}: holds no checkpoint. Give the folder of one step.")
    except (
        CheckpointNotFoundError,
        UnsupportedCheckpointError,
        UnsupportedEngineError,
        UnsafeCheckpointError,
    ) as error:
        if not is_own or request.grow or request.rename:
            raise
        if stores.is_url(folder):
            if isinstance(error, CheckpointNotFoundError) or back_end == "deepspeed":
                raise
            raise type(error)(*error.problems, _ON_A_DISK) from error
        _hand_over(error, is_main)
        return False
    return True


def _refuse_named_adapters(folder: str, is_own: bool) -> None:
    """PEFT saves every adapter but the default one in a folder of its own, under keys that lack its name."""
    if names := [
        name for name in source.list_folder(absolute(folder)).folders if has_file(folder, f"{name}/adapter_config.json")
    ]:
        remedy = "" if is_own else " Resume under the back end that saved it."
        raise UnsupportedCheckpointError(
            f"{folder}: has the adapter {listed(names)} in a folder of its own, which unickpt does not read.{remedy}"
        )


def _refuse_prompts(folder: str) -> None:
    """PEFT saves the prompt that an encoder computes. Only where that is a plain table can its own load restore it."""
    if has_file(folder, "adapter_config.json"):
        config = read_json(os.path.join(absolute(folder), "adapter_config.json"))
        if config.get("peft_type") in ("PROMPT_TUNING", "PREFIX_TUNING") and not config.get("prefix_projection"):
            raise UnsupportedCheckpointError(f"{folder}: holds a learned prompt, which only PEFT's own load takes.")


def _hand_over(error: UnickptError, is_main: bool) -> None:
    if is_main:
        log.warning(
            f"unickpt: {error}\nThis back end saved the folder, so its own load continues, without these checks."
        )
