"""A tensor as pieces of files: shards, and the tilings that put shards together or reshard them."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import groupby, pairwise, product
from math import prod
from operator import add, mul
from typing import Any, NamedTuple, Protocol

from unickpt.core.compact import Compact
from unickpt.core.dtypes import Array, itemsize
from unickpt.core.geometry import Box, Shape, by_shape, extent, is_contiguous, row_major, split_flat_range
from unickpt.core.records import Span, StripedBytes


@dataclass(unsafe_hash=True, slots=True)  # never changed, but a frozen one is slow to make, and there are millions
class Shard(Compact):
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
        offset = self.offset + sum(map(mul, box.origin, self.strides))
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
class Deferred(Compact):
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

    @cached_property
    def cells(self) -> list[tuple[Box, list[tuple[int, Box]]]]:
        """The tiles, cut at each other's edges. Each has the ranks that hold it, and its place in their shards."""
        placed = [(rank, tile) for rank, tiles in enumerate(self.tiles) for tile in tiles if tile.box.numel]
        edges = [
            sorted({tile.box.origin[dim] + end for _, tile in placed for end in (0, tile.box.shape[dim])})
            for dim in range(len(self.shape))
        ]
        holders: dict[Box, list[tuple[int, Box]]] = {}
        for rank, tile in placed:
            for cell in _cells(tile.box, edges):
                holders.setdefault(cell, []).append((rank, cell.moved(tile.box.origin, tile.local_origin)))
        return list(holders.items())


@lru_cache(maxsize=256)  # every layer has the same, but one can be long
def _plan_cut(boxes: tuple[Box, ...], tiles: tuple[Tile, ...]) -> list[tuple[int, Box | None, Box]]:
    """For each piece of the result: the piece that it is from, its part of that unless it is all, and its box."""
    met = ((tile, at, box, box.overlap(tile.box)) for tile in tiles for at, box in enumerate(boxes))
    return [
        (at, None if part == box else part.moved(box.origin), part.moved(tile.box.origin, tile.local_origin))
        for tile, at, box, part in met
        if part is not None
    ]


class _Pieces:
    """Most views are one copy of the whole, and hold just that."""

    def __get__(self, view: "View | None", _: object = None) -> tuple[Piece, ...]:
        if view is None:
            raise AttributeError("pieces")  # so the field has no default
        held = view._held
        return held if isinstance(held, tuple) else (Piece(Box.whole(view.shape), (held,)),)

    def __set__(self, view: "View", pieces: tuple[Piece, ...]) -> None:
        is_whole = len(pieces) == 1 and len(pieces[0].copies) == 1 and pieces[0].box == Box.whole(view.shape)
        view._held = pieces[0].copies[0] if is_whole else tuple(pieces)


class _Holder(Compact):
    __slots__ = ("_held",)
    _held: tuple[Piece, ...] | Copy


@dataclass(unsafe_hash=True)  # as `Shard`
class View(_Holder):
    """A tensor made of disjoint pieces. Elements outside them are zero. The copies of a piece must be equal."""

    __slots__ = ("dtype", "name", "shape")
    name: str
    shape: Shape
    dtype: str
    pieces: _Pieces = _Pieces()

    def __reduce__(self) -> tuple[Any, ...]:
        if isinstance(held := self._held, tuple) or type(self) is not View:
            return super().__reduce__()
        return _of_one_copy, (self.name, self.shape, self.dtype, held)

    @classmethod
    def of(cls, name: str, shard: Shard) -> "View":
        return _of_one_copy(name, shard.shape, shard.dtype, shard)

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
        if len(shards) != len(tiling.tiles):
            raise ValueError("it has another number of shards than of ranks")
        pieces = tuple(
            Piece(
                box,
                tuple(
                    [
                        shards[rank] if own.shape == shards[rank].shape else shards[rank].narrow(own)
                        for rank, own in holders
                    ]
                ),
            )
            for box, holders in tiling.cells
        )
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
        if isinstance(held := self._held, (tuple, Computed)):
            return None
        if not is_contiguous((shard := held.resolve()).shape, shard.strides):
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
        own = self.pieces
        pieces = [
            Piece(box, own[at].copies if part is None else tuple([copy.narrow(part) for copy in own[at].copies]))
            for at, part, box in _plan_cut(tuple([piece.box for piece in own]), tuple(tiling.tiles[rank]))
        ]
        return type(self)(self.name, tiling.shard_shapes[rank], self.dtype, tuple(pieces))

    def crop(self, box: Box) -> "View":
        if box == Box.whole(self.shape) and 0 not in self.shape:  # writers tell views apart by their identity
            return View(self.name, box.shape, self.dtype, self.pieces)
        pieces = tuple(Piece(piece.box.moved(box.origin), piece.copies) for piece in self.within(box))
        return replace(self, shape=box.shape, pieces=pieces)


def _of_one_copy(name: str, shape: Shape, dtype: str, copy: Copy) -> View:
    view = View.__new__(View)
    view.name, view.shape, view.dtype, view._held = name, shape, dtype, copy
    return view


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
