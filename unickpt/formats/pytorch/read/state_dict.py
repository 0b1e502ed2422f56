"""A nested state dict whose large tensors are views, with the files that it came from."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from math import prod
from typing import Any

from unickpt.containers import torch_load
from unickpt.core import limits
from unickpt.core.dtypes import itemsize
from unickpt.core.geometry import Box, Shape
from unickpt.core.index import DcpItem, FileCheck, is_extra_state
from unickpt.core.names import is_parameter_name
from unickpt.core.objects import StoredTensor, is_long_and_flat, walk
from unickpt.core.records import Record
from unickpt.core.view import Piece, View
from unickpt.errors import RESTORE, DamagedCheckpointError, UnickptError

Path = tuple[Any, ...]


MODEL_KEYS = ("model", "module", "state_dict", "model_state_dict", "model_state")


def may_hold_model(key: Any) -> bool:
    """A bare state dict has the names themselves as its keys."""
    return key in MODEL_KEYS or "." in str(key) or is_parameter_name(str(key)) or is_extra_state(str(key))


@dataclass
class StateDict:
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
    doubts: list[str] = field(default_factory=list)
    obstacles: list[UnickptError] = field(default_factory=list)
    left_out: dict[str, UnickptError] = field(default_factory=dict)  # unsafe entries outside the model
    not_model: set[Any] = field(default_factory=set)  # keys of the tree that came from other files than the model's
    counter_path: str | None = None  # the file with the trainer's step, if the optimizer is in another
    is_export: bool = False

    def open(self, path: str) -> torch_load.TorchFile:
        file = torch_load.load(path, needs=may_hold_model)
        self.files.append(path)
        self.left_out |= {str(key): error for key, error in file.left_out.items()}
        return file

    def take_files_of(self, other: "StateDict") -> Any:
        """Returns its tree."""
        self.ranks = max(self.ranks, other.ranks)
        self.files += other.files
        self.checks |= other.checks
        self.aliases |= other.aliases
        self.doubts += other.doubts
        self.obstacles += other.obstacles
        self.left_out |= other.left_out
        return other.tree


@dataclass(frozen=True)
class ExtraStatePart:
    """A DCP item that holds a module's extra state, or the part of it at `within`."""

    name: str
    whole: Any  # as it was read
    within: Path
    value: Any


def is_tensor(value: Any) -> bool:
    return isinstance(value, (View, StoredTensor))


def is_sharded(value: Any) -> bool:
    return isinstance(value, View) and len(value.pieces) > 1


def without_views(value: Any) -> Any:
    """Views of one chunk become the tensors that they were."""
    if is_sharded(value):
        raise ValueError(f"{value.name} is sharded, though it belongs to no parameter")
    if isinstance(value, View) and not value.pieces:
        return StoredTensor(Record.of(b""), value.dtype, value.shape, (1,) * len(value.shape))
    if isinstance(value, View):
        shard = value.pieces[0].copies[0].resolve()
        record, start, _ = next(shard.runs())
        return StoredTensor(record, shard.dtype, shard.shape, shard.strides, start // itemsize(shard.dtype))
    if type(value) not in (list, dict) or not any(isinstance(found, View) for found, _ in walk(value)):
        return value
    if isinstance(value, list):
        return [without_views(item) for item in value]
    return {key: without_views(item) for key, item in value.items()}


def leaves(tree: Any, where: str) -> Iterator[tuple[Path, Any]]:
    """Everything under nested dicts, and lists of optimizers. A module's extra state is one leaf, whatever it holds."""
    pending: list[tuple[Path, Iterator[tuple[Any, Any]]]] = [((), iter(tree.items()))]
    count = 0
    while pending:
        prefix, items = pending[-1]
        for key, value in items:
            count += 1
            limits.check(where, "the number of its entries", count, 8 * limits.TENSORS)
            is_branch = (isinstance(value, dict) and value and not _is_table(value)) or _lists_state_dicts(value)
            if is_branch and not (isinstance(key, str) and is_extra_state(key)):
                limits.check(where, "the nesting of its state dict", len(pending), limits.NESTING)
                pending.append(((*prefix, key), iter(value.items()) if isinstance(value, dict) else _positions(value)))
                break
            yield (*prefix, key), value
        else:
            pending.pop()


def _is_table(entries: dict[Any, Any]) -> bool:
    """Client state such as a count for each sample."""
    return is_long_and_flat(list(entries.values())) and all(type(key) is int for key in entries)


class _Position(int):
    """In a list, where a plain integer is a dict's key."""


def _positions(items: list[Any]) -> Iterator[tuple[Any, Any]]:
    return ((_Position(at), item) for at, item in enumerate(items))


def _lists_state_dicts(value: Any) -> bool:
    return (
        type(value) is list
        and not is_long_and_flat(value)
        and any(
            (isinstance(item, dict) and ("param_groups" in item or any(map(is_sharded, item.values()))))
            or is_sharded(item)
            for item in value
        )
    )


def is_in_list(path: Path) -> bool:
    return any(type(key) is _Position for key in path)


def dotted(path: Path) -> str:
    return ".".join(map(str, path))


def nested(entries: dict[Path, Any], lists: bool = False) -> dict[Any, Any]:
    """The reverse of `leaves`. With `lists`, all integers in a path are positions in a list, as DCP has them."""
    root: dict[Any, Any] = {}
    made = {id(root)}
    for path, value in entries.items():
        node = root
        for key in path[:-1]:
            if key not in node:
                made.add(id(node.setdefault(key, {})))
            node = node[key]
        node[path[-1]] = value

    def with_lists(node: Any) -> Any:
        if id(node) not in made:
            return node
        items = {int(key) if type(key) is _Position else key: with_lists(value) for key, value in node.items()}
        kind = int if lists else _Position
        if node is not root and all(type(key) is kind and 0 <= key < len(items) + 1024 for key in node):
            return [items.get(at) for at in range(max(items) + 1)]
        return items

    return dict(with_lists(root))


def _lies_in(box: Box, shape: Shape) -> bool:
    return len(box.origin) == len(box.shape) == len(shape) and Box.whole(shape).overlap(box) == box


def whole_view(path: str, name: str, shape: Shape, dtype: str, pieces: list[Piece]) -> View:
    """Raises unless the pieces hold every element exactly once."""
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
