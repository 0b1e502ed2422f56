"""What a caller asks of a load."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from unickpt.core.edits import Rename
from unickpt.errors import ModelMismatchError
from unickpt.storage.source import PathLike


@dataclass(frozen=True)
class Request:
    """The arguments of `unickpt.load`."""

    load_dir: PathLike
    tag: str | None = None
    match_strictly: bool = True
    optimizer: bool = True
    scheduler: bool = True
    module_only: bool = False
    custom_load_fn: Callable[..., object] | None = None
    rules: PathLike | None = None
    rename: Rename = field(default_factory=dict)
    trust: frozenset[str] = frozenset()
    verify: bool = True
    strict: bool = True
    family: PathLike | None = None
    job_optimizer: Any = None  # or a list of them; an engine knows its own
    job_scheduler: Any = None  # likewise
    grow: bool = False
    fallback: int | None = None  # None for that of `install`
    job_scaler: Any = None
    job_average: Any = None  # a module, or a dict of tensors
    is_of_average: bool = False  # the job is that module
    is_chosen: bool = False  # `load_dir` is the very save, and nothing may stand in for it
    needs_trained: bool = False  # even if not `match_strictly`, every trained parameter has to be there
    needs_schedule: bool = False  # a scheduler that has no saved state is an error, as in the calling framework
    read_by_caller: str = ""  # a pattern for the files in the folder that the calling framework reads itself
    without_shards: bool = False  # they have proved damaged

    def permit_change(self, change: str, remedy: str, notes: list[str]) -> None:
        """Raises for a change with which the run would not continue as it was, unless the caller has allowed such."""
        if self.strict:
            raise ModelMismatchError(
                f"{self.load_dir}: {change} Nothing was loaded. {remedy} If you mean to change it, strict=False "
                "(--no-strict) continues."
            )
        notes.append(change)


Loaded = tuple[str, dict[Any, Any]] | tuple[None, None]  # a path, and the client state
