"""A DCP's own keys, so that it can be written again under them."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from unickpt.core.details import AsSaved
from unickpt.formats.pytorch.tree import Path


class DcpItem(NamedTuple):
    """What one key holds."""

    path: tuple[str | int, ...] | None  # in the nested state dict, if the checkpoint records it
    value: Any  # a view, or inert data


@dataclass(frozen=True)
class ExtraStatePart:
    """A DCP item that holds a module's extra state, or the part of it at `within`."""

    name: str
    whole: Any  # as it was read
    within: Path
    value: Any


@dataclass(frozen=True)
class DcpInfo(AsSaved):
    """The items of a DCP, as a detail of its index."""

    items: dict[str, DcpItem]
    side_files: list[str]  # what has to lie beside them
