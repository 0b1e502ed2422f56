"""Replaces `DeepSpeedEngine.load_checkpoint`, which the pipeline and hybrid engines inherit."""

from typing import Any

from deepspeed.runtime.engine import DeepSpeedEngine

from unickpt.live import patching
from unickpt.live.patching import Function


def install(load: Function) -> None:
    def load_checkpoint(own: Function, engine: Any, *args: Any, **kwargs: Any) -> Any:
        return load(engine, *args, **kwargs)

    patching.patch(DeepSpeedEngine, "load_checkpoint", load_checkpoint)


def own_load_checkpoint() -> Function:
    return patching.original(DeepSpeedEngine, "load_checkpoint")
