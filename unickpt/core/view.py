"""A tensor as pieces of files: shards, and the tilings that put shards together or reshard them."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby, pairwise, product
from math import prod
from operator import add
from typing import NamedTuple, Protocol

from unickpt.core.dtypes import Array, itemsize
from unickpt.core.geometry import Box, Shape, by_shape, extent, is_contiguous, row_major, split_flat_range
from unickpt.core.records import Span, StripedBytes


@dataclass(unsafe_hash=True, slots=True)  # never changed, but a frozen one is slow to make, and there are millions
class Shard:
    """A strided array in a stream. `offset` and `strides` count elements."""

    stream: StripedBytes
    dtype: str
    shape: Shape
    strides: Shape
    offset: int = 0

    @classmethod
    def dense(cls, stream: StripedBytes, dtype: str, shape: Shape) -> "Shard":
        return cls(stream, dtype, shape, row_major(shape))

    def narrow(self, box: Box) -> "Shard":
        offset = self.offset + sum(start * stride for start, stride in zip(box.origin, self.strides, strict=True))
        return Shard(self.stream, self.dtype, box.shape, self.strides, offset)

    def resolve(self) -> "Shard":
        return self

    def runs(self) -> Iterator[Span]:
        """The bytes from the first element to the last."""
        size = itemsize(self.dtype)
        return self.stream.runs(self.offset * size, extent(self.shape, self.strides) * size)


class Chunk(Protocol):
    """A stored tensor that is opened on demand."""

    @property
    def shard(self) -> Shard: ...


@dataclass(frozen=True, slots=True)
class Deferred:
    """Part of a shard whose strides only its own header tells. That is not opened until the bytes are needed."""

    chunk: Chunk
    dtype: str
    shape: Shape
    origin: Shape

    def narrow(self, box: Box) -> "Deferred":
        return Deferred(self.chunk, self.dtype, box.shape, tuple(map(add, self.origin, box.origin)))

    def resolve(self) -> Shard:
        return self.chunk.shard.narrow(Box(self.origin, self.shape))

    def runs(self) -> Iterator[Span]:
        return self.resolve().runs()


Axes = tuple[tuple[int, int], ...]  # for each dimension, the one that it moves along in another tensor, and how far


def move_along(axes: Axes, steps: Sequence[int], origin: Shape) -> Shape:
    position = list(origin)
    for (dim, size), count in zip(axes, steps, strict=True):
        if size:
            position[dim] += size * count
    return tuple(position)


class Input(NamedTuple):
    """What a formula reads, in a type of its choice."""

    view: "View"
    dtype: str
    part: Box | None = None  # all that it needs of a small view, which a reader then keeps whole


class Formula(Protocol):
    """A tensor that is in no file."""

    def list_inputs(self, box: Box) -> Sequence[Input]: ...

    def compute(self, box: Box, values: Iterator[Array], dtype: str) -> Array:
        """In `dtype`, or in any type to be rounded to that. It may change an input that has no `part`."""
        ...


@dataclass(frozen=True, slots=True)
class Computed:
    """Part of a formula's result, from `origin` on. It is computed as it is read."""

    formula: Formula
    dtype: str
    shape: Shape
    origin: Shape
    axes: Axes

    def narrow(self, box: Box) -> "Computed":
        return Computed(self.formula, self.dtype, box.shape, move_along(self.axes, box.origin, self.origin), self.axes)

    @property
    def bounds(self) -> Box:
        """The box of the result that holds it."""
        return Box(self.origin, move_along(self.axes, [size - 1 for size in self.shape], (1,) * len(self.origin)))

    def list_views(self) -> Iterator["View"]:
        """Those that it is computed from."""
        return (view.crop(part) if part else view for view, _, part in self.formula.list_inputs(self.bounds))

    def resolve(self) -> Shard:
        raise TypeError("it is in no file")

    def runs(self) -> Iterator[Span]:
        copies = (copy for view in self.list_views() for piece in view.pieces for copy in piece.copies)
        return (span for copy in copies for span in copy.runs())


Copy = Shard | Deferred | Computed


class Piece(NamedTuple):
    """One box of a tensor, with the copy of it that each of its holders saved."""

    box: Box
    copies: tuple[Copy, ...]


class Tile(NamedTuple):
    """A box of the whole tensor, and where it starts in one rank's shard."""

    box: Box
    local_origin: Shape


@dataclass(frozen=True)
class Tiling:
    """How a whole tensor is spread over ranks. It serves both ways: to join a source and to cut a target."""

    shape: Shape
    shard_shapes: Sequence[Shape]
    tiles: Sequence[Sequence[Tile]]

    @staticmethod
    @by_shape
    def replicated(shape: Shape, ranks: int = 1) -> "Tiling":
        box = Box.whole(shape)
        return Tiling(shape, [shape] * ranks, [[Tile(box, box.origin)]] * ranks)

    @cached_property
    def is_trivial(self) -> bool:
        """Whether one rank has all of it, as it is."""
        whole = Box.whole(self.shape)
        return bool(whole.numel) and [*self.shard_shapes, *map(list, self.tiles)] == [
            self.shape,
            [(whole, whole.origin)],
        ]


@dataclass(unsafe_hash=True, slots=True)  # as `Shard`
class View:
    """A tensor made of disjoint pieces. Elements outside them are zero. The copies of a piece must be equal."""

    name: str
    shape: Shape
    dtype: str
    pieces: tuple[Piece, ...]

    @classmethod
    def of(cls, name: str, shard: Shard) -> "View":
        return cls(name, shard.shape, shard.dtype, (Piece(Box.whole(shard.shape), (shard,)),))

    @classmethod
    def computed(cls, name: str, shape: Shape, dtype: str, formula: Formula) -> "View":
        box = Box.whole(shape)
        copy = Computed(formula, dtype, shape, box.origin, tuple((dim, 1) for dim in range(len(shape))))
        return cls(name, shape, dtype, (Piece(box, (copy,)),) if box.numel else ())

    @classmethod
    def join(cls, name: str, tiling: Tiling, shards: Sequence[Shard]) -> "View":
        """Place the shards. Tiles that overlap are cut at each other's edges and become copies of one piece."""
        if tiling.is_trivial and len(shards) == 1 and shards[0].shape == tiling.shape:
            return cls.of(name, shards[0])
        placed = [(tile, shard) for tiles, shard in zip(tiling.tiles, shards, strict=True) for tile in tiles]
        placed = [(tile, shard) for tile, shard in placed if tile.box.numel]
        edges = [
            sorted({tile.box.origin[dim] + end for tile, _ in placed for end in (0, tile.box.shape[dim])})
            for dim in range(len(tiling.shape))
        ]
        copies: dict[Box, list[Shard]] = {}
        for tile, shard in placed:
            for cell in _cells(tile.box, edges):
                copies.setdefault(cell, []).append(shard.narrow(cell.moved(tile.box.origin, tile.local_origin)))
        pieces = tuple(Piece(box, tuple(found)) for box, found in copies.items())
        return cls(name, tiling.shape, shards[0].dtype, pieces)

    @property
    def numel(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * itemsize(self.dtype)

    @property
    def is_complete(self) -> bool:
        return sum(piece.box.numel for piece in self.pieces) == self.numel

    @property
    def is_computed(self) -> bool:
        return any(type(piece.copies[0]) is Computed for piece in self.pieces)

    @property
    def overlaps(self) -> bool:
        """Whether two pieces claim one element, which only a damaged file makes them do."""
        boxes = [piece.box for piece in self.pieces]
        return _any_overlap(boxes, 0) if self.shape else len(boxes) > 1

    def as_line(self) -> Shard | None:
        """The flattened tensor as one shard, if it is stored just so. It can be read without any geometry."""
        if len(self.pieces) != 1 or len(self.pieces[0].copies) != 1 or type(self.pieces[0].copies[0]) is Computed:
            return None
        box, shard = self.pieces[0].box, self.pieces[0].copies[0].resolve()
        if box.shape != self.shape or any(box.origin) or not is_contiguous(shard.shape, shard.strides):
            return None
        return shard if shard.strides == (1,) else Shard(shard.stream, shard.dtype, (self.numel,), (1,), shard.offset)

    def within(self, box: Box) -> Iterator[Piece]:
        """The pieces that meet `box`, clipped to it."""
        low, high = (box.origin[0], box.origin[0] + box.shape[0]) if box.shape else (0, 0)
        for piece in self.pieces:
            origin, shape = piece.box
            if shape and (origin[0] >= high or origin[0] + shape[0] <= low):  # quickly, since there may be thousands
                continue
            if (part := piece.box.overlap(box)) is not None:
                inner = part.moved(piece.box.origin)
                yield Piece(part, tuple(copy.narrow(inner) for copy in piece.copies))

    def spans(self, elements: range) -> Iterator[Span]:
        """The bytes that these elements are read from. Listing them opens their files' headers."""
        if elements and (line := self.as_line()):
            size = itemsize(line.dtype)
            yield from line.stream.runs((line.offset + elements.start) * size, len(elements) * size)
            return
        for box in split_flat_range(self.shape, elements.start, elements.stop, self.numel):
            yield from (span for piece in self.within(box) for copy in piece.copies for span in copy.runs())

    def end_spans(self, elements: range) -> Iterator[Span]:
        """Those of the first and the last."""
        return (span for end in (elements[:1], elements[-1:]) for span in self.spans(end))

    def cut(self, tiling: Tiling, rank: int) -> "View":
        """What `rank` holds under `tiling`."""
        if tiling.is_trivial and tiling.shape == self.shape:
            return self
        pieces = tuple(
            Piece(piece.box.moved(tile.box.origin, tile.local_origin), piece.copies)
            for tile in tiling.tiles[rank]
            for piece in self.within(tile.box)
        )
        return replace(self, shape=tiling.shard_shapes[rank], pieces=pieces)

    def crop(self, box: Box) -> "View":
        if box == Box.whole(self.shape) and 0 not in self.shape:  # writers tell views apart by their identity
            return View(self.name, box.shape, self.dtype, self.pieces)
        pieces = tuple(Piece(piece.box.moved(box.origin), piece.copies) for piece in self.within(box))
        return replace(self, shape=box.shape, pieces=pieces)


class Repeat(View):
    """A view that another rank reads too. That one checks it, and compares its copies."""

    __slots__ = ()

    @classmethod
    def like(cls, view: View) -> "Repeat":
        return cls(view.name, view.shape, view.dtype, tuple(Piece(box, copies[:1]) for box, copies in view.pieces))


def _cells(box: Box, edges: list[list[int]]) -> Iterator[Box]:
    intervals = [
        list(pairwise(marks[bisect_left(marks, start) : bisect_left(marks, start + size) + 1]))
        for start, size, marks in zip(*box, edges, strict=True)
    ]
    for cell in product(*intervals):
        yield Box(tuple(low for low, _ in cell), tuple(high - low for low, high in cell))


def _any_overlap(boxes: list[Box], dim: int) -> bool:
    """Sweeps along `dim`. Boxes that are open at the same time have to be apart in a later dimension."""
    if len(boxes) < 2 or dim == len(boxes[0].shape):
        return len(boxes) > 1
    active: list[Box] = []
    for start, starting in groupby(sorted(boxes, key=lambda box: box.origin[dim]), lambda box: box.origin[dim]):
        active = [box for box in active if box.origin[dim] + box.shape[dim] > start] + list(starting)
        if _any_overlap(active, dim + 1):
            return True
    return False
