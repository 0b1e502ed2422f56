"""`unickpt.load`, `install` and `uninstall`. torch and deepspeed are imported on first use."""

from collections.abc import Callable, Iterable
from typing import Any

from unickpt.live.request import Loaded, Request
from unickpt.sharding.rules import load_rules
from unickpt.storage.source import PathLike
from unickpt.transforms.renaming import Rename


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
    rules: PathLike | None = None,
    rename: Rename | None = None,
    family: PathLike | None = None,
    trust: Iterable[str] = (),
    verify: bool = True,
    strict: bool = True,
) -> Loaded:
    """`engine.load_checkpoint` for a checkpoint of any layout. Every rank calls it. See docs/plugin.md."""
    from unickpt.live.loading import load_into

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
    )
    return load_into(engine, request)


def install(
    *,
    rules: PathLike | None = None,
    rename: Rename | None = None,
    family: PathLike | None = None,
    trust: Iterable[str] = (),
    verify: bool = True,
    strict: bool = True,
) -> None:
    """Make every engine's `load_checkpoint` call `load` with these options. Calling it again replaces them."""
    from unickpt.live.deepspeed.hook import replace_load_checkpoint
    from unickpt.translation.family_files import load_families

    load_rules(rules)  # a mistake shows now, not once the model has been built
    load_families(family)
    options: dict[str, Any] = {"rules": rules, "rename": rename, "trust": _names(trust)}
    options |= {"verify": verify, "strict": strict, "family": family}

    def load_checkpoint(self: Any, *args: Any, **kwargs: Any) -> Loaded:
        return load(self, *args, **options | kwargs)

    replace_load_checkpoint(load_checkpoint)


def uninstall() -> None:
    """Undo `install`."""
    from unickpt.live.deepspeed.hook import restore_load_checkpoint

    restore_load_checkpoint()


def _names(names: Iterable[str]) -> frozenset[str]:
    return frozenset([names] if isinstance(names, str) else names)
