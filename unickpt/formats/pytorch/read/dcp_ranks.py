"""Joins a DCP that was saved with use_collectives=False: each rank lists and writes all that it holds."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from unickpt.core.dtypes import FLOATS
from unickpt.core.geometry import Box
from unickpt.core.objects import fingerprint
from unickpt.core.view import Piece, View
from unickpt.errors import UnsupportedCheckpointError, parsing
from unickpt.formats.pytorch.dcp_info import DcpItem
from unickpt.formats.pytorch.read.rank_files import disagreements, own_entries
from unickpt.formats.pytorch.read.state_dict import StateDict
from unickpt.formats.pytorch.tree import Path, nested, without_views
from unickpt.transfer.samples import are_equal


def join_ranks(paths: list[str], by_rank: Iterable[dict[str, DcpItem]], saved: StateDict) -> dict[str, DcpItem]:
    """The items of all ranks. Of a whole value it takes the first rank's, and notes in `saved` where others differ."""
    items: dict[str, DcpItem] = {}
    pieces: dict[str, dict[Box, Piece]] = defaultdict(dict)
    first: dict[Path, Any] = {}
    for rank, (path, own_items) in enumerate(zip(paths, by_rank, strict=True)):
        own: dict[Path, Any] = {}
        with parsing(path, "DCP metadata"):
            for key, item in own_items.items():
                earlier = items.setdefault(key, item).value
                if _is_part(item.value) or _is_part(earlier):
                    _add_pieces(path, earlier, item.value, pieces[key])
                else:
                    own[item.path or (key,)] = without_views(item.value)
            saved.doubts += disagreements(path, own, paths[0], first)
            if different := own_entries(own, first, is_in_list=_has_position):
                saved.rank_states[rank] = nested(different, lists=True)
            first = own | first
    for key, by_box in pieces.items():
        items[key] = DcpItem(items[key].path, replace(items[key].value, pieces=tuple(by_box.values())))
    return items


def _has_position(path: Path) -> bool:
    return any(type(key) is int for key in path)


def _is_part(value: Any) -> bool:
    return isinstance(value, View) and (len(value.pieces) > 1 or not value.is_complete)


def _add_pieces(path: str, whole: Any, part: Any, by_box: dict[Box, Piece]) -> None:
    """A box that several ranks hold is a replica, as under HSDP, only if its values are the same."""
    if not (isinstance(whole, View) and isinstance(part, View)) or (whole.shape, whole.dtype) != (
        part.shape,
        part.dtype,
    ):
        raise ValueError("a tensor has another shape or type than on an earlier rank")
    for piece in part.pieces:
        earlier = by_box.setdefault(piece.box, piece)
        if earlier is not piece and not _are_replicas(earlier, piece):
            raise UnsupportedCheckpointError(
                f"{path}: has other values than an earlier rank for the same part of {part.name}, and nothing says how "
                "they fit together. Save the tensors as DTensors on a mesh of all the ranks."
            )


def _are_replicas(one: Piece, other: Piece) -> bool:
    """By their checksums, or by their values where those are missing."""
    first, second = (View.of("", piece.copies[0].resolve()) for piece in (one, other))
    is_same = fingerprint(without_views(first)) == fingerprint(without_views(second))
    return is_same or (first.dtype in FLOATS and are_equal(first, second))
