"""The account of a conversion or a load: every item of the source is carried, or left out for a stated reason.

Nothing here takes a transform's or a writer's word for its tensors. They are followed by their stored data.
"""

from collections.abc import Hashable, Iterable, Iterator, Sequence, Set
from dataclasses import dataclass
from typing import Literal, NamedTuple

from unickpt.core.dtypes import itemsize
from unickpt.core.index import Index
from unickpt.core.objects import fields, fingerprint
from unickpt.core.records import Span
from unickpt.core.report import Item, Omission, Reason
from unickpt.core.tensor import Tensor
from unickpt.core.training import KEPT
from unickpt.core.view import Computed, Deferred, Shard, View
from unickpt.core.view_ops import Derived
from unickpt.errors import SALVAGE, UnsupportedCheckpointError, listed, raise_all

_Key = tuple[Item, str]  # with the name, for a tensor or an entry


def list_anchors(view: View) -> Iterator[Hashable]:
    """Those of all its pieces, and of all that any is computed from."""
    for piece in view.pieces:
        for at, copy in enumerate(piece.copies):
            if isinstance(copy, Computed):
                yield from (anchor for inner in copy.list_views() for anchor in list_anchors(inner))
            elif not at and 0 not in copy.shape:
                yield _find_anchor(copy)


def find_first_anchor(view: View) -> Hashable | None:
    """That of its first element; None if it has no stored one."""
    if len(view.pieces) > 1:
        view = View(view.name, view.shape, view.dtype, (min(view.pieces, key=lambda piece: piece.box.origin),))
    return next(list_anchors(view), None)


def find_span_anchor(span: Span) -> Hashable:
    record = span.record
    return record.path or id(record), record.offset + span.start


def _find_anchor(copy: Shard | Deferred) -> Hashable:
    if isinstance(copy, Deferred):
        if isinstance(copy.chunk, Derived):
            inner = copy.chunk.starting_at(copy.origin)
            assert not isinstance(inner, Computed)
            return _find_anchor(inner)
        return id(copy.chunk), copy.origin
    stream, start = copy.stream, copy.offset * itemsize(copy.dtype)
    spans: object = stream.spans  # those of a flat buffer are opened only on demand
    if isinstance(spans, tuple) and len(spans) == 1:
        record, offset, _ = spans[0]
        return record.path or id(record), record.offset + offset + stream.skip + stream.first + start
    return id(spans), stream.skip, stream.first + start


@dataclass(frozen=True)
class AccountEntry:
    """What became of one kind of item of the source."""

    item: Item
    fate: Literal["carried", "left out"]
    count: int  # of tensors or entries
    reason: Reason | None = None  # why it is left out
    cause: str = ""  # the same, for people
    names: Sequence[str] = ()  # of what is left out


class Delivery(NamedTuple):
    """What an output or a job gets."""

    anchors: Iterable[Hashable]  # of all its tensors' pieces, listed on demand
    items: Set[Item]  # the small items that it holds as the index has them, and an optimizer that it copies as saved
    omissions: Sequence[Omission] = ()


def check_transform(source: Index, result: Index) -> None:
    """Raises if `result` has lost or changed an item of `source`, and gives no reason."""
    omissions, lost = result.omissions[len(source.omissions) :], list[_Key]()
    if result.tensors is not source.tensors:
        views = [view for tensor in result.tensors.values() for view in tensor.states.values()]
        views += [view for omission in omissions for view in omission.views]
        found = {anchor for view in views for anchor in list_anchors(view)}
        for item, tensor, state in _list_states(source, omissions):
            if not found.issuperset(list_anchors(tensor.unpadded(state))):
                lost.append((item, tensor.name))
    values = _list_small_items(result)
    changed = [key for key, value in _list_small_items(source).items() if values.get(key) != value]
    if not source.state_names:  # the count of an optimizer that was not read
        changed = [key for key in changed if key[0] != "optimizer step"]
    _refuse(source, [*lost, *(key for key in changed if not _is_excused(key, omissions))])


def close_account(index: Index, delivery: Delivery) -> list[AccountEntry]:
    """Raises unless every item is delivered or has a reason not to be. Returns the account."""
    omissions = [each for each in delivery.omissions if each.names is not None or each.item not in delivery.items]
    if "optimizer state" not in delivery.items and not _is_excused(("optimizer state", ""), omissions):
        raise_all([UnsupportedCheckpointError(message) for message in index.messages("unread")])
    lost = _find_undelivered(index, delivery, omissions)
    small = _list_small_items(index)
    lost += [key for key in small if key[0] not in delivery.items and not _is_excused(key, omissions)]
    _refuse(index, lost)

    counts: dict[Item, int] = {"weights": len(index.tensors)}
    counts["optimizer state"] = sum(len(tensor.states) > 1 for tensor in index.tensors.values())
    if not counts["optimizer state"] and index.training.optimizer and _is_excused(("optimizer state", ""), omissions):
        counts["optimizer state"] = len(index.model.with_role("trained"))  # the reader has skipped it already
    counts |= {item: 1 for item, _ in small}
    counts["client state"] = sum(item == "client state" for item, _ in small)
    whole = {omission.item for omission in omissions if omission.names is None}
    left_out = [entry for entry in list_omissions(index) if entry.item not in whole]
    for entry in list_omissions(index):  # where the whole kind is left out, that is the reason to give
        if entry.item in whole:
            counts[entry.item] = counts.get(entry.item) or entry.count
    for omission in omissions:
        if omission.names or counts.get(omission.item):
            left_out.append(entry := _describe(omission, counts.get(omission.item, 0)))
            counts[omission.item] = max(counts.get(omission.item, 0) - entry.count, 0)
    return [*(AccountEntry(item, "carried", count) for item, count in counts.items() if count), *left_out]


def list_omissions(index: Index) -> list[AccountEntry]:
    """What the source had, and a transform has left out."""
    return [_describe(omission, 1) for omission in index.omissions]


def describe_omissions(account: Iterable[AccountEntry]) -> list[str]:
    """One line for each cause."""
    by_cause: dict[str, list[str]] = {}
    for entry in (entry for entry in account if entry.fate == "left out"):
        what = f"{entry.item} ({listed(entry.names, 3)})" if entry.names else entry.item
        by_cause.setdefault(entry.cause, []).append(what)
    return [f"{', '.join(items)}: {cause}" for cause, items in by_cause.items()]


def _describe(omission: Omission, count: int) -> AccountEntry:
    names = list(omission.names or ())
    return AccountEntry(omission.item, "left out", len(names) or count, omission.reason, omission.cause, names)


def _list_states(index: Index, omissions: Sequence[Omission]) -> Iterator[tuple[Item, Tensor, str]]:
    """The weights and optimizer states, but for a kind that is left out as a whole."""
    whole = {omission.item for omission in omissions if omission.names is None}
    for tensor in index.tensors.values():
        weight = tensor.weight_state
        for state in tensor.states:
            item: Item = "weights" if state == weight else "optimizer state"
            if item not in whole:
                yield item, tensor, state


def _find_undelivered(index: Index, delivery: Delivery, omissions: Sequence[Omission]) -> list[_Key]:
    """It stops listing as soon as all have been seen, since the plan for a large job has billions of pieces."""
    excused = {id(view) for omission in omissions for view in omission.views}
    has_masters = bool(index.state_names) and not _is_excused(("optimizer state", ""), omissions)
    wanted: dict[Hashable, tuple[Item, Tensor]] = {}
    stand_ins: dict[Hashable, Hashable] = {}  # without an optimizer, the model's own copy will do for the master
    for item, tensor, state in _list_states(index, omissions):
        view = tensor.states[state]
        if id(view) not in excused and item not in delivery.items and (anchor := find_first_anchor(view)) is not None:
            wanted[anchor] = item, tensor
            if item == "weights" and tensor.working and not (has_masters and len(tensor.states) > 1):
                stand_ins[find_first_anchor(tensor.working)] = anchor
    for anchor in delivery.anchors if wanted else ():
        if wanted.pop(stand_ins.get(anchor, anchor), None) and not wanted:
            break
    return [(item, tensor.name) for item, tensor in wanted.values()]


def _list_small_items(index: Index) -> dict[_Key, object]:
    """Each that the index has, with a value by which a change shows."""
    progress, extra_state = index.progress, index.model.extra_state
    values: dict[Item, object] = {
        "optimizer step": progress.optimizer_step,
        "step": progress.step,
        "samples": progress.samples,
        "loss scale": None if progress.loss_scale == 1 else progress.loss_scale,
        "vocabulary size": index.vocab_size,
        "extra state": sum(any(value not in (None, [None]) for value in each) for each in extra_state.values()),
    }
    found: dict[_Key, object] = {(item, ""): value for item, value in values.items() if value}
    if progress.scheduler is not None:
        schedule = fields(progress.scheduler) or {"": progress.scheduler}
        found |= {("schedule", str(key)): fingerprint(value) for key, value in schedule.items()}
    return found | {("client state", str(key)): True for key in index.training.client_state if key != KEPT}


def _is_excused(key: _Key, omissions: Sequence[Omission]) -> bool:
    item, name = key
    return any(each.item == item and (each.names is None or not name or name in each.names) for each in omissions)


def _refuse(index: Index, lost: Sequence[_Key]) -> None:
    if not lost:
        return
    by_item: dict[Item, dict[str, None]] = {}
    for item, name in lost:
        by_item.setdefault(item, {})[name] = None
    what = [f"{item} ({listed(list(names), 3)})" if any(names) else item for item, names in by_item.items()]
    remedy = "Choose another target" if "weights" in by_item else f"{SALVAGE} takes the weights alone"
    raise UnsupportedCheckpointError(
        f"{index.path}: the result would lack its {listed(what, len(what))}. Nothing was changed. {remedy}."
    )
