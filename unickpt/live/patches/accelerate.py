"""`Accelerator.load_state`. accelerate still reads its random state, samplers and custom objects."""

import logging
import os
import re
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any
from unittest import mock

from accelerate.accelerator import Accelerator

from unickpt.distributed.torch_group import beside_default_group, on_default_group
from unickpt.errors import UnsupportedEngineError
from unickpt.live.patches import accelerate_saving, patching
from unickpt.live.patches.accelerate_data import plan_data, prepare_loader
from unickpt.live.patches.accelerate_pace import list_own_schedulers, plan_pace
from unickpt.live.patches.hf_resume import BackEnd, RequestFor, SavedFolder, open_save, resume
from unickpt.live.patches.patching import Function
from unickpt.live.patches.random_state import seed_rank
from unickpt.live.restart import job
from unickpt.live.summary import tell
from unickpt.live.training import lost_state_error
from unickpt.storage.stores import is_url

_BACK_ENDS: dict[str, BackEnd] = {"DEEPSPEED": "deepspeed", "FSDP": "fsdp"}


def install(request_for: RequestFor) -> None:
    patching.patch(Accelerator, "load_state", partial(_load_state, request_for))
    patching.patch(Accelerator, "prepare_data_loader", prepare_loader)
    accelerate_saving.install()


def _load_state(
    request_for: RequestFor, own: Function, self: Any, input_dir: Any = None, *args: Any, **kwargs: Any
) -> None:
    is_automatic = input_dir is None and self.project_configuration.automatic_checkpoint_naming
    given = accelerate_saving.get_project_saves(self) if is_automatic else input_dir
    if given is None or not self._models or self.distributed_type.name in ("MEGATRON_LM", "XLA"):
        if given is not None and is_url(os.fspath(given)):
            raise UnsupportedEngineError(
                f"{given}: cannot be resumed from a URL with Megatron-LM, XLA or no prepared model. Copy it to a disk."
            )
        own(self, input_dir, *args, **kwargs)
        return
    with ExitStack() as stack:
        request = request_for(os.path.expanduser(given))
        if saved := open_save(request, self.device, stack, is_trainers=False, is_run=is_automatic):
            _Load(self, saved, request_for, kwargs).run(lambda folder: own(self, folder, *args, **kwargs))
            accelerate_saving.continue_numbering(self, saved.path, is_newest=is_automatic)


class _Load:
    def __init__(self, accelerator: Any, saved: SavedFolder, request_for: RequestFor, kwargs: dict[str, Any]) -> None:
        self._accelerator, self._saved, self._kwargs = accelerator, saved, kwargs
        self._request = request_for(saved.path)
        self._back_end = _BACK_ENDS.get(accelerator.distributed_type.name, "ddp")
        self._module_only = kwargs.get("load_module_only", False)
        self._with_schedule = kwargs.get("load_lr_scheduler_states", True)

    def run(self, load_rest: Function) -> None:
        accelerator, saved, comm = self._accelerator, self._saved, on_default_group()
        if cause := self._explain_own_load():
            if self._back_end != saved.back_end:
                raise UnsupportedEngineError(
                    f"{saved.path}: was saved under {saved.back_end}, and this job runs under {self._back_end} with "
                    f"{cause}. Nothing was loaded. Call unickpt.load for each model, with its optimizer and the path "
                    "of its files."
                )
            saved.require_a_disk(cause)
        notes, changes = list[str](), []
        if not self._module_only:
            changes += comm.on_all_ranks(lambda: plan_data(accelerator, saved, self._request, notes))
        if not self._module_only and self._with_schedule:
            changes += comm.on_all_ranks(lambda: plan_pace(accelerator, saved, self._request, notes))
        is_loaded = not cause and self._resume()
        if saved.facts.get("processes", saved.count_random_states()) not in (0, accelerator.num_processes):
            seed_rank(job.step, accelerator.process_index)  # accelerate then restores those that it has
        self._load_rest(load_rest, is_loaded)
        self._align_accumulation()
        for change in changes:
            change()
        for note in notes:
            tell(comm, logging.WARNING, [note])

    def _explain_own_load(self) -> str:
        if self._accelerator._load_model_state_pre_hook:
            return "a load hook"
        numbered = re.compile(r"(pytorch_)?model(_fsdp)?_[1-9]|(optimizer|scheduler)_[1-9]")
        if len(self._accelerator._models) > 1 or any(map(numbered.match, (*self._saved.files, *self._saved.folders))):
            return "several models, optimizers or schedulers"
        return ""

    def _resume(self) -> bool:
        accelerator, saved, kwargs = self._accelerator, self._saved, self._kwargs
        with_optimizer = kwargs.get("load_optimizer_states", True) and not self._module_only
        if with_optimizer and accelerator._optimizers and saved.is_without_optimizer:
            raise lost_state_error(saved.path, "optimizer")
        is_adapter = hasattr(accelerator.unwrap_model(accelerator._models[0]), "peft_config")
        is_engine = self._back_end == "deepspeed"
        request = replace(
            self._request,
            tag="pytorch_model" if "pytorch_model" in saved.folders else None,
            match_strictly=kwargs.get("strict", kwargs.get("load_module_strict", not is_adapter))
            and not kwargs.get("custom_load_fn"),
            optimizer=with_optimizer,
            scheduler=self._with_schedule,
            module_only=self._module_only,
            custom_load_fn=kwargs.get("custom_load_fn"),
            needs_schedule=True,
            job_optimizer=None if is_engine else accelerator._optimizers or None,
            job_scheduler=list_own_schedulers(accelerator) or None,
            job_scaler=None if is_engine else accelerator.scaler,
        )
        return resume(accelerator._models[0], saved, request, self._back_end, accelerator.is_main_process)

    def _load_rest(self, load_rest: Function, is_loaded: bool) -> None:
        """What is loaded already is hidden from accelerate. Only its FSDP and DeepSpeed loads have collectives."""
        accelerator, saved = self._accelerator, self._saved
        hidden: dict[str, Any] = {"_models": [], "_optimizers": [], "_schedulers": []} if is_loaded else {}
        hidden |= {} if "scaler.pt" in saved.files else {"scaler": None}
        load = partial(load_rest, saved.small_files if is_loaded else saved.path)
        with mock.patch.multiple(accelerator, **hidden) if hidden else nullcontext():
            if not is_loaded and self._back_end != "ddp":
                load()
                return
            with beside_default_group(accelerator.device) as comm:
                comm.on_all_ranks(load)

    def _align_accumulation(self) -> None:
        """accelerate counts batches in each rank's random state, and steps where that count divides."""
        accelerator = self._accelerator
        batches, new = on_default_group().broadcast(accelerator.step), accelerator.gradient_accumulation_steps
        old = self._saved.facts.get("accumulation")
        accelerator.step = batches // old * new + batches % old % new if old else batches
