"""The files that a Hugging Face Trainer saves beside a DeepSpeed tag folder."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from unickpt.containers import safetensors
from unickpt.containers.torch_load import TORCH_SUFFIXES
from unickpt.core.index import Index
from unickpt.errors import DamagedCheckpointError, parsing
from unickpt.storage import source

TRAINER_STATE = "trainer_state.json"
SCHEDULERS = ("scheduler.pt", "scheduler.bin")  # the Trainer's, and accelerate's
_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "adapter_model.safetensors")
_RANDOM_STATE = re.compile(r"rng_state(_[0-9]+)?\.pth|random_states_[0-9]+\.pkl")
_NOT_WEIGHTS = re.compile(r"(optimizer|scheduler|scaler|sampler|dl_state_dict|rng_state|training_args)(_[0-9]+)?\.")


def step_in(path: str) -> Any:
    with parsing(path, "a Trainer's state"):
        return json.loads(source.read_text(path))["global_step"]


def files_beside(tag: str) -> list[str]:
    folder = os.path.dirname(tag)
    is_trainers = source.exists(os.path.join(folder, TRAINER_STATE))
    names = source.list_folder(folder).files if is_trainers else ()
    return [os.path.join(folder, name) for name in names if not name.startswith(".")]


def scheduler_beside(tag: str) -> str | None:
    """The file of a scheduler that the engine did not hold."""
    paths = (os.path.join(os.path.dirname(tag), name) for name in SCHEDULERS)
    return next(filter(source.exists, paths), None)


def has_lost_weights(folder: str) -> bool:
    """Whether it has the small files of one step, and nothing that could be its model."""
    names = source.list_folder(folder).files if source.is_folder(folder) else []
    torch_files = [name for name in names if name.endswith(TORCH_SUFFIXES) and not name.startswith(".")]
    return any(map(_RANDOM_STATE.fullmatch, names)) and all(map(_NOT_WEIGHTS.match, torch_files))


def problems_beside(tag: str) -> Iterator[str]:
    """The damage in those of the files that are not torch's."""
    for path in files_beside(tag):
        try:
            if path.endswith(safetensors.SUFFIX):
                safetensors.load(path)
            elif os.path.basename(path) == TRAINER_STATE:
                step_in(path)
        except DamagedCheckpointError as error:
            yield from error.problems


def step_warnings(index: Index) -> list[str]:
    """A warning if the Trainer is at another step than the engine. It skips data and ends by its own count."""
    with suppress(DamagedCheckpointError):
        path = os.path.join(os.path.dirname(index.path), TRAINER_STATE)
        if source.exists(path) and (step := step_in(path)) != index.training.steps:
            return [
                f"{path}: is at step {str(step)[:20]}, but {index.path} is at step {index.training.steps}. Unless the "
                "job counts them differently, they are from different saves."
            ]
    return []


def weights_in(folder: str) -> str:
    """A sentence for an error, if the folder has the model's weights in a file of their own."""
    found = next((path for name in _WEIGHTS if source.exists(path := os.path.join(folder, name))), None)
    return f" For the weights alone, give {found}." if found else ""
