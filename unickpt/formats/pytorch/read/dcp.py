"""PyTorch's distributed checkpoint: `.metadata` lists chunks, each a torch file inside a data file.

After a save with use_collectives=False each rank has its own metadata, and lists all that it holds.
"""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from unickpt.containers import torch_load
from unickpt.containers.rebuild import LowBitStateError, get_tensor_class, quantised_error
from unickpt.core import limits
from unickpt.core.checks import FileCheck, Lazy
from unickpt.core.dtypes import FLOATS, itemsize
from unickpt.core.geometry import Box, Shape, as_shape
from unickpt.core.names import is_extra_state
from unickpt.core.objects import StoredTensor, fields, fingerprint
from unickpt.core.report import Issue
from unickpt.core.tensor import Tensor
from unickpt.core.view import Deferred, Piece, Shard, View
from unickpt.errors import (
    RESTORE,
    SALVAGE,
    DamagedCheckpointError,
    UnsafeCheckpointError,
    UnsupportedCheckpointError,
    listed,
    parsing,
)
from unickpt.formats.pytorch.details import DcpItem
from unickpt.formats.pytorch.names import DCP_SUFFIX, METADATA, RANK_METADATA
from unickpt.formats.pytorch.read.rank_files import find_own_entries, list_disagreements
from unickpt.formats.pytorch.read.state_dict import MODEL_KEYS, StateDict, join_pieces
from unickpt.formats.pytorch.tree import Path, nest_entries, without_views
from unickpt.storage import source
from unickpt.transfer.compare import are_equal

_RANK_IN_NAME = re.compile(r"__([0-9]{1,6})_")
_OF_AN_OPTIMIZER = re.compile(r"(^|\.)state\.|^optim")
_CHUNKS_AT_ONCE = 32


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
            saved.suspects += list_disagreements(path, own, paths[0], first)
            if different := find_own_entries(own, first, is_in_list=_has_position):
                saved.rank_states[rank] = nest_entries(different, lists=True)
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


@dataclass(slots=True, eq=False)
class Chunk(Lazy[StoredTensor]):
    """One item of a data file: a box of a tensor, or any other object."""

    name: str
    path: str
    offset: int
    length: int
    dtype: str = ""
    shape: Shape = ()
    is_needed: bool = True

    def load(self) -> Any:
        return torch_load.load_part(self.path, self.offset, self.length)

    def parse(self) -> StoredTensor:
        found = self.load()
        if (kind := get_tensor_class(found)) and _OF_AN_OPTIMIZER.search(self.name):
            raise LowBitStateError(
                f"{self.path}: {self.name} is a {kind}, a low-bit state that only its own optimizer reads. {SALVAGE} "
                "takes the weights, as does load_optimizer_states=False in a job."
            )
        if kind:
            raise quantised_error(self.path, self.name, kind)
        if not isinstance(found, StoredTensor) or (found.dtype, found.shape) != (self.dtype, self.shape):
            raise DamagedCheckpointError(
                f"{self.path}: does not hold the {self.dtype} chunk {list(self.shape)} of {self.name} that {METADATA} "
                f"lists. It is from another rank or another save. {RESTORE}"
            )
        return found

    @property
    def shard(self) -> Shard:
        return self.get().shard


def read(folder: str) -> StateDict:
    paths, suspects = _find_metadata(folder)
    saved = StateDict("dcp", "PyTorch DCP", ranks=len(paths), suspects=suspects)
    by_rank = (_read_items(path, saved) for path in paths)
    items = next(by_rank) if len(paths) == 1 else join_ranks(paths, by_rank, saved)
    where = paths[0] if len(paths) == 1 else folder
    with parsing(where, "DCP metadata"):
        for key, (own_path, value) in items.items():
            if isinstance(value, View):
                value = join_pieces(where, key, value.shape, value.dtype, list(value.pieces))
            saved.dcp_items[key] = DcpItem(own_path, value)
        saved.tree = nest_entries(
            {item.path or (key,): item.value for key, item in saved.dcp_items.items()}, lists=True
        )
    return saved


def _find_metadata(folder: str) -> tuple[list[str], list[str]]:
    """The one metadata file, or each rank's; and the suspects. As in torch, the one comes first."""
    names, path = source.list_folder(folder).files, os.path.join(folder, METADATA)
    own = {int(match[1]): name for name in names if (match := RANK_METADATA.fullmatch(name))}
    if source.exists(path):
        doubt = (
            f"{folder}: holds both {METADATA} and {listed(sorted(own.values()), 3)}, so one save has overwritten the "
            "data of another. Move the older metadata away."
        )
        return [path], [doubt] if own else []
    if not own:
        raise DamagedCheckpointError(
            f"{path}: is missing. It is written last, so the save may have been cut short; a copy with `*` also leaves "
            f"it out. {RESTORE}"
        )
    writers = [int(match[1]) for name in names if name.endswith(DCP_SUFFIX) and (match := _RANK_IN_NAME.match(name))]
    ranks = 1 + max([*own, *writers])
    limits.check(folder, "its number of ranks", ranks, limits.RANKS)
    if missing := [f"__{rank}{METADATA}" for rank in range(ranks) if rank not in own]:
        raise DamagedCheckpointError(
            f"{folder}: is incomplete. It lacks {listed(missing)}, which a rank writes last, so the save may have been "
            "cut short. If the job saved to node-local storage, gather the files of all nodes here."
        )
    return [os.path.join(folder, own[rank]) for rank in range(ranks)], []


def _read_items(path: str, saved: StateDict) -> dict[str, DcpItem]:
    """The items of one metadata file, whose views may still lack other ranks' pieces. Its files go into `saved`."""
    items = {}
    with parsing(path, "DCP metadata"):
        metadata = fields(_load_metadata(path))
        limits.check(path, "the number of its items", len(metadata["state_dict_metadata"]), 8 * limits.TENSORS)
        chunks = _locate_chunks(os.path.dirname(path), metadata["storage_data"])
        by_file: dict[str, list[Chunk]] = defaultdict(list)
        for chunk in dict.fromkeys(chunks.values()):
            by_file[chunk.path].append(chunk)
        _check_sizes(by_file, os.path.basename(path))
        ranks = [int(match[1]) for file in by_file if (match := _RANK_IN_NAME.match(os.path.basename(file)))]
        saved.ranks = max(saved.ranks, max(ranks, default=0) + 1)
        saved.files += [path, *by_file]
        paths = metadata.get("planner_data")
        for key, entry in metadata["state_dict_metadata"].items():
            try:
                value = _view(key, fields(entry), chunks) if "chunks" in fields(entry) else chunks[key, None].load()
            except UnsafeCheckpointError as error:
                if key.partition(".")[0] in MODEL_KEYS or is_extra_state(key):
                    raise
                saved.left_out[key] = error
                continue
            own_path = paths.get(key) if isinstance(paths, dict) else None
            items[str.__str__(key)] = DcpItem(own_path and tuple(own_path), value)
        saved.checks |= {file: FileCheck(partial(_open_chunks, within), within) for file, within in by_file.items()}
    return items


def _load_metadata(path: str) -> Any:
    limits.check(path, "its size", source.stamp(path)[0], limits.PICKLE_BYTES)
    with source.open_binary(path) as file:
        return torch_load.load_pickle(file.read(), path)


def _locate_chunks(folder: str, storage_data: dict[Any, Any]) -> dict[tuple[str, Shape | None], Chunk]:
    chunks: dict[tuple[str, Shape | None], Chunk] = {}
    by_place: dict[tuple[str, int], Chunk] = {}
    for position, place in storage_data.items():
        position, place = fields(position), fields(place)
        if not source.stays_inside(place["relative_path"]):
            raise ValueError(f"{place['relative_path']!r} leads out of its folder")
        if transforms := place.get("transform_descriptors"):
            raise UnsupportedCheckpointError(
                f"{folder}: was saved through {listed(transforms)}, which compresses or encrypts it. Load it with "
                "torch, and save it again without that extension."
            )
        offset, length = as_shape((place["offset"], place["length"]))
        chunk = Chunk(position["fqn"], os.path.join(folder, place["relative_path"]), offset, length)
        origin = None if position.get("offset") is None else as_shape(position["offset"])
        chunks[position["fqn"], origin] = by_place.setdefault((chunk.path, offset), chunk)
    return chunks


def _check_sizes(by_file: dict[str, list[Chunk]], metadata: str) -> None:
    problems = []
    for path, chunks in by_file.items():
        if not source.exists(path):
            problems.append(
                f"{path}: is missing. If the job saved to node-local storage, gather all nodes' files here."
            )
        elif (size := source.stamp(path)[0]) < (needed := max(chunk.offset + chunk.length for chunk in chunks)):
            problems.append(
                f"{path}: has {size:,} bytes, but {metadata} lists {needed:,}. It is truncated, a Git LFS pointer, "
                f"or from another rank. {RESTORE}"
            )
    if problems:
        raise DamagedCheckpointError(*problems)


def _view(key: str, entry: dict[str, Any], chunks: dict[tuple[str, Shape | None], Chunk]) -> View:
    properties = entry["properties"].state
    dtype = (properties["dtype"] if isinstance(properties, dict) else properties[0]).name
    shape, pieces = as_shape(entry["size"]), []
    for listed_chunk in map(fields, entry["chunks"]):
        box = Box(as_shape(listed_chunk["offsets"]), as_shape(listed_chunk["sizes"]))
        if box.numel:
            chunk = chunks[key, box.origin]
            if chunk.dtype and (chunk.dtype, chunk.shape) != (dtype, box.shape):
                raise ValueError(f"{key} claims the bytes of {chunk.name}")
            if box.numel * itemsize(dtype) > max(chunk.length * 8, 1 << 31):
                raise ValueError(f"a chunk of {key} claims more bytes than it has")
            chunk.dtype, chunk.shape = dtype, box.shape
            pieces.append(Piece(box, (Deferred(chunk, dtype, box.shape, (0,) * len(shape)),)))
    return View(key, shape, dtype, tuple(pieces))


def _edges(chunk: Chunk) -> list[tuple[int, int]]:
    return torch_load.list_edges(chunk.offset, chunk.length)


def _open_chunks(chunks: list[Chunk]) -> Iterator[Issue]:
    for at, chunk in enumerate(chunks):
        if not at % _CHUNKS_AT_ONCE:
            source.expect_reads(
                chunk.path, (edge for each in chunks[at : at + _CHUNKS_AT_ONCE] for edge in _edges(each))
            )
        if chunk.dtype:
            with suppress(*() if chunk.is_needed else (UnsupportedCheckpointError,)):
                chunk.get()
    return iter(())


def excuse_unused(items: Mapping[str, DcpItem], tensors: Iterable[Tensor]) -> None:
    """The chunks of other items need only be sound. They may hold what unickpt cannot read, such as 8-bit moments."""

    def list_chunks(views: Iterable[Any]) -> set[Any]:
        copies = (copy for view in views if isinstance(view, View) for piece in view.pieces for copy in piece.copies)
        return {copy.chunk for copy in copies if isinstance(copy, Deferred) and isinstance(copy.chunk, Chunk)}

    used = list_chunks(view for tensor in tensors for view in tensor.states.values())
    for chunk in list_chunks(item.value for item in items.values()) - used:
        chunk.is_needed = False
