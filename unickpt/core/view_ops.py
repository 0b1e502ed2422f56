"""Views made from views. They only move elements, so they serve a weight and its optimizer states alike."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from math import prod

from unickpt.core.geometry import Box, Shape, row_major, split_flat_range, with_dim
from unickpt.core.view import Axes, Computed, Copy, Deferred, Piece, Shard, View, move_along


def narrow(view: View, dim: int, start: int, size: int) -> View:
    """`size` indices of one dimension, from `start` on. Raises ValueError unless the view has them."""
    if dim not in range(len(view.shape)) or not 0 <= start <= start + size <= view.shape[dim]:
        raise ValueError(f"{view.name} has no {size} indices from {start} on in dimension {dim}")
    return view.crop(Box.whole(view.shape).along(dim, start, size))


def concat(views: Sequence[View], dim: int) -> View:
    """The views end to end, under the first one's name. Raises ValueError if they do not fit together."""
    if len({(view.dtype, with_dim(view.shape, dim, 0)) for view in views}) > 1:
        raise ValueError(f"{views[0].name} and its fellows differ outside dimension {dim}")
    pieces, end = [], 0
    for view in views:
        pieces += [Piece(box.along(dim, end, box.shape[dim]), copies) for box, copies in view.pieces]
        end += view.shape[dim]
    return replace(views[0], shape=with_dim(views[0].shape, dim, end), pieces=tuple(pieces))


def transpose(view: View) -> View:
    """Its dimensions in reverse order. A vector stays as it is."""
    return permute(view, tuple(reversed(range(len(view.shape)))))


def unstack(view: View) -> list[View]:
    """One view for each index of the first dimension."""
    rest, by_index = tuple(range(1, len(view.shape))), [list[Piece]() for _ in range(view.shape[0])]
    for piece in view.pieces:  # once, since there can be thousands
        for at in range(piece.box.origin[0], piece.box.origin[0] + piece.box.shape[0]):
            by_index[at].append(piece)
    return [permute(narrow(replace(view, pieces=tuple(own)), 0, at, 1), rest) for at, own in enumerate(by_index)]


def stack(views: Sequence[View]) -> View:
    return concat([permute(view, (None, *range(len(view.shape)))) for view in views], 0)


def permute(view: View, dims: Sequence[int | None]) -> View:
    """For each new dimension the old one, or None for a new one of size 1. Those of size 1 may be left out."""

    def pick(values: Shape, new: int) -> Shape:
        return tuple(new if dim is None else values[dim] for dim in dims)

    axes = tuple((0, 0) if dim is None else (dim, 1) for dim in dims)
    pieces = (_rearrange(each, Box(pick(each.box.origin, 0), pick(each.box.shape, 1)), axes) for each in view.pieces)
    return replace(view, shape=pick(view.shape, 1), pieces=tuple(pieces))


def reshape(view: View, shape: Shape) -> View:
    """The same elements in the same order. Raises ValueError if their number differs."""
    if prod(shape) != view.numel:
        raise ValueError(f"{view.name} is {list(view.shape)}, and cannot be {list(shape)}")
    if shape == view.shape or not view.numel:
        return replace(view, shape=shape)
    view = permute(view, [dim for dim, size in enumerate(view.shape) if size > 1])
    for dim, size in enumerate(size for size in shape if size > 1):
        while view.shape[dim] % size:
            view = _merge(view, dim)
        if view.shape[dim] > size:
            view = _split(view, dim, size)
    kept = iter(range(len(view.shape)))
    return permute(view, [next(kept) if size > 1 else None for size in shape])


def _splice(values: Shape, dim: int, count: int, new: Shape) -> Shape:
    return (*values[:dim], *new, *values[dim + count :])


def _split(view: View, dim: int, outer: int) -> View:
    sizes, pieces = (outer, view.shape[dim] // outer), []
    axes = tuple((at, step) for at in range(len(view.shape)) for step in ((sizes[1], 1) if at == dim else (1,)))
    for piece in view.pieces:
        start, count = piece.box.origin[dim], piece.box.shape[dim]
        for part in split_flat_range(sizes, start, start + count, count):
            inner = Box.whole(piece.box.shape).along(
                dim, part.origin[0] * sizes[1] + part.origin[1] - start, part.numel
            )
            box = Box(_splice(piece.box.origin, dim, 1, part.origin), _splice(piece.box.shape, dim, 1, part.shape))
            pieces.append(_rearrange(piece._replace(copies=tuple(c.narrow(inner) for c in piece.copies)), box, axes))
    return replace(view, shape=_splice(view.shape, dim, 1, sizes), pieces=tuple(pieces))


def _merge(view: View, dim: int) -> View:
    """With the next dimension. Unless a piece is stored in that order, each of its indices becomes a piece."""
    width, pieces = view.shape[dim + 1], []
    axes = tuple((at, 1) for at in range(len(view.shape)) if at != dim)
    for (origin, shape), copies in view.pieces:
        is_in_order = shape[dim + 1] == width and all(
            isinstance(copy, Shard) and copy.strides[dim] == width * copy.strides[dim + 1] for copy in copies
        )
        step = shape[dim] if is_in_order else 1
        for at in range(0, shape[dim], step):
            start, inner = (origin[dim] + at) * width + origin[dim + 1], Box.whole(shape).along(dim, at, step)
            box = Box(_splice(origin, dim, 2, (start,)), _splice(shape, dim, 2, (step * shape[dim + 1],)))
            pieces.append(_rearrange(Piece(box, tuple(copy.narrow(inner) for copy in copies)), box, axes))
    return replace(view, shape=_splice(view.shape, dim, 2, (view.shape[dim] * width,)), pieces=tuple(pieces))


class Derived(ABC):
    """A chunk that is another copy's elements in a new arrangement."""

    __slots__ = ()

    @abstractmethod
    def starting_at(self, origin: Shape) -> Copy:
        """The element of the other copy that is at `origin` here."""


@dataclass(frozen=True, slots=True)
class _Rearranged(Derived):
    copy: Copy
    axes: Axes
    shape: Shape

    def starting_at(self, origin: Shape) -> Copy:
        dims = len(self.copy.shape)
        return self.copy.narrow(Box(move_along(self.axes, origin, (0,) * dims), (1,) * dims))

    @property
    def shard(self) -> Shard:
        shard = self.copy.resolve()
        return replace(
            shard, shape=self.shape, strides=tuple(step and shard.strides[dim] * step for dim, step in self.axes)
        )


def _rearrange(piece: Piece, box: Box, axes: Axes) -> Piece:
    def moved(copy: Copy) -> Copy:
        if isinstance(copy, Computed):
            own = tuple((copy.axes[dim][0], copy.axes[dim][1] * step) if step else (0, 0) for dim, step in axes)
            return replace(copy, shape=box.shape, axes=own)
        chunk = _Rearranged(copy, axes, box.shape)
        return chunk.shard if isinstance(copy, Shard) else Deferred(chunk, copy.dtype, box.shape, (0,) * len(axes))

    return Piece(box, tuple(map(moved, piece.copies)))


@dataclass(frozen=True, slots=True)
class _Folded(Derived):
    flat: Copy
    start: int
    shape: Shape

    def starting_at(self, origin: Shape) -> Copy:
        offset = sum(start * stride for start, stride in zip(origin, row_major(self.shape), strict=True))
        return self.flat.narrow(Box((self.start + offset,), (1,)))

    @property
    def shard(self) -> Shard:
        flat = self.flat.resolve()
        strides = tuple(stride * flat.strides[0] for stride in row_major(self.shape))
        return Shard(flat.stream, flat.dtype, self.shape, strides, flat.offset + self.start * flat.strides[0])


def unflatten(shape: Shape, start: int, flat: Copy) -> Iterator[Piece]:
    """The pieces of a tensor whose flattened elements, from `start` on, are in `flat`."""
    if start + flat.shape[0] > Box.whole(shape).numel:
        raise ValueError("a slice reaches past its parameter")
    position = 0
    for box in split_flat_range(shape, start, start + flat.shape[0], flat.shape[0]):
        chunk = _Folded(flat, position, box.shape)
        copy = chunk.shard if isinstance(flat, Shard) else Deferred(chunk, flat.dtype, box.shape, (0,) * len(shape))
        yield Piece(box, (copy,))
        position += box.numel
