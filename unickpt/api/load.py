"""The ways into a live job. torch is imported on first use, and a trainer only by the job."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from unickpt.core.edits import Rename
from unickpt.errors import UsageError
from unickpt.live.patches import last_checkpoint, lightning, patching
from unickpt.live.request import Loaded, Request
from unickpt.sharding.rules import load_rules
from unickpt.storage.source import PathLike


def load(
    engine: Any,
    load_dir: PathLike,
    tag: str | None = None,
    load_module_strict: bool = True,
    load_optimizer_states: bool = True,
    load_lr_scheduler_states: bool = True,
    load_module_only: bool = False,
    custom_load_fn: Callable[..., object] | None = None,
    *,
    optimizer: Any = None,
    lr_scheduler: Any = None,
    scaler: Any = None,
    ema: Any = None,
    fallback: int | None = None,
    rules: PathLike | None = None,
    rename: Rename | None = None,
    family: PathLike | None = None,
    trust: Iterable[str] = (),
    verify: bool = True,
    strict: bool = True,
    grow: bool = False,
) -> Loaded:
    """Resume a live job from a checkpoint of any world size, layout and format. Every rank has to call it.

        path, client_state = unickpt.load(model, "checkpoints", optimizer=optimizer, lr_scheduler=scheduler)

    Args:
        engine: A DeepSpeed engine; a torch module: plain, under DDP or FSDP2, or on the meta device; a
            Megatron-Core model; or a list of this rank's pipeline stages or model chunks.
        load_dir: The checkpoint, or a run's folder, of which the newest whole save is taken. It may be a URL.
        tag: Which checkpoint of a save directory.
        load_module_strict: False allows missing and unexpected tensors.
        load_optimizer_states: False leaves the optimizer's state as it is.
        load_lr_scheduler_states: False leaves the scheduler as it is.
        load_module_only: Load the weights alone.
        custom_load_fn: Called as `custom_load_fn(src=state_dict, dst=module)`, in place of `load_state_dict`.
        optimizer: A torch module's optimizer, or a list of them. An engine has its own.
        lr_scheduler: Likewise its scheduler, or a list of them.
        scaler: Likewise its `GradScaler`.
        ema: A module or a dict of tensors, for the average of the weights that the run saved beside its model.
            Without it that comes back in the client state.
        fallback: If a run's newest save is damaged, how many before it may be tried. By default `install`'s, or 0.
        rules: A TOML file that says how TP shards the tensors, where the checkpoint does not.
        rename: From names in the checkpoint, or their first parts, to the model's. A dict or a function.
        family: A TOML file that describes a model of none of the built-in families.
        trust: The names of further classes that may be rebuilt from the checkpoint's pickles, such as "my.Config".
        verify: False skips the checksums.
        strict: False only warns where files do not seem to belong together, and of changes that you may mean.
        grow: A tensor may be longer in the job than in the checkpoint, as after adding tokens.

    Returns:
        The path that was loaded and the client state, or `(None, None)` on a first launch.

    Raises:
        CheckpointNotFoundError, AmbiguousCheckpointError: The path holds no checkpoint, or several.
        DamagedCheckpointError: Files are missing or corrupt, or do not belong together.
        UnsupportedCheckpointError: The files are intact, but the result would not be right.
        PlacementError: A rule is wrong, or a tensor has no TP sharding rule.
        ModelMismatchError: The job's model, optimizer or scheduler is not the saved one.
        UnsupportedEngineError: The job keeps its state in a way that unickpt cannot fill.
        UnsafeCheckpointError: The checkpoint names a class that is not trusted.

    All of these derive from `UnickptError`, and every rank raises the same one. The job is then unchanged, unless the
    message says that it is partly loaded, as after a wrong checksum.
    """
    from unickpt.live.load import load_into

    if hasattr(tag, "param_groups"):
        raise UsageError("The third argument is the tag. Pass the optimizer as optimizer=.")
    if grow and custom_load_fn:
        raise UsageError("grow=True keeps the job's new rows, which a custom_load_fn would overwrite. Leave one out.")
    request = Request(
        load_dir=load_dir,
        tag=None if tag is None else str(tag),
        match_strictly=load_module_strict and custom_load_fn is None,
        optimizer=load_optimizer_states and not load_module_only,
        scheduler=load_lr_scheduler_states,
        module_only=load_module_only,
        custom_load_fn=custom_load_fn,
        rules=rules,
        rename=rename or {},
        trust=_names(trust),
        verify=verify,
        strict=strict,
        family=family,
        job_optimizer=optimizer,
        job_scheduler=lr_scheduler,
        job_scaler=scaler,
        job_average=ema,
        grow=grow,
        fallback=None if fallback is None else _count("fallback", fallback, 0),
    )
    return load_into(engine, request)


def storage_reader(
    path: PathLike,
    tag: str | None = None,
    *,
    rules: PathLike | None = None,
    weights_only: bool = False,
    base: PathLike | None = None,
    trust: Iterable[str] = (),
    verify: bool = True,
    strict: bool = True,
) -> Any:
    """Make any checkpoint a source for `dcp.load(state, storage_reader=...)`, under the keys that the job asks for.

    Args:
        path: The checkpoint, or a folder above it. It may be a URL.
        tag: Which checkpoint of a save directory. By default the one that `latest` names.
        rules: A TOML file that says how TP shards the tensors, where the checkpoint does not.
        weights_only: Offer no optimizer state.
        base: A folder with the model's config.json, where the names have to be translated and the source has none.
        trust: The names of further classes that DCP may rebuild from the checkpoint's pickles.
        verify: False skips the checksums.
        strict: False only warns where files do not seem to belong together.

    Returns:
        A `torch.distributed.checkpoint.StorageReader`.

    Raises:
        CheckpointNotFoundError, AmbiguousCheckpointError: The path holds no checkpoint, or several.
        DamagedCheckpointError: Files are missing or corrupt, or do not belong together.
        UnsupportedCheckpointError: The files are intact, but the result would not be right.
        PlacementError: A rule is wrong, or a tensor has no TP sharding rule.
    """
    from unickpt.api.for_dcp import make_reader

    return make_reader(path, tag, rules, weights_only, base, _names(trust), verify, strict)


def install(
    *,
    rules: PathLike | None = None,
    rename: Rename | None = None,
    family: PathLike | None = None,
    trust: Iterable[str] = (),
    verify: bool = True,
    strict: bool = True,
    grow: bool = False,
    fallback: int = 0,
    mirror: str | None = None,
    keep: int | None = None,
) -> None:
    """Make DeepSpeed, the Trainer, accelerate, Lightning and Megatron-LM resume through `load`.

    Call it on every rank, before or after importing them. Calling it again replaces the options.

    Args:
        rules: A TOML file that says how TP shards the tensors, where the checkpoint does not.
        rename: From names in the checkpoint, or their first parts, to the model's. A dict or a function.
        family: A TOML file that describes a model of none of the built-in families.
        trust: The names of further classes that may be rebuilt from the checkpoint's pickles, such as "my.Config".
        verify: False skips the checksums.
        strict: False only warns where files do not seem to belong together, and of changes that you may mean.
        grow: A tensor may be longer in the job than in the checkpoint, as after adding tokens.
        fallback: If a run's newest save is damaged, how many before it may be tried.
        mirror: An s3:// URL. Each finished save is uploaded there in the background, and a restart looks there too.
        keep: How many saves the mirror keeps. By default all.

    Raises:
        PlacementError, UsageError: The rules file, the family's file or an option is wrong.
    """
    from unickpt.live import restart
    from unickpt.live.mirror import Mirror
    from unickpt.models.family_loading import load_families

    if keep is not None and mirror is None:
        raise UsageError("keep (--keep) removes older saves from the mirror, and there is none. Give one, or no keep.")
    fallback = _count("fallback", fallback, 0)
    uploader = None if mirror is None else Mirror(mirror, keep if keep is None else _count("keep", keep, 1))
    load_rules(rules)  # a mistake shows now, not once the model has been built
    load_families(family)
    options: dict[str, Any] = {"rules": rules, "rename": rename or {}, "trust": _names(trust)}
    options |= {"verify": verify, "strict": strict, "family": family, "grow": grow}

    def request_for(folder: str) -> Request:
        return Request(folder, **options)

    def patch_deepspeed() -> None:
        from unickpt.live.patches import deepspeed

        deepspeed.install(partial(load, **options))

    def patch_trainer() -> None:
        from unickpt.live.patches import hf_trainer

        hf_trainer.install(request_for)

    def patch_accelerate() -> None:
        from unickpt.live.patches import accelerate

        accelerate.install(request_for)

    def patch_megatron() -> None:
        from unickpt.live.patches import megatron_core

        megatron_core.install(request_for)

    def patch_dcp() -> None:
        from unickpt.live.patches import dcp

        dcp.install()

    patching.undo_all()
    restart.configure(fallback, uploader)
    patching.run_after_import("deepspeed", patch_deepspeed)
    patching.run_after_import("transformers.trainer", patch_trainer)
    patching.run_after_import("transformers.trainer_utils", last_checkpoint.install)
    patching.run_after_import("accelerate", patch_accelerate)
    patching.run_after_import("megatron.training.checkpointing", patch_megatron)
    if uploader:
        patching.run_after_import("torch.distributed.checkpoint", patch_dcp)
    for module in lightning.MODULES:
        patching.run_after_import(module, partial(lightning.install, module))


def uninstall() -> None:
    """Undo `install`, once the mirror has its last save.

    Raises:
        StorageError, OutputError: An upload has failed.
    """
    from unickpt.live import restart

    patching.undo_all()
    restart.configure(0, None)


def _count(name: str, value: Any, least: int) -> int:
    if not isinstance(value, int) or isinstance(value, bool) or value < least:
        raise UsageError(f"{name} (--{name}) is a number of saves, from {least} up, and not {value!r}.")
    return value


def _names(names: Iterable[str]) -> frozenset[str]:
    return frozenset([names] if isinstance(names, str) else names)
