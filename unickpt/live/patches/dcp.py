"""Hands the saves of `torch.distributed.checkpoint` to the mirror, those of `async_save` in a thread too."""

import inspect
import os
from typing import Any

import torch.distributed as dist
from torch.distributed.checkpoint import FileSystemWriter, state_dict_saver

from unickpt.distributed.communicator import Communicator
from unickpt.distributed.torch_group import TorchCommunicator, is_in_a_group
from unickpt.errors import OutputError
from unickpt.live.patches import patching
from unickpt.live.patches.patching import Function
from unickpt.live.saving import NewSave, is_saving, saving


def install() -> None:
    patching.patch(state_dict_saver, "_save_state_dict", _save)


def _save(own: Function, *args: Any, **kwargs: Any) -> Any:
    if is_saving():
        return own(*args, **kwargs)
    given = inspect.signature(own).bind(*args, **kwargs).arguments
    writer, group = given["storage_writer"], given.get("process_group")
    world = dist.get_world_size() if is_in_a_group() else 1
    is_by_all = world == 1 or (not given.get("no_dist") and dist.get_world_size(group) == world)
    if type(writer) is not FileSystemWriter or not is_by_all:
        own(*args, **kwargs)
        raise OutputError(
            f"{getattr(writer, 'path', type(writer).__name__)}: is saved, but cannot be mirrored. That takes a "
            "dcp.save of all ranks to a disk, with torch's own FileSystemWriter. Run this job without a mirror."
        )
    comm = TorchCommunicator(group) if world > 1 else Communicator()
    if not writer.overwrite and any(comm.gather(writer._metadata_exists())):
        return own(*args, **kwargs)  # it refuses
    with saving(NewSave(os.fspath(writer.path), "dcp"), comm):
        return own(*args, **kwargs)
