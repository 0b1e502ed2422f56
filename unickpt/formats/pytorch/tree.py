"""Nested state dicts, whose large tensors are views, as paths and leaves."""

from collections.abc import Iterator
from typing import Any

from unickpt.core import limits
from unickpt.core.dtypes import itemsize
from unickpt.core.names import is_extra_state
from unickpt.core.objects import StoredTensor, is_long_and_flat, walk
from unickpt.core.records import Record
from unickpt.core.view import View
from unickpt.errors import Malformed

Path = tuple[Any, ...]


def is_tensor(value: Any) -> bool:
    return isinstance(value, (View, StoredTensor))


def is_sharded(value: Any) -> bool:
    return isinstance(value, View) and len(value.pieces) > 1


def without_views(value: Any) -> Any:
    """The same data, in which views of one chunk are the tensors that they were."""
    if is_sharded(value):
        raise Malformed(f"{value.name} is sharded, though it belongs to no parameter")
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


def list_leaves(tree: Any, where: str) -> Iterator[tuple[Path, Any]]:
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


def join_path(path: Path) -> str:
    return ".".join(map(str, path))


def nest_entries(entries: dict[Path, Any], lists: bool = False) -> dict[Any, Any]:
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
