"""Headers that are parsed on demand, and the checks that parse them."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from unickpt.core.issues import Issue

Header = TypeVar("Header")


class Lazy(Generic[Header]):
    """A file's header. It is parsed when first needed, unless another process hands it over."""

    __slots__ = ("_header",)

    def parse(self) -> Header:
        raise NotImplementedError

    def get(self) -> Header:
        if (header := self.peek()) is None:
            self.put(header := self.parse())
        return header

    def peek(self) -> Header | None:
        return getattr(self, "_header", None)

    def put(self, header: Header | None) -> None:
        self._header = header


class FileCheck(NamedTuple):
    """`run` opens one file, and yields its issues or raises for its damage. What it parses stays in `headers`."""

    run: Callable[[], Iterable[Issue]]
    headers: Sequence[Lazy[Any]]
