"""`Accelerator.load_state`. accelerate still reads its random state, samplers, scaler and custom objects."""

import os
import re
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any
from unittest import mock

from accelerate.accelerator import Accelerator
from accelerate.utils import gather_object

from unickpt.errors import UnsupportedEngineError
from unickpt.formats.notices import log
from unickpt.frameworks.huggingface.trainer_folder import describe_pace
from unickpt.live.patches import patching
from unickpt.live.patches.hf_resume import (
    BackEnd,
    RequestFor,
    detect_back_end,
    find_url,
    has_file,
    is_without_optimizer,
    needs_a_disk,
    resume,
)
from unickpt.live.patches.patching import Function
from unickpt.live.patches.saving import refusing_url_afterwards
from unickpt.live.request import Request
from unickpt.live.training import lost_state_error
from unickpt.storage import source
from unickpt.storage.local_copy import local_copy
from unickpt.storage.source import absolute

_BACK_ENDS: dict[str, BackEnd] = {"DEEPSPEED": "deepspeed", "FSDP": "fsdp"}


def install(request_for: RequestFor) -> None:
    patching.patch(Accelerator, "load_state", partial(_load_state, request_for))
    patching.patch(Accelerator, "save_state", _save_state)


def _save_state(own: Function, self: Any, output_dir: Any = None, *args: Any, **kwargs: Any) -> Any:
    is_automatic = self.project_configuration.automatic_checkpoint_naming
    with refusing_url_afterwards(self.project_dir if is_automatic else output_dir):
        return own(self, output_dir, *args, **kwargs)


def _load_state(
    request_for: RequestFor, own: Function, self: Any, input_dir: Any = None, *args: Any, **kwargs: Any
) -> None:
    if url := find_url(_latest(self) if input_dir is None else input_dir):
        _load_from_url(self, request_for, url, lambda copy: own(self, copy, *args, **kwargs), kwargs)
        return
    if (folder := _folder(self, input_dir)) is None or _is_beyond_us(self):
        own(self, input_dir, *args, **kwargs)
        return
    back_end, saved_by, cause = _back_end(self), detect_back_end(folder), _beyond_one_model(self, folder)
    _require_same_pace(self, request_for(folder), kwargs)
    if cause and back_end != saved_by:
        raise UnsupportedEngineError(
            f"{folder}: was saved under {saved_by}, and this job runs under {back_end} with {cause}. Nothing "
            "was loaded. Call unickpt.load for each model, with its optimizer and the path of its files."
        )
    is_ours = not cause and not back_end == saved_by == "deepspeed"  # that continues to the engine's `load_checkpoint`
    is_loaded = is_ours and _resume(self, request_for, folder, kwargs)
    with _only_the_rest(self, folder) if is_loaded else nullcontext():
        own(self, folder, *args, **kwargs)


def _load_from_url(self: Any, request_for: RequestFor, url: str, load_rest: Function, kwargs: dict[str, Any]) -> None:
    if cause := "Megatron-LM, XLA or no prepared model" if _is_beyond_us(self) else _beyond_one_model(self, url):
        raise needs_a_disk(url, cause)
    _require_same_pace(self, request_for(url), kwargs)
    own_files = rf"(scaler|sampler|dl_state_dict|custom_checkpoint)[\w.]*|random_states_{self.process_index}\.pkl"
    if _back_end(self) == detect_back_end(url) == "deepspeed":  # as from a disk, accelerate calls the engine
        load = self._models[0].load_checkpoint
        from_url = mock.patch.object(self._models[0], "load_checkpoint", lambda _, *args, **kw: load(url, *args, **kw))
        if _own_schedulers(self) and not has_file(url, "scheduler.bin"):
            raise lost_state_error(url, "learning rate scheduler")
        with local_copy(url, rf"{own_files}|scheduler\.bin") as copy, from_url:
            load_rest(copy)
        return
    with local_copy(url, own_files) as copy:
        _resume(self, request_for, url, kwargs)
        with _only_the_rest(self, copy):
            load_rest(copy)


def _back_end(self: Any) -> BackEnd:
    return _BACK_ENDS.get(self.distributed_type.name, "ddp")


def _is_beyond_us(self: Any) -> bool:
    return not self._models or self.distributed_type.name in ("MEGATRON_LM", "XLA")


def _only_the_rest(self: Any, folder: str) -> AbstractContextManager[object]:
    """Hides from accelerate's own load what is loaded already."""
    scaler = self.scaler if has_file(folder, "scaler.pt") else None
    return mock.patch.multiple(self, _models=[], _optimizers=[], _schedulers=[], scaler=scaler)


def _own_schedulers(self: Any) -> list[Any]:
    return [each for each in self._schedulers if type(each).__name__ != "DeepSpeedSchedulerWrapper"]


def _resume(self: Any, request_for: RequestFor, folder: str, kwargs: dict[str, Any]) -> bool:
    back_end = _back_end(self)
    module_only = kwargs.get("load_module_only", False)
    with_optimizer = kwargs.get("load_optimizer_states", True) and not module_only
    if with_optimizer and self._optimizers and is_without_optimizer(folder):
        raise lost_state_error(folder, "optimizer")
    request = replace(
        request_for(folder),
        match_strictly=kwargs.get(
            "strict", kwargs.get("load_module_strict", not hasattr(self.unwrap_model(self._models[0]), "peft_config"))
        ),
        optimizer=with_optimizer,
        scheduler=kwargs.get("load_lr_scheduler_states", True),
        module_only=module_only,
        custom_load_fn=kwargs.get("custom_load_fn"),
        needs_schedule=True,
        job_optimizer=None if back_end == "deepspeed" else self._optimizers or None,
        job_scheduler=_own_schedulers(self) or None,
    )
    return resume(self._models[0], request, back_end, self.is_main_process)


def _folder(self: Any, input_dir: Any) -> str | None:
    """None where accelerate has an error of its own to raise."""
    if input_dir is None:
        return _latest(self)
    return folder if source.is_folder(folder := absolute(os.path.expanduser(input_dir))) else None


def _latest(self: Any) -> str | None:
    if not self.project_configuration.automatic_checkpoint_naming:
        return None
    parent = os.path.join(self.project_dir, "checkpoints")
    parent = find_url(parent) or absolute(parent)
    names = source.list_folder(parent).folders if source.is_folder(parent) else []
    numbered = {int(match[0]): name for name in names if (match := re.search("[0-9]+", name))}
    return os.path.join(parent, numbered[max(numbered)]) if numbered else None


def _beyond_one_model(self: Any, folder: str) -> str:
    if self._load_model_state_pre_hook:
        return "a load hook"
    names = [name for names in source.list_folder(folder) for name in names]
    if len(self._models) > 1 or any(
        re.match(r"(pytorch_)?model(_fsdp)?_[1-9]|(optimizer|scheduler)_[1-9]", n) for n in names
    ):
        return "several models, optimizers or schedulers"
    return ""


def _require_same_pace(self: Any, request: Request, kwargs: dict[str, Any]) -> None:
    """accelerate steps a scheduler once for each process, so another number of them changes the schedule."""
    is_scaled = any(
        getattr(each, "step_with_optimizer", False) and not each.split_batches
        for each in self._schedulers
        if type(each).__name__ == "AcceleratedScheduler"
    )
    if not is_scaled or kwargs.get("load_module_only") or not kwargs.get("load_lr_scheduler_states", True):
        return
    own = [name for name in source.list_folder(os.fspath(request.load_dir)).files if name.startswith("random_states_")]
    saved, notes = len(set(gather_object(own))), list[str]()  # each node may have only its own ranks' files
    if saved not in (0, self.num_processes):
        change = f"The schedule was saved by {saved} processes, and this job has {self.num_processes}."
        request.permit_change(change, describe_pace(saved, self.num_processes), notes)
    if notes and self.is_main_process:
        log.warning(f"unickpt: {describe_pace(saved, self.num_processes)}")
