"""The files that a Hugging Face Trainer saves beside a DeepSpeed tag folder."""

import os
import re
from contextlib import suppress
from typing import Any

from unickpt.containers import torch_load
from unickpt.core.index import Index
from unickpt.core.objects import as_count, fields
from unickpt.errors import DamagedCheckpointError, StorageError, parsing
from unickpt.storage import source

TRAINER_STATE = "trainer_state.json"
SCHEDULERS = ("scheduler.pt", "scheduler.bin")  # the Trainer's, and accelerate's
_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "adapter_model.safetensors")
RANDOM_STATE = re.compile(r"rng_state(_[0-9]+)?\.pth|random_states_[0-9]+\.pkl")
_NOT_WEIGHTS = re.compile(r"(optimizer|scheduler|scaler|sampler|dl_state_dict|rng_state|training_args)(_[0-9]+)?\.")


def read_trainer_step(path: str) -> Any:
    with parsing(path, "a Trainer's state"):
        return source.read_json(path)["global_step"]


def find_scheduler_file(tag: str) -> str | None:
    """The file of a scheduler that the engine did not hold."""
    paths = [os.path.join(os.path.dirname(tag), name) for name in SCHEDULERS]
    if not (found := next(filter(source.exists, paths), None)) and source.is_denied(paths[0]):
        raise StorageError(f"{paths[0]}: may hold the schedule, but access is denied. Allow reading its folder.")
    return found


def count_accelerate_processes(folder: str) -> int:
    """How many saved the folder; 0 if accelerate did not."""
    return sum(name.startswith("random_states_") for name in source.list_folder(folder).files)


def describe_pace(saved: int, now: int) -> str:
    return (
        f"accelerate steps a scheduler once for each process. It continues from where {saved} left it, at {now} a "
        f"step. To keep the old pace, pass step_scheduler_with_optimizer=False and step it {saved} times."
    )


def check_pace(index: Index, ranks: int) -> list[str]:
    """Unless the saved position shows that the job steps its scheduler once, whatever the number of processes."""
    saved, path = count_accelerate_processes(os.path.dirname(index.path)), find_scheduler_file(index.path)
    if not path or saved in (0, ranks):
        return []
    position = as_count(fields(torch_load.load(path).root).get("last_epoch"))
    is_unscaled = saved > 1 and position is not None and position <= (index.training.steps or 0)
    return [] if is_unscaled else [describe_pace(saved, ranks)]


def has_lost_weights(folder: str) -> bool:
    """Whether it has the small files of one step, and nothing that could be its model."""
    names = source.list_folder(folder).files if source.is_folder(folder) else []
    torch_files = [name for name in names if name.endswith(torch_load.TORCH_SUFFIXES) and not name.startswith(".")]
    return any(map(RANDOM_STATE.fullmatch, names)) and all(map(_NOT_WEIGHTS.match, torch_files))


def check_trainer_step(index: Index) -> list[str]:
    """A warning if the Trainer is at another step than the engine. It skips data and ends by its own count."""
    with suppress(DamagedCheckpointError):
        path = os.path.join(os.path.dirname(index.path), TRAINER_STATE)
        if source.exists(path) and (step := read_trainer_step(path)) != index.training.steps:
            return [
                f"{path}: is at step {str(step)[:20]}, but {index.path} is at step {index.training.steps}. Unless the "
                "job counts them differently, they are from different saves."
            ]
    return []


def describe_weights_file(folder: str) -> str:
    """A sentence for an error, if the folder has the model's weights in a file of their own."""
    found = next((path for name in _WEIGHTS if source.exists(path := os.path.join(folder, name))), None)
    return f" For the weights alone, give {found}." if found else ""
