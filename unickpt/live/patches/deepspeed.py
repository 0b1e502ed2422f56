"""Replaces `DeepSpeedEngine.load_checkpoint`, which the pipeline and hybrid engines inherit, and watches its saves."""

import inspect
import os
from typing import Any

from deepspeed.runtime.engine import DeepSpeedEngine

from unickpt.distributed.torch_group import on_default_group
from unickpt.frameworks.deepspeed.names import LATEST
from unickpt.live.patches import patching
from unickpt.live.patches.patching import Function
from unickpt.live.restart import job
from unickpt.live.saving import NewSave, is_saving, refuse_url, saving
from unickpt.storage.stores import is_url


def install(load: Function) -> None:
    def load_checkpoint(own: Function, engine: Any, *args: Any, **kwargs: Any) -> Any:
        return load(engine, *args, **kwargs)

    patching.patch(DeepSpeedEngine, "load_checkpoint", load_checkpoint)
    patching.patch(DeepSpeedEngine, "save_checkpoint", _save_checkpoint)
    patching.patch(DeepSpeedEngine, "save_16bit_model", _save_weights)


def _save_checkpoint(own: Function, engine: Any, save_dir: Any, tag: Any = None, *args: Any, **kwargs: Any) -> Any:
    if not save_dir:
        return own(engine, save_dir, tag, *args, **kwargs)
    is_decoupled = getattr(engine.checkpoint_engine, "is_decoupled", lambda: False)()

    def save(folder: Any) -> Any:
        result = own(engine, folder, tag, *args, **kwargs)
        if is_decoupled and is_uploaded:  # its files would be whole only at the next step
            engine._commit_decoupled_checkpoint()
        return result

    is_uploaded = bool(job.mirror) or is_url(os.fspath(save_dir))
    if is_saving() or (is_decoupled and not is_uploaded):
        return save(save_dir)
    name = f"global_step{engine.global_steps}" if tag is None else str(tag)
    given = inspect.signature(own).bind(engine, save_dir, tag, *args, **kwargs).arguments
    pointer = LATEST if given.get("save_latest", True) and "/" not in name else None
    with saving(NewSave(os.path.join(save_dir, name), "deepspeed", pointer=pointer), on_default_group()) as folder:
        return save(folder.removesuffix(f"/{name}") if is_url(os.fspath(save_dir)) else save_dir)


def _save_weights(own: Function, engine: Any, save_dir: Any, *args: Any, **kwargs: Any) -> Any:
    refuse_url(save_dir, "Use save_checkpoint, which reaches the bucket, and export with `unickpt convert`.")
    return own(engine, save_dir, *args, **kwargs)


def get_own_load() -> Function:
    return patching.get_original(DeepSpeedEngine, "load_checkpoint")
