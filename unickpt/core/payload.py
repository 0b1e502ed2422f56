"""The contents of one output buffer."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from unickpt.core.dtypes import itemsize
from unickpt.core.view import View


class Fragment(NamedTuple):
    """Some elements of a flattened view, and where they start in the buffer."""

    view: View
    elements: range
    position: int


@dataclass(slots=True)
class _Whole:
    """A closure would take several times the memory."""

    view: View

    def __call__(self) -> list[Fragment]:
        return [Fragment(self.view, range(self.view.numel), 0)]


@dataclass(frozen=True, eq=False, slots=True)
class Payload:
    """Fragments in ascending order, with zeros between them. They are listed on demand, to keep plans small."""

    dtype: str
    numel: int
    fragments: Callable[[], Iterable[Fragment]]
    repeats: bool = False  # it is one whole view, which other payloads hold too, and check
    is_state: bool = False  # of an optimizer, which no other payload repeats

    @classmethod
    def of(cls, view: View, dtype: str | None = None, repeats: bool = False) -> "Payload":
        return cls(dtype or view.dtype, view.numel, _Whole(view), repeats)

    @property
    def whole(self) -> View | None:
        """The view from which `of` would make it again."""
        return self.fragments.view if isinstance(self.fragments, _Whole) and not self.repeats else None

    @property
    def size(self) -> int:
        return self.numel * itemsize(self.dtype)

    def within(self, first: int, stop: int) -> Iterator[tuple[View | None, range, int]]:
        """The fragments in a range of bytes, clipped to it. The zeros between them come without a view."""
        size = itemsize(self.dtype)
        position, end = first // size, stop // size
        for view, elements, start in self.fragments():
            if wanted := elements[max(position - start, 0) : max(end - start, 0)]:
                if start > position:
                    yield None, range(start - position), position
                position = max(start, position)
                yield view, wanted, position
                position += len(wanted)
        if end > position:
            yield None, range(end - position), position
