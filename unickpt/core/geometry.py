"""Boxes in row-major tensors."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

from unickpt.core import limits

Shape = tuple[int, ...]
_INTS = frozenset({int})
# A model has few shapes for its many tensors. Sharing the results saves memory too.
by_shape = lru_cache(maxsize=4096, typed=True)


class Box(NamedTuple):
    """A block of elements: its first corner, and its sizes."""

    origin: Shape
    shape: Shape

    @staticmethod
    @by_shape
    def whole(shape: Shape) -> "Box":
        return Box((0,) * len(shape), shape)

    @property
    def numel(self) -> int:
        return prod(self.shape)

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(start, start + size) for start, size in zip(*self, strict=True))

    def overlap(self, other: "Box") -> "Box | None":
        origin, shape = [], []
        for start, size, other_start, other_size in zip(*self, *other, strict=True):
            low, high = max(start, other_start), min(start + size, other_start + other_size)
            if high <= low:
                return None
            origin.append(low)
            shape.append(high - low)
        return Box(tuple(origin), tuple(shape))

    def moved(self, source: Shape, target: Shape | None = None) -> "Box":
        """The same box in coordinates where the point `source` is at `target` (default: zero)."""
        target = target or (0,) * len(source)
        return Box(tuple(o - s + t for o, s, t in zip(self.origin, source, target, strict=True)), self.shape)

    def along(self, dim: int, start: int, size: int) -> "Box":
        return Box(with_dim(self.origin, dim, self.origin[dim] + start), with_dim(self.shape, dim, size))


def with_dim(values: Sequence[int], dim: int, value: int) -> Shape:
    return (*values[:dim], value, *values[dim + 1 :])


def ceil_div(amount: int, divisor: int) -> int:
    return -(-amount // divisor)


def round_up(amount: int, multiple: int) -> int:
    return ceil_div(amount, multiple) * multiple


@by_shape
def row_major(shape: Shape) -> Shape:
    return tuple(prod(max(size, 1) for size in shape[dim + 1 :]) for dim in range(len(shape)))


@by_shape
def extent(shape: Shape, strides: Shape) -> int:
    """How many elements lie from a strided tensor's first to its last."""
    return 0 if 0 in shape else 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


@by_shape
def is_contiguous(shape: Shape, strides: Shape) -> bool:
    expected = 1
    for size, stride in zip(reversed(shape), reversed(strides), strict=True):
        if size != 1 and stride != expected:
            return 0 in shape
        expected *= size
    return True


def split_flat_range(shape: Shape, start: int, stop: int, most: int) -> Iterator[Box]:
    """Cover elements [start, stop) of the flattened tensor, in order, with boxes of at most `most` elements."""
    strides = row_major(shape)
    while start < stop:
        if not shape:
            yield Box((), ())
            return
        room = min(stop - start, most)
        dim = next(dim for dim, stride in enumerate(strides) if stride <= room and start % stride == 0)
        origin = tuple(start // stride % size for size, stride in zip(shape, strides, strict=True))
        count = min(room // strides[dim], shape[dim] - origin[dim])
        yield Box(origin, (*(1,) * dim, count, *shape[dim + 1 :]))
        start += count * strides[dim]


def as_shape(values: Any) -> Shape:
    """Sizes from a file, as a shape. Raises ValueError unless they are a tensor's."""
    if len(values) > limits.DIMENSIONS or not _INTS.issuperset(map(type, values)):
        raise ValueError("a shape is not a short list of sizes")
    return _checked_shape(*values)


@by_shape
def _checked_shape(*sizes: int) -> Shape:
    if not all(0 <= size < 2**62 for size in sizes):
        raise ValueError("a shape is not a short list of sizes")
    return sizes
