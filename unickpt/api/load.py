"""The ways into a live job. torch is imported on first use, and a trainer only by the job."""

from collections.abc import Callable, Iterable
from functools import partial
from importlib import import_module
from typing import Any

from unickpt.core.edits import Rename
from unickpt.errors import UsageError
from unickpt.live.patches import lightning, patching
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
    rules: PathLike | None = None,
    rename: Rename | None = None,
    family: PathLike | None = None,
    trust: Iterable[str] = (),
    verify: bool = True,
    strict: bool = True,
    grow: bool = False,
) -> Loaded:
    """Resume from a checkpoint of any layout. Every rank calls it. See docs/plugin.md and docs/torch.md.

    `engine` is a DeepSpeed engine, or a torch module with its `optimizer` and `lr_scheduler`, or lists of these two.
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
        grow=grow,
    )
    return load_into(engine, request)


def storage_reader(
    path: PathLike,
    tag: str | None = None,
    *,
    rules: PathLike | None = None,
    weights_only: bool = False,
    trust: Iterable[str] = (),
    verify: bool = True,
    strict: bool = True,
) -> Any:
    """For `dcp.load(state, storage_reader=...)`: any checkpoint, under the keys that `convert --to dcp` writes."""
    from unickpt.checkpoint.find import locate
    from unickpt.checkpoint.open import make_read_options
    from unickpt.checkpoint.session import storage_session
    from unickpt.live.dcp_reader import CheckpointReader

    with storage_session(path) as folder:
        index = locate(folder, tag).read(make_read_options(rules, weights_only))
        return CheckpointReader(index, _names(trust), verify, strict)


def install(
    *,
    rules: PathLike | None = None,
    rename: Rename | None = None,
    family: PathLike | None = None,
    trust: Iterable[str] = (),
    verify: bool = True,
    strict: bool = True,
    grow: bool = False,
) -> None:
    """Make DeepSpeed's `load_checkpoint`, the Trainer and accelerate resume through `load`, with these options.

    Calling it again replaces them.
    """
    from unickpt.models.family import load_families

    load_rules(rules)  # a mistake shows now, not once the model has been built
    load_families(family)
    options: dict[str, Any] = {"rules": rules, "rename": rename or {}, "trust": _names(trust)}
    options |= {"verify": verify, "strict": strict, "family": family, "grow": grow}

    def request_for(folder: str) -> Request:
        return Request(
            load_dir=folder,
            tag=None,
            match_strictly=True,
            optimizer=True,
            scheduler=True,
            module_only=False,
            custom_load_fn=None,
            **options,
        )

    def hook(name: str, argument: Callable[..., Any]) -> None:
        import_module(f"unickpt.live.{name}").install(argument)

    patching.undo_all()
    patching.run_after_import("deepspeed", partial(hook, "patches.deepspeed", partial(load, **options)))
    patching.run_after_import("transformers.trainer", partial(hook, "patches.hf_trainer", request_for))
    patching.run_after_import("accelerate", partial(hook, "patches.accelerate", request_for))
    for module in lightning.MODULES:
        patching.run_after_import(module, partial(lightning.install, module))


def uninstall() -> None:
    """Undo `install`."""
    patching.undo_all()


def _names(names: Iterable[str]) -> frozenset[str]:
    return frozenset([names] if isinstance(names, str) else names)
