"""Reads views whose rows are their files' columns, as GPT-2's matrices are in Megatron's files."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from unickpt.core.dtypes import NUMPY, Array, assign
from unickpt.core.geometry import Box, Shape, ceil_div
from unickpt.core.records import Span
from unickpt.core.view import Shard, View

# Each block of rows takes a pass over the whole stored matrix, so blocks are as large as memory allows.
BLOCK_BYTES = 128 << 20  # for all threads together
_WORTH_SKIPPING = 32 << 10  # bytes between the wanted parts of two stored rows
_TILE_COLUMNS = 512
_CACHE_LINE = 64  # bytes
_SPACED_BYTES = 8 * _CACHE_LINE
SPACING = 1 + 2 * _CACHE_LINE / _SPACED_BYTES

ReadRuns = Callable[[Iterable[Span], memoryview], None]


def is_transposed(view: View) -> bool:
    """Whether it is a matrix that is stored column by column, in one copy."""
    if len(view.shape) != 2 or view.is_computed or any(len(p.copies) > 1 for p in view.pieces):
        return False
    shards = (piece.copies[0].resolve() for piece in view.pieces)
    return bool(view.pieces) and all(shard.strides[0] == 1 < shard.strides[1] for shard in shards)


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


def read_transposed(view: View, box: Box, out: Array, scratch: Array, read: ReadRuns) -> None:
    """Fills `out` with the box. Pieces that are side by side in the same stored rows are read together."""
    neighbours: dict[tuple[int, ...], list[_Strip]] = defaultdict(list)
    pieces = list(view.within(box))
    if sum(piece.box.numel for piece in pieces) < box.numel:
        out[...] = 0
    for place, (copy,) in pieces:
        shard = copy.resolve()
        rows = id(shard.stream), shard.strides[1], shard.offset // shard.strides[1], shard.shape[1]
        neighbours[rows].append(_Strip(shard, out[place.moved(box.origin).slices]))
    for strips in neighbours.values():
        _read_strips(strips, scratch, read)


def _read_strips(strips: list[_Strip], scratch: Array, read: ReadRuns) -> None:
    like = strips[0].shard
    stream, dtype, rows, stride = like.stream, like.dtype, like.shape[1], like.strides[1]
    first = min(shard.offset for shard, _ in strips)
    width, size = max(shard.offset + shard.shape[0] for shard, _ in strips) - first, NUMPY[dtype].itemsize
    pitch = width if (stride - width) * size >= _WORTH_SKIPPING else max(stride, width)
    memory = scratch if pitch * size <= scratch.size else np.empty(pitch * size, np.uint8)
    step = memory.size // (pitch * size)
    for start in range(0, rows, step):
        count = min(step, rows - start)
        if pitch == stride:
            runs = list(stream.runs((first + start * stride) * size, ((count - 1) * stride + width) * size))
        else:
            starts = range((first + start * stride) * size, (first + (start + count) * stride) * size, stride * size)
            runs = [run for at in starts for run in stream.runs(at, width * size)]
        read(runs, memory.data)
        stored = memory[: count * pitch * size].view(NUMPY[dtype]).reshape(count, pitch)
        for shard, out in strips:
            low = shard.offset - first
            assign(out.T[start : start + count], stored[:, low : low + shard.shape[0]])


def copy_rows(out: Array, rows: Array) -> Array:
    """Copies a few rows of a block to the start of the flat array `out`, in tiles that fit the CPU's cache."""
    target = out[: rows.size].reshape(rows.shape)
    for start in range(0, rows.shape[1], _TILE_COLUMNS):
        target[:, start : start + _TILE_COLUMNS] = rows[:, start : start + _TILE_COLUMNS]
    return out[: rows.size]
