"""Reasons not to write an output from a checkpoint that can well be read, compared and loaded."""

from collections.abc import Collection, Iterable
from typing import Literal, NamedTuple

from unickpt.core.index import Index
from unickpt.errors import UnickptError, raise_all

Code = Literal["unused rule", "unread optimizer"]


class Blocker(NamedTuple):
    """One such reason."""

    code: Code
    error_type: type[UnickptError]
    message: str


class Blockers(list[Blocker]):
    """A detail: all that the readers found."""


def blockers_of(index: Index) -> Blockers:
    return index.detail(Blockers) or Blockers()


def add_blockers(index: Index, more: Iterable[Blocker]) -> Index:
    blockers = Blockers([*blockers_of(index), *more])
    return index.with_detail(blockers) if blockers else index


def require_writable(index: Index, harmless: Collection[Code] = ()) -> None:
    """Raises if there are any, except those that are `harmless` for this output."""
    raise_all([each.error_type(each.message) for each in blockers_of(index) if each.code not in harmless])
