"""Views made from views. They only move elements, so they serve a weight and its optimizer states alike."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from unickpt.core.geometry import Box, Shape, row_major, split_flat_range, with_dim
from unickpt.core.view import Copy, Deferred, Piece, Product, Shard, View

_Axes = tuple[int | None, ...]  # for each new dimension, the old one, or None for a new one of size 1


def narrow(view: View, dim: int, start: int, size: int) -> View:
    """`size` indices of one dimension, from `start` on. Raises ValueError unless the view has them."""
    if dim not in range(len(view.shape)) or not 0 <= start <= start + size <= view.shape[dim]:
        raise ValueError(f"{view.name} has no {size} indices from {start} on in dimension {dim}")
    return view.crop(Box.whole(view.shape).along(dim, start, size))


def concat(views: Sequence[View], dim: int) -> View:
    """The views end to end, under the first one's name. Raises ValueError if they do not fit together."""
    if len({(view.dtype, view.summed, view.divisor, with_dim(view.shape, dim, 0)) for view in views}) > 1:
        raise ValueError(f"{views[0].name} and its fellows differ outside dimension {dim}")
    pieces, end = [], 0
    for view in views:
        pieces += [Piece(box.along(dim, end, box.shape[dim]), copies) for box, copies in view.pieces]
        end += view.shape[dim]
    return replace(views[0], shape=with_dim(views[0].shape, dim, end), pieces=tuple(pieces))


def transpose(view: View) -> View:
    """Its dimensions in reverse order. A vector stays as it is."""
    return _with_axes(view, tuple(reversed(range(len(view.shape)))))


def unstack(view: View) -> list[View]:
    """One view for each index of the first dimension."""
    rest = tuple(range(1, len(view.shape)))
    return [_with_axes(narrow(view, 0, at, 1), rest) for at in range(view.shape[0])]


def stack(views: Sequence[View]) -> View:
    return concat([_with_axes(view, (None, *range(len(view.shape)))) for view in views], 0)


def add_product(view: View, product: Product) -> View:
    """The sum, in float32. Raises ValueError if the shapes differ."""
    if view.shape != product.shape or view.summed or view.divisor != 1:
        raise ValueError(f"{view.name} is {list(view.shape)}, and its update {list(product.shape)}")
    pieces = tuple(Piece(box, (copies[0], product.narrow(box))) for box, copies in view.pieces)
    return View(view.name, view.shape, "float32", pieces, summed=True)


def _pick_axes(values: Shape, axes: _Axes, new: int) -> Shape:
    return tuple(new if axis is None else values[axis] for axis in axes)


class Derived(ABC):
    """A chunk that is another copy's elements in a new arrangement."""

    __slots__ = ()

    @abstractmethod
    def starting_at(self, origin: Shape) -> Copy:
        """The element of the other copy that is at `origin` here."""


@dataclass(frozen=True, slots=True)
class _Reordered(Derived):
    copy: Copy
    axes: _Axes

    def starting_at(self, origin: Shape) -> Copy:
        starts, dims = dict(zip(self.axes, origin, strict=True)), range(len(self.copy.shape))
        return self.copy.narrow(Box(tuple(starts.get(dim, 0) for dim in dims), (1,) * len(dims)))

    @property
    def shard(self) -> Shard:
        shard = self.copy.resolve()
        return replace(
            shard, shape=_pick_axes(shard.shape, self.axes, 1), strides=_pick_axes(shard.strides, self.axes, 0)
        )


def _with_axes(view: View, axes: _Axes) -> View:
    def moved(copy: Copy) -> Copy:
        shape = _pick_axes(copy.shape, axes, 1)
        chunk = _Reordered(copy, axes)
        return chunk.shard if isinstance(copy, Shard) else Deferred(chunk, copy.dtype, shape, (0,) * len(shape))

    pieces = tuple(
        Piece(Box(_pick_axes(box.origin, axes, 0), _pick_axes(box.shape, axes, 1)), tuple(map(moved, copies)))
        for box, copies in view.pieces
    )
    return replace(view, shape=_pick_axes(view.shape, axes, 1), pieces=pieces)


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
