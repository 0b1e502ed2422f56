"""Watches `Accelerator.save_state`."""

import itertools
import os
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch.distributed as dist
from accelerate.accelerator import Accelerator

from unickpt.checkpoint.saves import Run
from unickpt.distributed.communicator import Communicator
from unickpt.distributed.torch_group import on_default_group
from unickpt.errors import OutputError
from unickpt.live.patches import patching
from unickpt.live.patches.accelerate_data import describe_data
from unickpt.live.patches.accelerate_pace import describe_pace
from unickpt.live.patches.patching import Function
from unickpt.live.saving import NewSave, is_saving, refuse_url, saving
from unickpt.storage import source, stores
from unickpt.storage.local.save_folder import remove_folder
from unickpt.storage.source import absolute

_NUMBERED = re.compile(r"checkpoint_([0-9]+)")
_FIRST_WAIT, _LATER_WAIT, _WAIT_FOR_RANK_0 = 5, 60, 600  # seconds
_HAS_NEWEST = "_unickpt_has_newest"
_calls = itertools.count()


def install() -> None:
    patching.patch(Accelerator, "save_state", _save_state)
    patching.patch(Accelerator, "save_model", _save_model)


def get_project_saves(accelerator: Any) -> str:
    return os.path.join(accelerator.project_dir, "checkpoints")


def continue_numbering(accelerator: Any, loaded: str, is_newest: bool) -> None:
    """accelerate begins at 0 in every job, and its next restart would take the old save with the highest number."""
    project = accelerator.project_configuration
    if project.automatic_checkpoint_naming and (match := _NUMBERED.fullmatch(os.path.basename(loaded))):
        if is_newest or os.path.dirname(loaded) == absolute(get_project_saves(accelerator)):
            project.iteration = max(project.iteration, int(match[1]) + 1)
            setattr(accelerator, _HAS_NEWEST, is_newest)


def _save_model(own: Function, self: Any, model: Any, save_directory: Any, *args: Any, **kwargs: Any) -> Any:
    refuse_url(save_directory, "Use save_state, which reaches the bucket, and export with `unickpt convert`.")
    return own(self, model, save_directory, *args, **kwargs)


def _save_state(own: Function, self: Any, output_dir: Any = None, *args: Any, **kwargs: Any) -> Any:
    project = self.project_configuration
    is_automatic = project.automatic_checkpoint_naming
    if is_saving() or (output_dir is None and not is_automatic) or self.distributed_type.name in ("MEGATRON_LM", "XLA"):
        refuse_url(self.project_dir if is_automatic else output_dir, "With Megatron-LM or XLA, save to a disk.")
        return own(self, output_dir, *args, **kwargs)
    comm = on_default_group() if is_automatic or self.distributed_type.name in ("DEEPSPEED", "FSDP") else _meet()
    if comm is None:
        return None if stores.is_url(os.fspath(output_dir)) else own(self, output_dir, *args, **kwargs)
    if is_automatic:
        output_dir = f"{get_project_saves(self)}/checkpoint_{self.save_iteration}"
        comm.on_rank0(lambda: _make_room(self, absolute(output_dir)))
    facts = {"processes": self.num_processes, "accumulation": self.gradient_accumulation_steps}
    facts |= {"schedules": describe_pace(self), "loaders": describe_data(self)}
    new = NewSave(os.fspath(output_dir), "accelerate", facts, work=absolute(self.project_dir) if is_automatic else None)
    with saving(new, comm) as folder, mock.patch.object(project, "automatic_checkpoint_naming", False):
        own(self, folder, *args, **kwargs)
    if is_automatic and project.total_limit and self.is_main_process:
        _prune(self, project.total_limit)
    return output_dir if stores.is_url(os.fspath(output_dir)) else Path(output_dir)


def _make_room(accelerator: Any, folder: str) -> None:
    """accelerate prunes before it saves, but the newest whole save has to outlast this one."""
    if limit := accelerator.project_configuration.total_limit:
        _prune(accelerator, max(limit - 1, 1))
    stores.forget()
    is_resumed = getattr(accelerator, _HAS_NEWEST, False)  # then it is one that the resume has passed over
    if source.exists(folder) and not is_resumed and not Run(os.path.dirname(folder)).explain_unfinished(folder):
        raise OutputError(
            f"{folder}: holds a save already. Call load_state() to resume from the newest, or move later saves away."
        )


def _prune(accelerator: Any, keep: int) -> None:
    """It removes none from this job's next number on, which may be of a run that the job did not resume."""
    run = absolute(get_project_saves(accelerator))
    names = source.list_folder(run).folders if not stores.is_url(run) and source.is_folder(run) else []
    numbers = sorted(int(match[1]) for match in map(_NUMBERED.fullmatch, names) if match)
    for number in [number for number in numbers if number < accelerator.save_iteration][:-keep]:
        remove_folder(f"{run}/checkpoint_{number}")


def _meet() -> Communicator | None:
    """Under DDP many scripts save on rank 0 alone, so the ranks first find out, with no collective, who is here.

    None for a rank that rank 0 has not waited for.
    """
    comm = on_default_group()
    if comm.size == 1:
        return comm
    store, call = dist.distributed_c10d._get_default_store(), next(_calls)
    decision, others = f"unickpt/save/{call}", [f"unickpt/save/{call}/{rank}" for rank in range(1, comm.size)]
    if comm.rank:
        store.set(others[comm.rank - 1], "")
        _poll(lambda: store.check([decision]), _WAIT_FOR_RANK_0)
        return comm if store.compare_set(decision, "", "alone") == b"together" else None
    seconds = _FIRST_WAIT if call == 0 else _LATER_WAIT if store.check(["unickpt/save/0/1"]) else 0
    proposal = "together" if _poll(lambda: store.check(others), seconds) else "alone"
    return comm if store.compare_set(decision, "", proposal) == b"together" else Communicator()


def _poll(is_done: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not (done := is_done()) and time.monotonic() < deadline:
        time.sleep(0.005)
    return done
