"""Watches the Trainer's saves."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest import mock

import transformers.trainer as module

from unickpt.distributed.torch_group import on_default_group
from unickpt.live.patches import patching
from unickpt.live.patches.hf_batch import get_batch
from unickpt.live.patches.patching import Function
from unickpt.live.saving import NewSave, postponing_uploads, refuse_url, saving, skipping_inner_saves


def install() -> None:
    patching.patch(module.Trainer, "__init__", _build)
    patching.patch(module.Trainer, "save_model", _save_model)


def refuse_output_url(args: Any) -> None:
    refuse_url(getattr(args, "output_dir", None), "Give a local output_dir, and the URL as --mirror (mirror=).")


def _build(own: Function, trainer: Any, model: Any = None, args: Any = None, *more: Any, **kwargs: Any) -> None:
    refuse_output_url(args)
    own(trainer, model, args, *more, **kwargs)


def _save_model(own: Function, trainer: Any, output_dir: Any = None, *args: Any, **kwargs: Any) -> Any:
    refuse_url(output_dir, "Save the model to a disk, and copy it with `unickpt convert --to hf`.")
    with skipping_inner_saves():  # under ZeRO-3 it may save a checkpoint, which is none to resume from
        return own(trainer, output_dir, *args, **kwargs)


@contextmanager
def watching_saves(trainer: Any, best: str | None) -> Iterator[None]:
    """On the object, so that it goes around what a subclass adds. `best` is a save that its disk may have lost."""
    save, step_end = trainer._save_checkpoint, trainer._maybe_log_save_evaluate

    def end_step(*args: Any, **kwargs: Any) -> Any:
        with postponing_uploads():
            return step_end(*args, **kwargs)

    with mock.patch.multiple(
        trainer, _save_checkpoint=partial(_save, save, trainer, best), _maybe_log_save_evaluate=end_step
    ):
        yield


def _save(
    own: Function, trainer: Any, best: str | None, model: Any, trial: Any = None, *args: Any, **kwargs: Any
) -> None:
    """Older saves are removed only once every rank has finished this one."""
    folder = os.path.join(trainer._get_output_dir(trial=trial), f"checkpoint-{trainer.state.global_step}")
    new = NewSave(folder, "trainer", {"batch": get_batch(trainer)._asdict()})
    owner, name = (
        (module, "rotate_checkpoints") if hasattr(module, "rotate_checkpoints") else (trainer, "_rotate_checkpoints")
    )
    rotate, rotations = getattr(owner, name), list[Callable[[], None]]()
    with (
        saving(new, on_default_group()),
        mock.patch.object(owner, name, lambda *args, **kwargs: rotations.append(partial(rotate, *args, **kwargs))),
    ):
        own(model, trial, *args, **kwargs)
        new.best = os.path.basename(trainer.state.best_model_checkpoint or "") or best
    for rotation in rotations:
        rotation()
