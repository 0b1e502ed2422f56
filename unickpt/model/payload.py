"""The contents of one output buffer."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from unickpt.model.dtypes import itemsize
from unickpt.model.view import View


class Fragment(NamedTuple):
    """Some elements of a flattened view, and where they start in the buffer."""

    view: View
    elements: range
    position: int


@dataclass(frozen=True, eq=False)
class Payload:
    """Fragments in ascending order, with zeros between them. They are listed on demand, to keep plans small."""

    dtype: str
    numel: int
    fragments: Callable[[], Iterable[Fragment]]

    @classmethod
    def of(cls, view: View, dtype: str | None = None) -> "Payload":
        return cls(dtype or view.dtype, view.numel, lambda: [Fragment(view, range(view.numel), 0)])

    @property
    def size(self) -> int:
        return self.numel * itemsize(self.dtype)
