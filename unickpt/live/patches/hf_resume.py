"""What the Trainer and accelerate have in common: their folders, and when their own load will do."""

import logging
import os
import re
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

from unickpt.checkpoint.find import describe_killed_save
from unickpt.checkpoint.resume_point import may_hold_a_save
from unickpt.checkpoint.session import storage_session
from unickpt.distributed.communicator import Communicator
from unickpt.distributed.torch_group import beside_default_group
from unickpt.errors import (
    CheckpointNotFoundError,
    DamagedCheckpointError,
    UnsafeCheckpointError,
    UnsupportedCheckpointError,
    UnsupportedEngineError,
    listed,
)
from unickpt.formats.notices import log
from unickpt.frameworks.deepspeed.names import LATEST
from unickpt.frameworks.huggingface.config import read_json
from unickpt.frameworks.huggingface.peft import ADAPTER_CONFIG, ADAPTER_WEIGHTS, list_named_adapters
from unickpt.frameworks.huggingface.trainer_folder import RANDOM_STATE
from unickpt.frameworks.huggingface.trainer_save import read_job
from unickpt.live.load import load_into
from unickpt.live.mirror import make_token
from unickpt.live.request import Request
from unickpt.live.restart import choose_save, job, to_own_path
from unickpt.live.summary import tell
from unickpt.storage import source, stores
from unickpt.storage.local.save_folder import SaveFolder
from unickpt.storage.local_copy import copy_files, local_copy
from unickpt.storage.save_marks import MIRRORED, MirroredSave
from unickpt.storage.source import absolute

BackEnd = Literal["deepspeed", "fsdp", "ddp"]
RequestFor = Callable[[str], Request]  # for a folder, with the options of `install`
_THEIR_OWN = (
    r"(rng_state|random_states|scaler|sampler|dl_state_dict|custom_checkpoint|scheduler|entropy_ctrl_state)[\w.]*"
    r"|(adapter_)?model[\w.-]*\.safetensors|pytorch_model[\w.-]*\.bin"
)
_NOT_COPIED = re.compile(r"((adapter_|pytorch_)?model|optimizer|tokenizer|vocab|merges).*|.*\.(safetensors|distcp)")
_ON_A_DISK = "This back end saved the folder, so its own load can take it from a copy on a disk."


@dataclass
class SavedFolder:
    """One save, as all ranks together see it."""

    path: str  # as this rank spells it; it may be a URL
    small_files: str  # a folder on this rank's disk with the files that the framework reads itself
    files: list[str]
    folders: list[str]
    facts: dict[str, Any]  # of the job that saved it, if that had the plugin
    device: Any  # this rank's
    only_own_load: str | None = None  # why unickpt cannot load it
    home: str | None = None  # where one that is in the mirror was on this rank's disk
    best: str | None = None  # the name of the best save before it, as the mirror knows it

    @property
    def back_end(self) -> BackEnd:
        return detect_back_end(self.files, self.folders)

    @property
    def is_without_optimizer(self) -> bool:
        """As `save_only_model` leaves it."""
        is_model = any(name.endswith((".safetensors", ".bin")) and "model" in name for name in self.files)
        has_state = LATEST in self.files or any("optim" in name for name in (*self.files, *self.folders))
        return (is_model or self.back_end == "fsdp") and self.back_end != "deepspeed" and not has_state

    def count_random_states(self) -> int:
        return sum(map(bool, map(RANDOM_STATE.fullmatch, self.files)))

    def require_a_disk(self, cause: str) -> None:
        """For the framework's own load. A save in the mirror is put back where the job made it. All ranks call it."""
        if not stores.is_url(self.path):
            return
        if self.home is None:
            raise UnsupportedEngineError(
                f"{self.path}: cannot be resumed from a URL with {cause}. Copy the folder to a disk."
            )
        with beside_default_group(self.device) as comm, storage_session(self.path, comm=comm):
            folder = SaveFolder(self.home, comm.broadcast(make_token()), "trainer")
            is_leader = comm.on_all_ranks(partial(folder.claim, comm.rank))
            comm.on_all_ranks(partial(_download, self.path, folder) if is_leader else lambda: None)
        self.path = self.small_files = self.home


def _download(url: str, folder: SaveFolder) -> None:
    names = [*MirroredSave.from_json(source.read_text(path := f"{url}/{MIRRORED}"), path).sizes, MIRRORED]
    folder.begin(is_first=False)
    copy_files(url, folder.path, {name: name for name in names if source.stays_inside(name)})
    folder.finish()
    folder.clear_up()


def detect_back_end(files: list[str], folders: list[str]) -> BackEnd:
    if any(re.fullmatch(r"global_step.*|pytorch_model", name) for name in folders):
        return "deepspeed"
    return "fsdp" if any(name.startswith("pytorch_model_fsdp") for name in (*files, *folders)) else "ddp"


def open_save(
    request: Request, device: Any, stack: ExitStack, is_trainers: bool, is_run: bool = False
) -> SavedFolder | None:
    """The save that a path means, or None on a first launch. All ranks call it, and get the same or the same error."""
    given = request.load_dir
    with beside_default_group(device) as comm:
        with storage_session(given, comm=comm) as folder:
            save = choose_save(replace(request, load_dir=folder), given, comm, is_trainers, is_run)
        if save is None:
            tell(comm, logging.WARNING, [f"{folder} holds no checkpoint yet, so nothing was loaded."])
            return None
        path = to_own_path(save.path, folder, given)
        with storage_session(path, comm=comm) as shared:
            saved = replace(comm.on_rank0(partial(_describe, shared)), path=path, small_files=path, device=device)
            if stores.is_url(path) or stores.get_access().gathering:
                saved.small_files = comm.on_all_ranks(lambda: stack.enter_context(_copy_small(saved, shared, comm)))
    saved.best = save.record.best if save.record else None
    if job.mirror and save.record and path.startswith(f"{job.mirror.url}/") and not stores.is_url(absolute(given)):
        is_named = os.path.basename(absolute(given)) == save.record.name
        saved.home = absolute(given) if is_named else f"{absolute(given)}/{save.record.name}"
    return saved


def _describe(folder: str) -> SavedFolder:
    if not source.is_folder(folder) or not may_hold_a_save(folder):
        cause = "holds no checkpoint" if source.is_folder(folder) else "does not exist, or is not a folder"
        raise MissingFolderError(f"{folder}: {cause}. `unickpt inspect --all` lists a run's steps.")
    if problem := describe_killed_save(folder):
        raise DamagedCheckpointError(problem)
    files, folders = source.list_folder(folder)
    saved = SavedFolder(folder, folder, files, folders, read_job(folder), None)
    saved.only_own_load = _explain_adapters(saved) if saved.back_end == "ddp" else None
    return saved


class MissingFolderError(CheckpointNotFoundError, ValueError):
    """The frameworks raise a ValueError for it, which scripts catch on a first launch."""


def _copy_small(saved: SavedFolder, folder: str, comm: Communicator) -> Any:
    own = (
        f"rng_state_{comm.rank}.pth",
        f"random_states_{comm.rank}.pkl",
        *(["rng_state.pth"] if not comm.rank else []),
    )
    names = [
        name for name in saved.files if name in own or not (RANDOM_STATE.fullmatch(name) or _NOT_COPIED.fullmatch(name))
    ]
    return local_copy(folder, {name: name for name in names})


def _explain_adapters(saved: SavedFolder) -> str | None:
    """PEFT saves every adapter but the default one in a folder of its own, and the prompt that an encoder computes."""
    named = list_named_adapters(saved.path)
    kinds = {read_json(f"{saved.path}/{name}/{ADAPTER_CONFIG}").get("peft_type") for name in named}
    if named and (ADAPTER_WEIGHTS not in saved.files or kinds != {"LORA"}):
        return f"has the adapter {listed(named)} in a folder of its own, and is no LoRA run with a default adapter."
    if ADAPTER_CONFIG in saved.files:
        config = read_json(f"{saved.path}/{ADAPTER_CONFIG}")
        if config.get("peft_type") in ("PROMPT_TUNING", "PREFIX_TUNING") and not config.get("prefix_projection"):
            return "holds a learned prompt, which only PEFT's own load takes."
    return None


def resume(job: Any, saved: SavedFolder, request: Request, back_end: BackEnd, is_main: bool) -> bool:
    """Loads the save. False if the framework is to load `saved.path` itself, which it can for its own back end's."""
    is_own = saved.back_end == back_end
    is_lenient = is_own and back_end != "deepspeed"  # as the framework's own load is
    request = replace(
        request,
        load_dir=saved.path,
        is_chosen=True,
        needs_trained=True,
        read_by_caller=_THEIR_OWN,
        match_strictly=request.match_strictly and not is_lenient,
    )
    try:
        if saved.only_own_load:
            remedy = "" if is_own else " Resume under the back end that saved it."
            raise UnsupportedCheckpointError(f"{saved.path}: {saved.only_own_load}{remedy}")
        if load_into(job, request)[0] is None:
            raise CheckpointNotFoundError(f"{saved.path}: holds no checkpoint. Give the folder of one step.")
    except (
        CheckpointNotFoundError,
        UnsupportedCheckpointError,
        UnsupportedEngineError,
        UnsafeCheckpointError,
    ) as error:
        if not is_own or back_end == "deepspeed" or request.grow or request.rename:
            raise
        if stores.is_url(saved.path) and saved.home is None:
            if isinstance(error, CheckpointNotFoundError):
                raise
            raise type(error)(*error.problems, _ON_A_DISK) from error
        if is_main:
            handing_over = f"{error}\nThis back end saved the folder, so its own load continues, without these checks."
            log.warning(f"unickpt: {handing_over}")
        saved.require_a_disk("this job")
        return False
    return True
