"""A mixture of experts has 100,000 tensors, so what there is of each has to be small, also on its way to the ranks."""

from dataclasses import fields
from functools import cache
from operator import attrgetter
from typing import Any


@cache
def _make_getter(kind: Any) -> Any:
    return attrgetter(*(field.name for field in fields(kind)))


class Compact:
    """A dataclass that is pickled as its arguments. By default pickle makes a dict for each, and keeps them all."""

    __slots__ = ()

    def __reduce__(self) -> tuple[Any, ...]:
        kind: Any = type(self)
        return kind, _make_getter(kind)(self)
