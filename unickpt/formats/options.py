"""What a caller can tell a reader or a writer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from unickpt.core.edits import Transform
from unickpt.core.index import Index
from unickpt.errors import SALVAGE, UnickptError
from unickpt.models.catalog import Catalog
from unickpt.sharding.rules import Rules

GroupNames = list[tuple[str, bool]]  # each parameter's name, and whether it is trainable


@dataclass(frozen=True)
class ReadOptions:
    """How to read. The fields that begin with `live` are what a running job can tell, and its files cannot."""

    rules: Rules = field(default_factory=Rules)
    weights_only: bool = False
    salvage: bool = False  # the user wants the weights, even if optimizer shards are lost or client state is unsafe
    keeps_client_state: bool = False  # even then, unsafe client state is an error
    transforms: Sequence[Transform] = ()  # they run in turn, before anything else sees the index
    without_shards: bool = False  # they are damaged
    peek: bool = True  # whether samples of tensor data may settle what names and shapes leave open
    live_groups: dict[tuple[int, int], list[GroupNames]] | None = None  # by stage and EP rank; they name positions
    live_names_positions: bool = False  # the job is going to name an optimizer that the files do not
    read_by_caller: str = ""  # a pattern for files that the job's framework reads itself
    with_named_adapters: bool = False  # those beside PEFT's default one, which the job has too
    keeps_average: bool = False  # one of the weights, even with `weights_only`
    catalog: Catalog | None = None  # Megatron's modules, if a user's family adds to them
    live_config: dict[str, Any] = field(default_factory=dict)  # for a save that records only its path
    live_aliases: dict[str, str] = field(default_factory=dict)  # a pipeline's layer names for its tied parameters

    @property
    def needs_client_state(self) -> bool:
        return not self.salvage or self.keeps_client_state

    def check_unsafe(self, left_out: Mapping[Any, UnickptError]) -> list[str]:
        """Raises for unsafe entries of the client state, unless they may be left out. Returns the warnings."""
        for error in left_out.values() if self.needs_client_state else ():
            raise type(error)(f"{error.problems[0]} {SALVAGE} takes the weights without that client state.")
        return [f"The client state {str(key)!r} is left out. {error.problems[0]}" for key, error in left_out.items()]


@dataclass(frozen=True)
class WriteOptions:
    """A writer's flags are the fields of a subclass, which checks them."""

    @property
    def needs_optimizer(self) -> bool:
        """False for a kind of output that has a place for nothing but weights."""
        return True

    def prepare(self, index: Index) -> Index:
        """Adds what the plan depends on and only one worker should look up."""
        return index

    def destination(self, path: str, index: Index) -> str:
        """The output's path, for the one that the user gave."""
        return path
