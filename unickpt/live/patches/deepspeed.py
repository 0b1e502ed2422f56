"""Replaces `DeepSpeedEngine.load_checkpoint`, which the pipeline and hybrid engines inherit, and watches its saves."""

from typing import Any

from deepspeed.runtime.engine import DeepSpeedEngine

from unickpt.live.patches import patching
from unickpt.live.patches.patching import Function
from unickpt.live.patches.saving import refusing_url_afterwards


def install(load: Function) -> None:
    def load_checkpoint(own: Function, engine: Any, *args: Any, **kwargs: Any) -> Any:
        return load(engine, *args, **kwargs)

    patching.patch(DeepSpeedEngine, "load_checkpoint", load_checkpoint)
    patching.patch(DeepSpeedEngine, "save_checkpoint", _save_checkpoint)


def _save_checkpoint(own: Function, engine: Any, save_dir: Any, *args: Any, **kwargs: Any) -> Any:
    with refusing_url_afterwards(save_dir):
        return own(engine, save_dir, *args, **kwargs)


def get_own_load() -> Function:
    return patching.get_original(DeepSpeedEngine, "load_checkpoint")
