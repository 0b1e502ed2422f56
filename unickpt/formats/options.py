"""What a caller can tell a reader."""

from dataclasses import dataclass, field
from typing import Any

from unickpt.sharding.rules import Rules

GroupNames = list[tuple[str, bool]]  # each parameter's name, and whether it is trainable


@dataclass(frozen=True)
class ReadOptions:
    rules: Rules = field(default_factory=Rules)
    weights_only: bool = False
    salvage: bool = False  # the user wants the weights, even if optimizer shards are lost or client state is unsafe
    without_shards: bool = False  # they are damaged
    peek: bool = True  # whether samples of tensor data may settle what names and shapes leave open
    live_groups: dict[tuple[int, int], list[GroupNames]] | None = None  # by stage and EP rank; they name positions
    live_config: dict[str, Any] = field(default_factory=dict)  # for a save that records only its path
    live_aliases: dict[str, str] = field(default_factory=dict)  # a pipeline's layer names for its tied parameters
