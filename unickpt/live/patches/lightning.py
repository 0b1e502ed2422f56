"""Keeps Lightning's ranks together: all of them get the plugin, and all reach its load."""

import os
import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

from unickpt.live.patches import patching
from unickpt.live.patches.patching import Function
from unickpt.storage.stores import is_url

MODULES = ("lightning.pytorch.strategies.deepspeed", "pytorch_lightning.strategies.deepspeed")
# The trainer's own launcher imports its commands from these.
_LAUNCHERS = [
    f"{package}.strategies.launchers.subprocess_script" for package in ("lightning.fabric", "lightning_fabric")
]
_CHECK = "_validate_checkpoint_directory"


def install(module: str) -> None:
    if hasattr(sys.modules[module], _CHECK):
        patching.patch(sys.modules[module], _CHECK, _check_on_any_disk)


def _check_on_any_disk(own: Function, path: Any) -> None:
    """It looks for the folder on this rank's disk. If only some ranks raised, the others would wait for ever."""
    from unickpt.distributed.torch_group import on_default_group
    from unickpt.live.restart import job

    if is_url(os.fspath(path)) or job.mirror:
        return
    failure = None
    try:
        own(path)
    except OSError as error:
        failure = error
    if all(on_default_group().gather(failure is not None)) and failure:
        raise failure


def launch_ranks_through(launcher: Sequence[str]) -> None:
    """Under plain `python`, Lightning starts the other ranks from the script itself."""

    def insert(command: Sequence[str]) -> list[str]:
        rest = list(command[1:])  # `-m` before a module is among the launcher's own flags
        return [*launcher, *rest[rest[0] == "-m" :]]

    def hydra_command(own: Function, *args: Any, **kwargs: Any) -> Any:
        command, folder = own(*args, **kwargs)
        return insert(command), folder

    def patch(module: str) -> None:
        patching.patch(sys.modules[module], "_basic_subprocess_cmd", lambda own: insert(own()))
        patching.patch(sys.modules[module], "_hydra_subprocess_cmd", hydra_command)

    for module in _LAUNCHERS:
        patching.run_after_import(module, partial(patch, module))
