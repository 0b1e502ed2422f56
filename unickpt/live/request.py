"""What a caller asks of a load."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from unickpt.formats.opening import PathLike

Rename = Mapping[str, str] | Callable[[str], str]  # from the checkpoint's names, or their first parts, to the model's


@dataclass(frozen=True)
class Request:
    load_dir: PathLike
    tag: str | None
    match_strictly: bool
    optimizer: bool
    scheduler: bool
    module_only: bool
    custom_load_fn: Callable[..., object] | None
    rules: PathLike | None
    rename: Rename
    trust: frozenset[str]
    verify: bool
    strict: bool
