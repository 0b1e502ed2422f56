"""Lets a URL past the check in Lightning's DeepSpeed strategy, which looks for the folder on a disk."""

import os
import sys
from typing import Any

from unickpt.live.patches import patching
from unickpt.live.patches.patching import Function
from unickpt.storage.stores import is_url

MODULES = ("lightning.pytorch.strategies.deepspeed", "pytorch_lightning.strategies.deepspeed")
_CHECK = "_validate_checkpoint_directory"


def install(module: str) -> None:
    if hasattr(sys.modules[module], _CHECK):
        patching.patch(sys.modules[module], _CHECK, _check_on_a_disk)


def _check_on_a_disk(own: Function, path: Any) -> None:
    if not is_url(os.fspath(path)):
        own(path)
