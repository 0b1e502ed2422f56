"""Where the optimizers lay in a state dict, for a live job that can tell more than the files."""

from dataclasses import dataclass, field
from typing import Any

from unickpt.core.positions import Names, Positional
from unickpt.formats.pytorch.tree import Path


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
