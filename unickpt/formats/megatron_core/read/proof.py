"""Holds masters against the saved weights, which are their roundings. It reads a sample of each stored piece."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from unickpt.core.dtypes import numeric
from unickpt.core.geometry import Box, flat_boxes
from unickpt.core.view import Piece, View
from unickpt.storage.ahead import map_ahead
from unickpt.transfer.reader import ViewReader

_SAMPLE = 256


class Mismatch(NamedTuple):
    """A piece that is not what it should be."""

    key: str
    path: str


def mismatches(masters: Mapping[str, View], weights: Mapping[str, View]) -> Iterator[Mismatch]:
    """At most one for each tensor."""

    def differing(key: str) -> str | None:
        with ViewReader(checksums=False) as reader:  # the copy that follows checks them
            return _first_that_differs(masters[key], weights[key], reader)

    return (Mismatch(key, path) for key, path in zip(masters, map_ahead(differing, masters), strict=True) if path)


def _first_that_differs(master: View, weight: View, reader: ViewReader) -> str | None:
    # There can be thousands of pieces, but few for one layer and expert.
    thick = (dim for box, _ in weight.pieces for dim, size in enumerate(box.shape) if size > 1)
    depth, near = min(thick, default=0), defaultdict[tuple[int, ...], list[Piece]](list)
    for piece in weight.pieces:
        near[piece.box.origin[:depth]].append(piece)
    for box, (copy, *_) in master.pieces:
        sample = _sample_of(box, depth)
        found = reader.read_shard(copy.narrow(sample.moved(box.origin)), weight.dtype)
        expected = reader.read(replace(weight, pieces=tuple(near[sample.origin[:depth]])).crop(sample))
        if not np.array_equal(numeric(found), numeric(expected), equal_nan=True):
            return next(copy.runs()).record.path
    return None


def _sample_of(box: Box, depth: int) -> Box:
    """From the middle, in one layer."""
    shape = (1,) * depth + box.shape[depth:]
    numel = Box.whole(shape).numel
    start = max(numel - _SAMPLE, 0) // 2
    parts = flat_boxes(shape, start, min(start + _SAMPLE, numel), _SAMPLE)
    return max(parts, key=lambda part: part.numel).moved((0,) * len(shape), box.origin)
