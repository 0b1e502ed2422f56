"""Headers that are parsed on demand, and the checks that parse them."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from unickpt.core.report import Issue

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
    """A check of one file. `run` yields its issues or raises for its damage, and leaves its `headers` parsed."""

    run: Callable[[], Iterable[Issue]]
    headers: Sequence[Lazy[Any]]
