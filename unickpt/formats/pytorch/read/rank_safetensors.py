"""The files of torch's HuggingFaceStorageWriter(save_distributed=True): each rank's part under the whole's name."""

import json
import os
import re
from collections import defaultdict

from unickpt.containers import safetensors
from unickpt.core import limits
from unickpt.core.geometry import Box, Shape, as_shape
from unickpt.core.view import Piece, View
from unickpt.errors import RESTORE, UnsupportedCheckpointError, listed, parsing
from unickpt.formats.pytorch.read.state_dict import StateDict, join_pieces
from unickpt.storage.ahead import map_ahead

RANK_PART = re.compile(r"shard-([0-9]{1,6})-model-([0-9]{1,6})-of-([0-9]{1,6})\.safetensors")  # ranks count from 1
OFFSETS = "DCP_SHARDING_INFO"  # in the metadata of all that this writer saves


def require_whole(path: str, contents: safetensors.Contents) -> None:
    """Raises if the file is one rank's. The first rank's parts lie at offset 0, so only its name tells."""
    if OFFSETS in contents.metadata and (
        RANK_PART.fullmatch(os.path.basename(path)) or any(map(any, _read_offsets(contents).values()))
    ):
        raise UnsupportedCheckpointError(
            f"{path}: holds only one rank's part of each tensor. Give a folder that has all the ranks' files under the "
            "names that save_distributed=True gives them (shard-*-model-*-of-*.safetensors), and no other weights."
        )


def read(folder: str, names: list[str]) -> StateDict:
    paths = [os.path.join(folder, name) for name in sorted(names)]
    pieces: dict[str, list[Piece]] = defaultdict(list)
    for path, contents in zip(paths, map_ahead(safetensors.load, paths), strict=True):
        with parsing(path, "a rank's safetensors file"):
            offsets = _read_offsets(contents)
            for name, tensor in contents.tensors.items():
                pieces[name].append(Piece(Box(offsets[name], tensor.shape), (tensor.shard,)))
                first = pieces[name][0].copies[0]
                if tensor.dtype != first.dtype or not len(offsets[name]) == len(tensor.shape) == len(first.shape):
                    raise ValueError(f"its part of {name} does not fit its offsets or the other ranks' parts")
    tree = {name: _join_parts(folder, name, parts) for name, parts in pieces.items()}
    saved = StateDict("safetensors", "safetensors, a file for each rank", tree, files=paths)
    _check_names(folder, names, saved)
    return saved


def _read_offsets(contents: safetensors.Contents) -> dict[str, Shape]:
    recorded = json.loads(contents.metadata[OFFSETS])
    return {name: as_shape(recorded[name]["saved_offsets"]) for name in contents.tensors}


def _join_parts(folder: str, name: str, parts: list[Piece]) -> View:
    """No file records the whole shape. It ends where the last part does; an empty part is at the end."""
    ends = ([start + size for start, size in zip(*part.box, strict=True)] for part in parts)
    return join_pieces(folder, name, tuple(map(max, zip(*ends, strict=True))), parts[0].copies[0].dtype, parts)


def _check_names(folder: str, names: list[str], saved: StateDict) -> None:
    ranks, numbers, counts = (
        {int(match[group]) for match in map(RANK_PART.fullmatch, names) if match} for group in (1, 2, 3)
    )
    limits.check(folder, "the number of its shards", max(ranks | counts), limits.RANKS)
    saved.ranks = max(*ranks, 1)
    if len(counts) > 1:
        saved.suspects.append(
            f"{folder}: its files are numbered up to {listed(sorted(counts))}, so they are from different saves. "
            "Move the older ones away."
        )
    elif missing := [number for number in range(1, max(counts) + 1) if number not in numbers]:
        saved.suspects.append(f"{folder}: has no rank's file number {listed(missing)} of {max(counts)}. {RESTORE}")
    if len(ranks) == 1:
        saved.suspects.append(
            f"{folder}: has the files of only one rank, and nothing records that they hold whole tensors. Unless the "
            "job had one rank, gather the files of all nodes here."
        )
    else:
        saved.warnings.append(
            f"{folder}: is joined from the files of {saved.ranks} ranks. No file records their number, so the loss of "
            "the last ranks' files cannot be detected."
        )
