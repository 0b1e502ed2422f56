"""`Trainer.train(resume_from_checkpoint=...)`. The Trainer still reads its own state, random state and scaler."""

import os
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

import transformers.trainer as module

from unickpt.errors import CheckpointNotFoundError, ModelMismatchError, listed
from unickpt.formats.notices import log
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
from unickpt.live.patches.saving import refuse_url
from unickpt.live.training import lost_state_error
from unickpt.storage import source
from unickpt.storage.local_copy import local_copy

_LOAD_MODEL, _LOAD_REST = "_load_from_checkpoint", "_load_optimizer_and_scheduler"


def install(request_for: RequestFor) -> None:
    hooks = _Hooks(request_for)
    patching.patch(module.Trainer, "train", hooks.train)
    patching.patch(module.Trainer, _LOAD_MODEL, hooks.load_model)
    patching.patch(module.Trainer, _LOAD_REST, hooks.load_rest)
    patching.patch(module.Trainer, "_issue_warnings_after_load", hooks.check_own_load)
    patching.patch(module.Trainer, "_load_best_model", hooks.load_best)
    patching.patch(module, "deepspeed_load_checkpoint", hooks.load_engine)


@dataclass
class _Run:
    """One call of `train`."""

    trainer: Any
    urls: dict[str, str] = field(default_factory=dict)  # by the local copy of its own files that the Trainer gets
    is_model_due: bool = False  # its load waits for the optimizer
    has_optimizer: bool = False  # it came with the model

    @property
    def back_end(self) -> BackEnd:
        return "deepspeed" if self.trainer.is_deepspeed_enabled else "fsdp" if self.trainer.is_fsdp_enabled else "ddp"


class _Hooks:
    """Each gets the Trainer's own function first. The Trainer loads in two steps, and unickpt in one."""

    def __init__(self, request_for: RequestFor) -> None:
        self._request_for = request_for
        self._runs: list[_Run] = []

    def _run_of(self, trainer: Any) -> _Run | None:
        is_torch = not module.is_sagemaker_mp_enabled() and not module.is_torch_xla_available()
        return next((run for run in reversed(self._runs) if run.trainer is trainer and is_torch), None)

    def train(self, own: Function, trainer: Any, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            self._runs.append(run := _Run(trainer))
            stack.callback(self._runs.pop)
            refuse_url(trainer.args.output_dir)
            if url := find_url(resume_from_checkpoint):
                self._require_loadable(trainer, url)
                own_files = rf"trainer_state\.json|scaler\.pt|rng_state(_{trainer.args.process_index})?\.pth"
                resume_from_checkpoint = stack.enter_context(local_copy(url, own_files))
                run.urls[resume_from_checkpoint] = url
            return own(trainer, resume_from_checkpoint, *args, **kwargs)

    def _require_loadable(self, trainer: Any, url: str) -> None:
        if self._run_of(trainer) is None:
            raise needs_a_disk(url, "XLA or SageMaker's model parallelism")
        if name := next((name for name in (_LOAD_MODEL, _LOAD_REST) if _is_overridden(trainer, name)), None):
            raise needs_a_disk(url, f"{type(trainer).__name__}, which has a {name} of its own")
        if not has_file(url, module.TRAINER_STATE_NAME):
            raise CheckpointNotFoundError(
                f"{url}: has no {module.TRAINER_STATE_NAME}. Give the folder of one step, such as checkpoint-500."
            )

    def _require_training_state(self, run: _Run, folder: str) -> None:
        """Where it finds no optimizer or no scheduler, the Trainer skips both and continues counting its steps."""
        folder, trainer, notes = run.urls.get(folder, folder), run.trainer, list[str]()
        if not source.is_folder(source.absolute(folder)) or _is_overridden(trainer, _LOAD_REST):
            return
        if is_without_optimizer(folder):
            request = self._request_for(folder)
            replace(request, strict=request.strict and not trainer.args.save_only_model).permit_change(
                "The folder holds no optimizer, so the job's is reset.",
                "If it is a copy, see that it is whole. A new run takes the weights with from_pretrained.",
                notes,
            )
            if trainer.is_world_process_zero():
                log.warning(f"unickpt: {folder}: {notes[0]}")
        elif detect_back_end(folder) == run.back_end != "deepspeed" and has_file(folder, module.TRAINER_STATE_NAME):
            if not has_file(folder, module.SCHEDULER_NAME):
                raise lost_state_error(folder, "learning rate scheduler")

    def _resume(self, run: _Run, folder: str, with_optimizer: bool) -> bool:
        trainer, request = run.trainer, self._request_for(run.urls.get(folder, folder))
        is_engine = run.back_end == "deepspeed"
        has_state = with_optimizer and not is_without_optimizer(os.fspath(request.load_dir))
        request = replace(
            request,
            match_strictly=not module._is_peft_model(trainer.model),
            optimizer=has_state,
            scheduler=has_state or has_file(os.fspath(request.load_dir), module.SCHEDULER_NAME),
            module_only=not with_optimizer,
            needs_schedule=has_state,
            job_optimizer=trainer.optimizer if with_optimizer and not is_engine else None,
            job_scheduler=trainer.lr_scheduler
            if with_optimizer and not _is_the_engines(trainer.lr_scheduler)
            else None,
        )
        job = trainer.model_wrapped if is_engine else trainer.model
        return resume(job, request, run.back_end, trainer.is_world_process_zero())

    def load_model(self, own: Function, trainer: Any, resume_from_checkpoint: str, model: Any = None) -> None:
        folder = os.fspath(resume_from_checkpoint)
        if (run := self._run_of(trainer)) is None:
            own(trainer, resume_from_checkpoint, model)
            return
        self._require_training_state(run, folder)
        if run.back_end == "ddp" and not any(_is_overridden(trainer, name) for name in (_LOAD_MODEL, _LOAD_REST)):
            run.is_model_due = True
        else:  # under FSDP the optimizer exists by now
            if self._resume(run, folder, with_optimizer=run.back_end == "fsdp"):
                run.has_optimizer = run.back_end == "fsdp"
            else:
                own(trainer, resume_from_checkpoint, model)

    def load_engine(self, own: Function, engine: Any, folder: str, *args: Any, **kwargs: Any) -> None:
        """A folder of DeepSpeed's on a disk goes its usual way, which ends in the engine's `load_checkpoint`."""
        run = next((run for run in reversed(self._runs) if run.trainer.model_wrapped is engine), None)
        if run and (folder in run.urls or _is_from_another(folder, "deepspeed")):
            self._require_training_state(run, os.fspath(folder))
            run.has_optimizer = self._resume(run, os.fspath(folder), with_optimizer=True)
        else:
            own(engine, folder, *args, **kwargs)

    def load_rest(self, own: Function, trainer: Any, checkpoint: str | None) -> None:
        run = self._run_of(trainer)
        if run and run.has_optimizer:
            return
        if run and checkpoint and run.back_end != "deepspeed":
            if _is_overridden(trainer, _LOAD_MODEL):
                self._require_training_state(run, os.fspath(checkpoint))
            # Where a subclass has loaded the model, it may have changed the weights since.
            is_ours = run.is_model_due or detect_back_end(checkpoint) != run.back_end
            if is_ours and self._resume(run, os.fspath(checkpoint), with_optimizer=True):
                return
            if run.is_model_due:
                patching.get_original(module.Trainer, _LOAD_MODEL)(trainer, checkpoint)
        own(trainer, checkpoint)

    def check_own_load(self, own: Function, trainer: Any, result: Any) -> None:
        """The Trainer's own load only warns of the parameters that it has skipped."""
        if self._run_of(trainer) and (missing := set(result.missing_keys)):
            tensors = trainer.model.state_dict(keep_vars=True)
            loaded = {id(each) for name, each in tensors.items() if name not in missing}  # a tied one has several names
            trained = {name: each for name, each in tensors.items() if getattr(each, "requires_grad", False)}
            if skipped := [name for name, each in trained.items() if id(each) not in loaded]:
                raise ModelMismatchError(
                    f"The Trainer's own load found no weights for {listed(skipped)}. The job is partly loaded: do not "
                    "train with it. Build the model that was saved, or load it with from_pretrained."
                )
        own(trainer, result)

    def load_best(self, own: Function, trainer: Any) -> None:
        """The best step may be before the move to this back end."""
        run, folder = _Run(trainer), trainer.state.best_model_checkpoint
        if _is_from_another(folder, run.back_end):
            self._resume(run, folder, with_optimizer=False)
        else:
            own(trainer)


def _is_from_another(folder: str, back_end: BackEnd) -> bool:
    """Of a folder that is gone, the Trainer has its own words."""
    return source.is_folder(source.absolute(folder)) and detect_back_end(folder) != back_end


def _is_overridden(trainer: Any, name: str) -> bool:
    return getattr(getattr(trainer, name), "__func__", None) is not getattr(module.Trainer, name)


def _is_the_engines(scheduler: Any) -> bool:
    return type(scheduler).__name__ == "DeepSpeedSchedulerWrapper"
