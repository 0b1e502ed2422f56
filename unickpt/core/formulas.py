"""What computed views compute: sums, products and more. Each gives any box of its result from boxes of its inputs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from unickpt.core.dtypes import FLOATS, NUMPY, Array
from unickpt.core.geometry import Box
from unickpt.core.view import Input, View

_LARGEST_CONSTANT = 1 << 23  # elements


@dataclass(frozen=True)
class Sum:
    """The weighted sum, divided. It is rounded only as it is read."""

    views: tuple[View, ...]
    weights: tuple[float, ...]
    divisor: float
    wide: str  # the type to add in

    def list_inputs(self, box: Box) -> list[Input]:
        return [Input(view.crop(box), self.wide) for view in self.views]

    def compute(self, box: Box, values: Iterator[Array], dtype: str) -> Array:
        terms = (value if w == 1 else value * w for value, w in zip(values, self.weights, strict=True))
        total = np.asarray(next(terms))
        for term in terms:
            total += term
        if self.divisor != 1:
            total /= self.divisor
        return total


def add_up(views: Sequence[View], divisor: int = 1, dtype: str | None = None) -> View:
    first = views[0]
    wide = "float32" if first.dtype in FLOATS - {"float64"} else "float64"
    formula = Sum(tuple(views), (1,) * len(views), divisor, wide)
    return View.computed(first.name, first.shape, dtype or first.dtype, formula)


def average(views: Sequence[View], weights: Sequence[float]) -> View:
    """In float64, in which equal values keep their value."""
    dtype = "float64" if any(view.dtype == "float64" for view in views) else "float32"
    return View.computed(
        views[0].name, views[0].shape, dtype, Sum(tuple(views), tuple(weights), sum(weights), "float64")
    )


@dataclass(frozen=True)
class Product:
    """`scale * left @ right`, of two matrices or of two stacks of them."""

    left: View
    right: View
    scale: float

    def list_inputs(self, box: Box) -> list[Input]:
        inner, last = self.left.shape[-1], len(box.shape) - 1
        rows = Box((*box.origin[:-1], 0), (*box.shape[:-1], inner))
        columns = box.along(last - 1, -box.origin[last - 1], inner)
        return [
            Input(view, "float32", part) if view.numel <= _LARGEST_CONSTANT else Input(view.crop(part), "float32")
            for view, part in ((self.left, rows), (self.right, columns))
        ]

    def compute(self, box: Box, values: Iterator[Array], dtype: str) -> Array:
        result: Array = next(values) @ next(values)
        result *= np.float32(self.scale)
        return result


def multiply(left: View, right: View, scale: float) -> View:
    """Raises ValueError if the factors do not fit each other."""
    if (left.shape[:-2], left.shape[-1]) != (right.shape[:-2], right.shape[-2]):
        raise ValueError(f"{left.name} is {list(left.shape)}, and {right.name} {list(right.shape)}")
    return View.computed(left.name, (*left.shape[:-1], right.shape[-1]), "float32", Product(left, right, scale))


@dataclass(frozen=True)
class RowsOfLength:
    """A matrix whose rows are scaled to given lengths."""

    matrix: View
    lengths: View

    def list_inputs(self, box: Box) -> list[Input]:
        rows = Box.whole(self.matrix.shape).along(0, box.origin[0], box.shape[0])
        return [Input(self.matrix.crop(rows), "float32"), Input(self.lengths, "float32", Box(*(x[:1] for x in box)))]

    def compute(self, box: Box, values: Iterator[Array], dtype: str) -> Array:
        rows, lengths = values
        result: Array = rows[:, box.slices[1]] * (lengths / np.linalg.norm(rows, axis=1))[:, None]
        return result


@dataclass(frozen=True)
class Shifted:
    """A tensor with a number added to each element."""

    view: View
    amount: float

    def list_inputs(self, box: Box) -> list[Input]:
        return [Input(self.view.crop(box), "float32")]

    def compute(self, box: Box, values: Iterator[Array], dtype: str) -> Array:
        result: Array = next(values) + np.float32(self.amount)
        return result


def shift(view: View, amount: float) -> View:
    return View.computed(view.name, view.shape, "float32", Shifted(view, amount))


@dataclass(frozen=True)
class Alternating:
    """The first row of each tensor, then the second of each, and so on. As pieces, each row would be one."""

    views: tuple[View, ...]

    def list_inputs(self, box: Box) -> list[Input]:
        return [Input(view.crop(own), view.dtype) for view, own, _ in self._list_parts(box)]

    def compute(self, box: Box, values: Iterator[Array], dtype: str) -> Array:
        result = np.empty(box.shape, NUMPY[self.views[0].dtype])
        for (_, _, first), rows in zip(self._list_parts(box), values, strict=True):
            result[first :: len(self.views)] = rows
        return result

    def _list_parts(self, box: Box) -> Iterator[tuple[View, Box, int]]:
        """Each tensor that has rows in the box, these rows, and where the first is."""
        count = len(self.views)
        for first in range(min(count, box.shape[0])):
            start, number = divmod(box.origin[0] + first, count)
            size = len(range(first, box.shape[0], count))
            yield self.views[number], Box((start, *box.origin[1:]), (size, *box.shape[1:])), first


def alternate(views: Sequence[View]) -> View:
    """Raises ValueError unless they have one shape and type."""
    if len({(view.shape, view.dtype) for view in views}) > 1:
        raise ValueError(f"{views[0].name} and its fellows differ in shape or type")
    first = views[0]
    return View.computed(
        first.name, (first.shape[0] * len(views), *first.shape[1:]), first.dtype, Alternating(tuple(views))
    )
