"""Recognise stored data under any name, shape or layout, without opening a file.

The anchor of a piece is its first stored element. Views are only ever split into boxes and moved, so whatever holds all
of a piece has a piece with the same anchor.
"""

from collections.abc import Hashable, Iterator

from unickpt.core.dtypes import itemsize
from unickpt.core.rearranging import Derived
from unickpt.core.records import Span
from unickpt.core.view import Deferred, Product, Shard, View


def list_anchors(view: View) -> Iterator[Hashable]:
    """Those of all its pieces, and of the factors of any product in it."""
    for piece in view.pieces:
        for at, copy in enumerate(piece.copies):
            if isinstance(copy, Product):
                yield from list_anchors(copy.left)
                yield from list_anchors(copy.right)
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
            assert not isinstance(inner, Product)
            return _find_anchor(inner)
        return id(copy.chunk), copy.origin
    stream, start = copy.stream, copy.offset * itemsize(copy.dtype)
    spans: object = stream.spans  # those of a flat buffer are opened only on demand
    if isinstance(spans, tuple) and len(spans) == 1:
        record, offset, _ = spans[0]
        return record.path or id(record), record.offset + offset + stream.skip + stream.first + start
    return id(spans), stream.skip, stream.first + start
