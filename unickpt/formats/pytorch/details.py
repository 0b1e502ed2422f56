"""What only a state dict knows: a DCP's own keys, and where its optimizers lay."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from unickpt.core.details import InvalidAfterTransform
from unickpt.formats.pytorch.tree import Path
from unickpt.training.positional import Names, Positional


class DcpItem(NamedTuple):
    """What one key holds."""

    path: tuple[str | int, ...] | None  # in the nested state dict, if the checkpoint records it
    value: Any  # a view, or inert data


@dataclass(frozen=True)
class ExtraStatePart:
    """A DCP item that holds a module's extra state, or the part of it at `within`."""

    name: str
    whole: Any  # as it was read
    within: Path
    value: Any


@dataclass(frozen=True)
class DcpInfo(InvalidAfterTransform):
    """The items of a DCP, as a detail of its index."""

    items: dict[str, DcpItem]
    side_files: list[str]  # what has to be beside them


@dataclass(frozen=True)
class SavedOptimizer:
    """One optimizer's state dict."""

    root: Path
    positional: Positional | None = None
    names: Names | str = ""  # of its positions, by the model's file; or why that gives none
    foreign: dict[Any, Any] = field(default_factory=dict)  # its entries beside the groups and the parameters' states
    has_own_file: bool = False  # so it is no other model's
    groups: range = range(0)  # among the index's, once it is named

    @property
    def is_unnamed(self) -> bool:
        return self.positional is not None and isinstance(self.names, str)


class OptimizerInfo(list[SavedOptimizer]):
    """A detail: the optimizers that are, or may be, the model's."""
