"""Hold the optimizer's masters against the saved weights, which are their roundings."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from unickpt.core.dtypes import Array, to_numeric
from unickpt.core.geometry import Box, split_flat_range
from unickpt.core.view import Piece, View
from unickpt.frameworks.transformer_engine.remainders import round_half_away
from unickpt.storage.ahead import map_ahead
from unickpt.transfer.reader import ViewReader

_SAMPLE = 256
_SEARCHED = 1 << 20  # elements at a time


class Mismatch(NamedTuple):
    """A piece that is not what it should be."""

    key: str
    path: str
    box: Box  # of the sample
    expected: Array  # the weights there, flat


def find_mismatches(masters: Mapping[str, View], weights: Mapping[str, View]) -> Iterator[Mismatch]:
    """At most one for each tensor."""

    def differing(key: str) -> Mismatch | None:
        with ViewReader(checksums=False) as reader:  # the copy that follows checks them
            return _first_that_differs(key, masters[key], weights[key], reader)

    return filter(None, map_ahead(differing, masters))


def _first_that_differs(key: str, master: View, weight: View, reader: ViewReader) -> Mismatch | None:
    # There can be thousands of pieces, but few for one layer and expert.
    thick = (dim for box, _ in weight.pieces for dim, size in enumerate(box.shape) if size > 1)
    depth, near = min(thick, default=0), defaultdict[tuple[int, ...], list[Piece]](list)
    for piece in weight.pieces:
        near[piece.box.origin[:depth]].append(piece)
    for box, (copy, *_) in master.pieces:
        sample = _sample_of(box, depth)
        shard = copy.narrow(sample.moved(box.origin))
        expected = to_numeric(reader.read(replace(weight, pieces=tuple(near[sample.origin[:depth]])).crop(sample)))
        if np.array_equal(to_numeric(reader.read_shard(shard, weight.dtype)), expected, equal_nan=True):
            continue
        if weight.dtype != "bfloat16" or (round_half_away(reader.read_shard(shard, "float32")) != expected).any():
            return Mismatch(key, next(copy.runs()).record.path, sample, expected.reshape(-1))
    return None


def _sample_of(box: Box, depth: int) -> Box:
    """From the middle, in one layer."""
    shape = (1,) * depth + box.shape[depth:]
    numel = Box.whole(shape).numel
    start = max(numel - _SAMPLE, 0) // 2
    parts = split_flat_range(shape, start, min(start + _SAMPLE, numel), _SAMPLE)
    return max(parts, key=lambda part: part.numel).moved((0,) * len(shape), box.origin)


def read_sample(view: View) -> Array:
    with ViewReader(checksums=False) as reader:
        return to_numeric(reader.read(view.crop(_sample_of(view.pieces[0].box, 0))))


def is_anywhere(wanted: Array, dtype: str, buckets: Iterable[View]) -> bool:
    """Whether some run of the buckets rounds to these values of that type."""
    with ViewReader(checksums=False) as reader:
        for bucket in buckets:
            for start in range(0, bucket.numel, _SEARCHED):
                stop = min(start + _SEARCHED + wanted.size - 1, bucket.numel)
                values = to_numeric(reader.read(bucket, range(start, stop), dtype))
                starts = np.arange(max(values.size - wanted.size + 1, 0))
                for at, value in enumerate(wanted):
                    starts = starts[values[starts + at] == value]
                if starts.size:
                    return True
    return False
