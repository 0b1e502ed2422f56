"""`Trainer.train(resume_from_checkpoint=...)`. The Trainer still reads its own state and random state."""

import logging
import os
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import transformers.trainer as module

from unickpt.distributed.torch_group import beside_default_group, on_default_group
from unickpt.errors import CheckpointNotFoundError, ModelMismatchError, UnsupportedEngineError, listed
from unickpt.live.patches import hf_saving, last_checkpoint, patching
from unickpt.live.patches.hf_batch import BatchKeeper
from unickpt.live.patches.hf_resume import BackEnd, MissingFolderError, RequestFor, SavedFolder, open_save, resume
from unickpt.live.patches.patching import Function
from unickpt.live.patches.random_state import seed_rank
from unickpt.live.restart import job
from unickpt.live.summary import tell
from unickpt.live.training import lost_state_error
from unickpt.storage import stores
from unickpt.storage.local_copy import local_copy
from unickpt.storage.source import absolute

_LOAD_MODEL, _LOAD_REST = "_load_from_checkpoint", "_load_optimizer_and_scheduler"


def install(request_for: RequestFor) -> None:
    hooks = _Hooks(request_for)
    methods: dict[str, Function] = {
        "train": hooks.train,
        "set_initial_training_values": hooks.check_data,
        _LOAD_MODEL: hooks.load_model,
        _LOAD_REST: hooks.load_rest,
        "_load_scaler": hooks.load_scaler,
        "_load_rng_state": hooks.load_random_state,
        "_issue_warnings_after_load": hooks.check_own_load,
        "_load_best_model": hooks.load_best,
        "_finalize_training": hooks.find_best,
    }
    for name in filter(partial(hasattr, module.Trainer), methods):
        patching.patch(module.Trainer, name, methods[name])
    patching.patch(module, "deepspeed_load_checkpoint", hooks.load_engine)
    hf_saving.install()


@dataclass
class _Run:
    """One call of `train` that resumes."""

    trainer: Any
    saved: SavedFolder
    batch: BatchKeeper
    is_model_due: bool = False  # its load waits for the optimizer
    has_optimizer: bool = False  # it came with the model


def _get_back_end(trainer: Any) -> BackEnd:
    return "deepspeed" if trainer.is_deepspeed_enabled else "fsdp" if trainer.is_fsdp_enabled else "ddp"


def _is_torch() -> bool:
    return not module.is_sagemaker_mp_enabled() and not module.is_torch_xla_available()


class _Hooks:
    """Each gets the Trainer's own function first. The Trainer loads in two steps, and unickpt in one."""

    def __init__(self, request_for: RequestFor) -> None:
        self._request_for = request_for
        self._runs: list[_Run] = []

    def _run_of(self, trainer: Any) -> _Run | None:
        return next((run for run in reversed(self._runs) if run.trainer is trainer), None)

    def train(self, own: Function, trainer: Any, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        hf_saving.refuse_output_url(trainer.args)
        if not _is_torch():
            if isinstance(resume_from_checkpoint, str) and stores.is_url(resume_from_checkpoint):
                raise UnsupportedEngineError(f"{resume_from_checkpoint}: XLA and SageMaker resume only from a disk.")
            return own(trainer, resume_from_checkpoint, *args, **kwargs)
        with ExitStack() as stack:
            saved = self._open(trainer, resume_from_checkpoint, stack)
            stack.enter_context(hf_saving.watching_saves(trainer, saved.best if saved else None))
            if saved is None:
                return own(trainer, None, *args, **kwargs)
            if name := next((name for name in (_LOAD_MODEL, _LOAD_REST) if _reads_by_itself(trainer, name)), None):
                saved.require_a_disk(f"{type(trainer).__name__}, which has a {name} of its own")
                saved.small_files = saved.path
            self._require_training_state(trainer, saved)
            batch = on_default_group().on_all_ranks(lambda: BatchKeeper(trainer, saved, self._request_for(saved.path)))
            batch.keep()
            self._runs.append(_Run(trainer, saved, batch))
            stack.callback(self._runs.pop)
            return own(trainer, saved.small_files, *args, **kwargs)

    def _open(self, trainer: Any, given: Any, stack: ExitStack) -> SavedFolder | None:
        """A script that has found nothing on its disk asks for no resume, though another node or the mirror has one."""
        comm, mirror, output = on_default_group(), job.mirror, trainer.args.output_dir
        run = last_checkpoint.find_run(given)
        if any(comm.gather(run is not None)):
            given = True
        elif mirror and not mirror.holds_this_run and _is_outside(given, output, mirror.url):
            mirror.connect(comm)
            folders = comm.on_rank0(lambda: {save.folder for save in mirror.bucket.list_records()[:1]})
            if folders and (given is None or not folders.isdisjoint(comm.gather(absolute(output)))):
                tell(comm, logging.WARNING, [f"{mirror.url} has saves already, so this is a restart of their run."])
                given = True
        if not given:
            return None
        run = run or (output if given is True else None)
        is_run = run is not None or absolute(given) in (absolute(output), mirror and mirror.url)
        saved = open_save(self._request_for(run or given), trainer.args.device, stack, is_trainers=True, is_run=is_run)
        if saved and module.TRAINER_STATE_NAME not in saved.files:
            raise CheckpointNotFoundError(
                f"{saved.path}: has no {module.TRAINER_STATE_NAME}, so it is no finished save of the Trainer's. Give "
                "the run's folder, or resume_from_checkpoint=True, for the newest that is."
            )
        return saved

    def _require_training_state(self, trainer: Any, saved: SavedFolder) -> None:
        """Where it finds no optimizer or no scheduler, the Trainer skips both and continues counting its steps."""
        notes = list[str]()
        if _reads_by_itself(trainer, _LOAD_REST):
            return
        if saved.is_without_optimizer:
            request = self._request_for(saved.path)
            replace(request, strict=request.strict and not trainer.args.save_only_model).permit_change(
                "The folder holds no optimizer, so the job's is reset.",
                "If it is a copy, see that it is whole. A new run takes the weights with from_pretrained.",
                notes,
            )
            tell(on_default_group(), logging.WARNING, [f"{saved.path}: {notes[0]}"])
        elif saved.back_end == _get_back_end(trainer) != "deepspeed" and module.SCHEDULER_NAME not in saved.files:
            raise lost_state_error(saved.path, "learning rate scheduler")

    def check_data(self, own: Function, trainer: Any, args: Any, dataloader: Any, *more: Any, **kwargs: Any) -> Any:
        if run := self._run_of(trainer):
            comm = on_default_group()
            comm.on_all_ranks(lambda: run.batch.check_data(dataloader))
            while run.batch.notes:
                tell(comm, logging.WARNING, [run.batch.notes.pop(0)])
        epochs, *rest, steps = own(trainer, args, dataloader, *more, **kwargs)
        return 0 if run and run.batch.step >= steps else epochs, *rest, steps  # or it takes one step past its end

    def _resume(self, trainer: Any, saved: SavedFolder, with_optimizer: bool) -> bool:
        back_end = _get_back_end(trainer)
        is_engine, has_state = back_end == "deepspeed", with_optimizer and not saved.is_without_optimizer
        request = replace(
            self._request_for(saved.path),
            match_strictly=not module._is_peft_model(trainer.model),
            optimizer=has_state,
            scheduler=has_state or module.SCHEDULER_NAME in saved.files,
            module_only=not with_optimizer,
            needs_schedule=has_state,
            job_optimizer=trainer.optimizer if with_optimizer and not is_engine else None,
            job_scheduler=trainer.lr_scheduler
            if with_optimizer and not _is_the_engines(trainer.lr_scheduler)
            else None,
            job_scaler=None if is_engine else getattr(trainer.accelerator, "scaler", None),
        )
        model = trainer.model_wrapped if is_engine else trainer.model
        return resume(model, saved, request, back_end, trainer.is_world_process_zero())

    def load_model(self, own: Function, trainer: Any, resume_from_checkpoint: str, model: Any = None) -> None:
        if (run := self._run_of(trainer)) is None:
            own(trainer, resume_from_checkpoint, model)
            return
        back_end = _get_back_end(trainer)
        if back_end == "ddp" and not any(_reads_by_itself(trainer, name) for name in (_LOAD_MODEL, _LOAD_REST)):
            run.is_model_due = True
        elif self._resume(trainer, run.saved, with_optimizer=back_end == "fsdp"):  # under FSDP the optimizer exists
            run.has_optimizer = back_end == "fsdp"
        else:
            _load_by(own, trainer, run.saved.path, model)

    def load_engine(self, own: Function, engine: Any, folder: str, *args: Any, **kwargs: Any) -> None:
        run = next((run for run in reversed(self._runs) if run.trainer.model_wrapped is engine), None)
        if run and os.fspath(folder) == run.saved.small_files and not run.has_optimizer:
            run.has_optimizer = self._resume(run.trainer, run.saved, with_optimizer=True)
        else:
            own(engine, folder, *args, **kwargs)

    def load_rest(self, own: Function, trainer: Any, checkpoint: str | None) -> None:
        if (run := self._run_of(trainer)) is None or checkpoint is None:
            own(trainer, checkpoint)
            return
        # Where a subclass has loaded the model, it may have changed the weights since.
        is_ours = run.is_model_due or run.saved.back_end != _get_back_end(trainer)
        if run.has_optimizer or (is_ours and self._resume(trainer, run.saved, with_optimizer=True)):
            return
        if run.is_model_due:
            _load_by(patching.get_original(module.Trainer, _LOAD_MODEL), trainer, run.saved.path)
        _load_by(own, trainer, run.saved.path)

    def load_scaler(self, own: Function, trainer: Any, checkpoint: str | None) -> None:
        """The Trainer would give scaler.pt to a job that has no scaler. An engine has taken it as its loss scale."""
        if self._run_of(trainer) is None:
            own(trainer, checkpoint)
        elif getattr(trainer.accelerator, "scaler", None):
            on_default_group().on_all_ranks(partial(own, trainer, checkpoint))

    def load_random_state(self, own: Function, trainer: Any, checkpoint: str | None) -> None:
        if (run := self._run_of(trainer)) is None or checkpoint is None:
            own(trainer, checkpoint)
            return
        rank, world_size, saved = trainer.args.process_index, trainer.args.world_size, run.saved

        def load() -> None:
            name = f"rng_state_{rank}.pth" if world_size > 1 else "rng_state.pth"
            if saved.count_random_states() not in (0, world_size):  # a device may be new even where the rank is not
                seed_rank(run.batch.step, rank)
            others = [each for each in ("rng_state.pth", "rng_state_0.pth") if each in saved.files and rank == 0]
            if name in saved.files or not others:
                own(trainer, checkpoint)
                return
            with local_copy(absolute(checkpoint), {name: others[0]}) as copy:
                own(trainer, copy)

        on_default_group().on_all_ranks(load)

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

    def find_best(self, own: Function, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        """The Trainer forgets a best step that is not on its disk, and would end with the last one's weights."""
        run, state = self._run_of(trainer), trainer.state
        if job.mirror and run and run.saved.best and trainer.args.load_best_model_at_end:
            if best := next(filter(None, on_default_group().gather(state.best_model_checkpoint)), None):
                state.best_model_checkpoint = best
            else:
                self._load_weights(trainer, f"{trainer.args.output_dir}/{run.saved.best}", None)
        return own(trainer, *args, **kwargs)

    def load_best(self, own: Function, trainer: Any) -> None:
        """The best step may be before the move to this back end."""
        if _is_torch() and (self._run_of(trainer) or _skips_renamed(trainer)):
            self._load_weights(trainer, trainer.state.best_model_checkpoint, own)
        else:
            own(trainer)

    def _load_weights(self, trainer: Any, folder: str, own: Function | None) -> None:
        with ExitStack() as stack:
            saved = None
            with suppress(*[MissingFolderError] if own else []):  # of a folder that is gone, it has its own words
                saved = open_save(self._request_for(folder), trainer.args.device, stack, is_trainers=True)
            is_ours = saved and (
                own is None
                or _skips_renamed(trainer)
                or saved.path != saved.small_files
                or saved.back_end != _get_back_end(trainer)
            )
            if not (saved and is_ours and self._resume(trainer, saved, with_optimizer=False)):
                trainer.state.best_model_checkpoint = saved.path if saved and not own else folder
                (own or patching.get_original(module.Trainer, "_load_best_model"))(trainer)


def _is_outside(given: Any, *folders: str) -> bool:
    """Whether it names no save of this run's, but none at all or the one that the run began from."""
    if given is None or isinstance(given, bool):
        return given is None
    return not f"{absolute(given)}/".startswith(tuple(f"{absolute(folder)}/" for folder in folders))


def _skips_renamed(trainer: Any) -> bool:
    """Whether the Trainer's own load would skip the tensors that `save_pretrained` has named otherwise."""
    with suppress(ImportError):  # before transformers 5
        from unickpt.models.tracing import is_saved_otherwise

        is_plain = _get_back_end(trainer) == "ddp" and isinstance(trainer.model, module.PreTrainedModel)
        return is_plain and is_saved_otherwise(trainer.model)
    return False


def _load_by(own: Function, trainer: Any, *args: Any) -> None:
    """Under DDP the Trainer's own load has no collectives, so an error on one rank would leave the others waiting."""
    if _get_back_end(trainer) != "ddp":
        own(trainer, *args)
        return
    with beside_default_group(trainer.args.device) as comm:
        comm.on_all_ranks(partial(own, trainer, *args))


def _reads_by_itself(trainer: Any, name: str) -> bool:
    """Whether a subclass may read the weights or the optimizer. TRL's trainers only add small files."""
    own = getattr(module.Trainer, name)
    methods = [vars(kind)[name] for kind in type(trainer).__mro__ if name in vars(kind)]
    methods += [vars(trainer)[name]] if name in vars(trainer) else []
    return any(each is not own and not getattr(each, "__module__", "").startswith("trl.") for each in methods)


def _is_the_engines(scheduler: Any) -> bool:
    return type(scheduler).__name__ == "DeepSpeedSchedulerWrapper"
