"""A nested state dict whose large tensors are views, with the files that it came from."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from math import prod
from typing import Any

from unickpt.containers import torch_load
from unickpt.core.checks import FileCheck
from unickpt.core.dtypes import itemsize
from unickpt.core.geometry import Box, Shape
from unickpt.core.names import is_extra_state, is_parameter_name
from unickpt.core.view import Piece, View
from unickpt.errors import RESTORE, DamagedCheckpointError, UnickptError
from unickpt.formats.pytorch.details import DcpItem
from unickpt.storage.ahead import map_ahead

MODEL_KEYS = ("model", "module", "state_dict", "model_state_dict", "model_state")


def may_hold_model(key: Any) -> bool:
    """Whether a key may be the model's. A bare state dict has the names themselves as its keys."""
    return key in MODEL_KEYS or "." in str(key) or is_parameter_name(str(key)) or is_extra_state(str(key))


@dataclass
class StateDict:
    """What a container's reader hands to `build_index`."""

    format: str
    producer: str
    tree: Any = field(default_factory=dict)
    ranks: int = 1
    files: list[str] = field(default_factory=list)
    rank_states: dict[int, dict[Any, Any]] = field(default_factory=dict)  # what ranks above 0 have of their own
    aliases: dict[str, str] = field(default_factory=dict)
    dcp_items: dict[str, DcpItem] = field(default_factory=dict)
    side_files: list[str] = field(default_factory=list)
    checks: dict[str, FileCheck] = field(default_factory=dict)
    suspects: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    errors: list[UnickptError] = field(default_factory=list)
    left_out: dict[str, UnickptError] = field(default_factory=dict)  # unsafe entries outside the model
    not_model: set[Any] = field(default_factory=set)  # keys of the tree that came from other files than the model's
    counter_path: str | None = None  # the file with the trainer's step, if the optimizer is in another
    is_export: bool = False
    is_by_dcp: bool = False  # safetensors that torch's HuggingFaceStorageWriter wrote
    is_ordered: bool = False  # the model's entries lie as its state dict had them

    def open(self, path: str) -> torch_load.TorchFile:
        (file,) = self.open_each([path])
        return file

    def open_each(self, paths: list[str]) -> Iterator[torch_load.TorchFile]:
        for file in map_ahead(partial(torch_load.load, needs=may_hold_model), paths):
            self.files.append(file.path)
            self.left_out |= {str(key): error for key, error in file.left_out.items()}
            yield file

    def take_files_of(self, other: "StateDict") -> Any:
        """Adds another's files and issues to these, and returns its tree."""
        self.ranks = max(self.ranks, other.ranks)
        self.files += other.files
        self.checks |= other.checks
        self.aliases |= other.aliases
        self.suspects += other.suspects
        self.warnings += other.warnings
        self.errors += other.errors
        self.left_out |= other.left_out
        return other.tree


def _lies_in(box: Box, shape: Shape) -> bool:
    return len(box.origin) == len(box.shape) == len(shape) and Box.whole(shape).overlap(box) == box


def join_pieces(path: str, name: str, shape: Shape, dtype: str, pieces: list[Piece]) -> View:
    """A view of the pieces. Raises unless they hold every element exactly once."""
    view = View(name, shape, dtype, tuple(piece for piece in pieces if piece.box.numel))
    if not view.pieces and prod(size or 1 for size in shape) * itemsize(dtype) > 1 << 40:
        raise DamagedCheckpointError(f"{path}: {name} has an impossible shape. {RESTORE}")
    if not all(_lies_in(piece.box, shape) for piece in view.pieces) or view.overlaps:
        raise DamagedCheckpointError(f"{path}: the parts of {name} overlap or reach outside its shape. {RESTORE}")
    if not view.is_complete:
        held = sum(piece.box.numel for piece in view.pieces)
        raise DamagedCheckpointError(
            f"{path}: has only {held:,} of the {view.numel:,} elements of {name}, so a rank's file is missing or "
            "belongs to another rank. If the job saved to node-local storage, gather the files of all nodes here."
        )
    return view
