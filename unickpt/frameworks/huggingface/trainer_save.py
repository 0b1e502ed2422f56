"""What the Trainer and accelerate need in a save in order to resume from it, and which file each writes last."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, Literal

from unickpt.containers import safetensors, torch_load
from unickpt.core.objects import fields
from unickpt.errors import DamagedCheckpointError, UnsafeCheckpointError, UnsupportedCheckpointError, parsing
from unickpt.frameworks.huggingface.trainer_folder import RANDOM_STATE, TRAINER_STATE, read_trainer_step
from unickpt.storage import source
from unickpt.storage.save_marks import JOB

Writer = Literal["trainer", "accelerate"]
FOLDER = re.compile(r"checkpoint-[0-9]+")
ARGUMENTS = "training_args.bin"
_FIRST_RANDOM_STATE = "random_states_0.pkl"
_WRITTEN_LAST = re.compile(r"(random_states|custom_checkpoint)_[0-9]+\.pkl")
_TORCH_FILE = re.compile(
    r"(pytorch_model|adapter_model|optimizer|scheduler|scaler|sampler|dl_state_dict|training_args|rng_state"
    r"|random_states|custom_checkpoint)[\w-]*\.(bin|pt|pth|pkl)"
)


def detect_writer(folder: str, other_saves: Sequence[str] = ()) -> Writer | None:
    """A save that was killed early looks like any model's folder, so the run's other saves may have to tell."""
    for path in filter(source.is_folder, (folder, *other_saves)):
        files = source.list_folder(path).files
        if any(name.startswith("random_states_") for name in files):
            return "accelerate"
        if FOLDER.fullmatch(os.path.basename(path)) and (TRAINER_STATE in files or ARGUMENTS in files):
            return "trainer"
        if any(name.startswith("rng_state") and RANDOM_STATE.fullmatch(name) for name in files):
            return "trainer" if {TRAINER_STATE, ARGUMENTS, "scheduler.pt"}.intersection(files) else None
    return None


def explain_unfinished(folder: str, writer: Writer) -> str | None:
    files = source.list_folder(folder).files
    if writer == "accelerate":
        if _FIRST_RANDOM_STATE not in files:
            return f"it lacks {_FIRST_RANDOM_STATE}, which accelerate writes last"
        cut = [name for name in filter(_WRITTEN_LAST.fullmatch, files) if torch_load.is_cut_short(f"{folder}/{name}")]
        return f"{cut[0]}, which accelerate writes last, is cut short" if cut else None
    if TRAINER_STATE not in files:
        return f"it lacks {TRAINER_STATE}, which the Trainer writes last"
    try:
        read_trainer_step(path := f"{folder}/{TRAINER_STATE}")
    except DamagedCheckpointError:
        text = source.read_text(path)
        if text[:1] in ("", "{") and not text.rstrip().endswith("\n}"):
            return f"{TRAINER_STATE}, which the Trainer writes last, is cut short"
    return None


def read_arguments(folder: str) -> dict[str, Any]:
    """The Trainer's, as inert data. It does not save them with a sharded FSDP model."""
    with suppress(UnsafeCheckpointError, UnsupportedCheckpointError):
        if source.exists(path := f"{folder}/{ARGUMENTS}"):
            return fields(torch_load.load(path).root)
    return {}


def read_job(folder: str) -> dict[str, Any]:
    """What the plugin recorded of the job that saved it."""
    with parsing(path := f"{folder}/{JOB}", "the record of a job"):
        return dict(source.read_json(path)) if source.exists(path) else {}


def list_torch_files(folder: str) -> list[str]:
    return [f"{folder}/{name}" for name in source.list_folder(folder).files if _TORCH_FILE.fullmatch(name)]


def check_save(folder: str, writer: Writer, engine_has_scheduler: bool) -> Iterator[str]:
    """Why its writer could not resume from it. It reads no tensor data."""
    if cause := explain_unfinished(folder, writer):
        yield f"{folder}: is unfinished: {cause}. Resume from an earlier save."
        return
    files, folders = source.list_folder(folder)
    if cut := list(filter(torch_load.is_cut_short, list_torch_files(folder))):
        yield from (f"{path}: is empty or truncated. Resume from an earlier save." for path in cut)
        return
    try:
        for name in files:
            if name.endswith(safetensors.SUFFIX) and not name.startswith("."):
                safetensors.load(f"{folder}/{name}")
        if writer == "accelerate" or read_arguments(folder).get("save_only_model"):
            return
        read_trainer_step(f"{folder}/{TRAINER_STATE}")
    except DamagedCheckpointError as error:
        yield from error.problems
        return
    is_deepspeed = any(name.startswith("global_step") for name in folders)
    needed = {
        "latest": is_deepspeed,
        "optimizer.pt": not is_deepspeed and not any("optimizer" in name for name in (*files, *folders)),
        "scheduler.pt": not (is_deepspeed and engine_has_scheduler),
    }
    for name in (name for name, is_needed in needed.items() if is_needed and name not in files):
        yield f"{folder}/{name}: is missing, and the Trainer needs it to resume. Restore it, or use an earlier save."
