"""Scripts give the Trainer what `get_last_checkpoint` returns. That means the newest save, and not this very one."""

import os
import sys
from typing import Any

from unickpt.live.patches import patching
from unickpt.live.patches.patching import Function

_runs: dict[str, str] = {}  # by the path that was returned


def install() -> None:
    patching.patch(sys.modules["transformers.trainer_utils"], "get_last_checkpoint", _note)


def _note(own: Function, folder: Any) -> Any:
    """One rank alone may call it, and sees only its own disk. So the choice waits for `train`."""
    if last := own(folder):
        _runs[last] = os.fspath(folder)
    return last


def find_run(checkpoint: Any) -> str | None:
    return _runs.get(checkpoint) if isinstance(checkpoint, str) else None
