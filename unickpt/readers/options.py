"""What a caller can tell a reader."""

from dataclasses import dataclass, field

from unickpt.placement.rules import Rules

GroupNames = list[tuple[str, bool]]  # each parameter's name, and whether it is trainable


@dataclass(frozen=True)
class ReadOptions:
    rules: Rules = field(default_factory=Rules)
    weights_only: bool = False
    peek: bool = True  # whether samples of tensor data may settle what names and shapes leave open
    live_groups: list[list[GroupNames]] | None = None  # for each stage; they name an optimizer saved by position
    live_aliases: dict[str, str] = field(default_factory=dict)  # a pipeline's layer names for its tied parameters
