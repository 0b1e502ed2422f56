"""Reads views whose rows are their files' columns, as GPT-2's matrices are in Megatron's files."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from math import prod
from typing import Any, NamedTuple

import numpy as np

from unickpt.core.dtypes import NUMPY, Array, assign
from unickpt.core.geometry import Box, Shape, ceil_div, split_flat_range
from unickpt.core.records import Span, StripedBytes
from unickpt.core.view import Computed, Copy, Piece, Shard, View
from unickpt.core.view_ops import permute

# Each block of rows takes a pass over the whole stored matrix, so blocks are as large as memory allows.
BLOCK_BYTES = 128 << 20  # for all threads together
_WORTH_SKIPPING = 2 << 10  # bytes between the wanted parts of two stored rows
_WORTH_UNSTACKING = 1 << 16  # elements of one matrix
_TILE_COLUMNS = 512
_CACHE_LINE = 64  # bytes
_SPACED_BYTES = 8 * _CACHE_LINE
SPACING = 1 + 2 * _CACHE_LINE / _SPACED_BYTES


class Reads(NamedTuple):
    """How a reader fills memory."""

    runs: Callable[[Iterable[Span], memoryview], None]
    rows: Callable[[StripedBytes, range, int, memoryview], None] | None  # some bytes from each start on, unchecked
    copy: Callable[[Copy, Array], None]


def is_transposed(view: View) -> bool:
    """Whether it is a matrix, or a stack of them, that is stored or computed column by column, in one copy."""
    is_matrix = len(view.shape) == 2 or (len(view.shape) > 2 and prod(view.shape[-2:]) >= _WORTH_UNSTACKING)
    return is_matrix and bool(view.pieces) and all(map(_lies_by_column, view.pieces))


def _lies_by_column(piece: Piece) -> bool:
    if len(piece.copies) > 1:
        return False
    if isinstance(copy := piece.copies[0], Computed):
        return copy.axes[-2][0] > copy.axes[-1][0] and bool(copy.axes[-1][1])
    strides = copy.resolve().strides
    return 0 < strides[-2] < strides[-1]


def list_matrices(view: View, elements: range) -> Iterator[tuple[View, range]]:
    """Those of a stack that hold these elements, each with its share."""
    size, stacked = prod(view.shape[-2:]), len(view.shape) - 2
    for start in range(elements.start // size * size, elements.stop, size):
        box = next(split_flat_range(view.shape, start, start + size, size))
        matrix = permute(view.crop(box), (stacked, stacked + 1)) if stacked else view
        yield matrix, range(max(elements.start - start, 0), min(elements.stop - start, size))


class _Strip(NamedTuple):
    """Some columns of stored rows, and where they go."""

    shard: Shard
    out: Array


def view_block(memory: Array, shape: Shape, dtype: np.dtype[Any]) -> Array:
    """An array that lies column by column, as the files do. It takes up to `SPACING` times its size.

    Columns a power of two apart would evict each other from the CPU's cache.
    """
    size = shape[0] * dtype.itemsize
    pitch = (ceil_div(size, _CACHE_LINE) | 1) * _CACHE_LINE if size >= _SPACED_BYTES else size
    return np.ndarray(shape, dtype, memory, 0, (dtype.itemsize, pitch))


def read_transposed(view: View, box: Box, out: Array, scratch: Array, reads: Reads) -> None:
    """Fills `out` with the box. Pieces that are side by side in the same stored rows are read together."""
    neighbours: dict[tuple[int, ...], list[_Strip]] = defaultdict(list)
    pieces = list(view.within(box))
    if sum(piece.box.numel for piece in pieces) < box.numel:
        out[...] = 0
    for place, (copy,) in pieces:
        target = out[place.moved(box.origin).slices]
        if isinstance(copy, Computed):
            step = max(scratch.size // 4 // copy.shape[0], 1)
            for start in range(0, copy.shape[1], step):
                part = Box.whole(copy.shape).along(1, start, min(step, copy.shape[1] - start))
                reads.copy(copy.narrow(part), target[part.slices])
            continue
        shard = copy.resolve()
        rows = id(shard.stream), shard.strides[1], shard.offset // shard.strides[1], shard.shape[1]
        neighbours[rows].append(_Strip(shard, target))
    for strips in neighbours.values():
        _read_strips(strips, scratch, reads)


def _read_strips(strips: list[_Strip], scratch: Array, reads: Reads) -> None:
    like = strips[0].shard
    stream, dtype, rows, stride = like.stream, like.dtype, like.shape[1], like.strides[1]
    first = min(shard.offset for shard, _ in strips)
    width, size = max(shard.offset + _span(shard) for shard, _ in strips) - first, NUMPY[dtype].itemsize
    # Whoever has the first columns of a record with a checksum reads whole rows, and so checks them for all.
    is_checking = first % stride < like.strides[0] and next(like.runs()).record.crc is not None
    is_narrow = reads.rows and not is_checking and stride >= 2 * width and (stride - width) * size >= _WORTH_SKIPPING
    pitch = width if is_narrow else max(stride, width)
    memory = scratch if pitch * size <= scratch.size else np.empty(pitch * size, np.uint8)
    step = memory.size // (pitch * size)
    for start in range(0, rows, step):
        count = min(step, rows - start)
        starts = range((first + start * stride) * size, (first + (start + count) * stride) * size, stride * size)
        if reads.rows and is_narrow:
            reads.rows(stream, starts, width * size, memory.data)
        elif pitch == stride:
            last = stride if is_checking and start + count < rows else width
            reads.runs(stream.runs(starts[0], starts[-1] + last * size - starts[0]), memory.data)
        else:
            reads.runs((run for at in starts for run in stream.runs(at, width * size)), memory.data)
        stored = memory[: count * pitch * size].view(NUMPY[dtype]).reshape(count, pitch)
        for shard, out in strips:
            low = shard.offset - first
            assign(out.T[start : start + count], stored[:, low : low + _span(shard) : shard.strides[0]])


def _span(shard: Shard) -> int:
    """Of its elements in one stored row, from the first to the last."""
    return (shard.shape[0] - 1) * shard.strides[0] + 1


def copy_rows(out: Array, rows: Array) -> Array:
    """Copies a few rows of a block to the start of the flat array `out`, in tiles that fit the CPU's cache."""
    target = out[: rows.size].reshape(rows.shape)
    for start in range(0, rows.shape[1], _TILE_COLUMNS):
        target[:, start : start + _TILE_COLUMNS] = rows[:, start : start + _TILE_COLUMNS]
    return out[: rows.size]
