"""Reads regions of views through a few fixed buffers."""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from math import prod
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from zlib_ng import zlib_ng

from unickpt.containers.torch_load import checksum_error
from unickpt.core.dtypes import (
    NUMPY,
    Array,
    assign,
    is_all_finite,
    itemsize,
    may_overflow,
    name_of,
    raw_bytes,
    same_type,
    to_numeric,
)
from unickpt.core.geometry import Box, Shape, ceil_div, extent, is_contiguous, split_flat_range
from unickpt.core.payload import Payload
from unickpt.core.records import Record, Span, StripedBytes
from unickpt.core.view import Computed, Copy, Input, Piece, Repeat, Shard, View
from unickpt.errors import UsageError
from unickpt.storage.source import OpenFiles
from unickpt.storage.stores import get_access
from unickpt.transfer.checksums import ChecksumTracker, Entry
from unickpt.transfer.read_cache import ReadCache
from unickpt.transfer.transposing import (
    BLOCK_BYTES,
    SPACING,
    Reads,
    copy_rows,
    is_transposed,
    list_matrices,
    read_transposed,
    view_block,
)

CHUNK_BYTES = 2 << 20  # stays in the CPU's cache between the read, the checksum and the write
_CONSTANTS = 4  # as many as DoRA on a quantised base has
_SMALL_ELEMENTS = 1 << 14
_WORTH_SKIPPING = 16 << 10  # bytes, which take as long to read as another call takes


class ViewReader:
    """One thread's reader.

    It notes in `tracker` the checksum of all that it reads, and in `suspects` replicas that differ.
    """

    def __init__(self, checksums: bool = True, open_files: int = 32, threads: int = 4) -> None:
        self.files = OpenFiles(open_files)
        self.tracker = ChecksumTracker()
        self.suspects: dict[str, str] = {}
        self._checksums, self._is_far = checksums, get_access().is_remote
        self._chunk = np.empty(CHUNK_BYTES, np.uint8)
        self._scratch = np.empty(CHUNK_BYTES, np.uint8)
        self._cache = ReadCache()
        self._has_spans = False
        self._is_sharing = False
        self._is_repeating = False
        self._block_bytes = BLOCK_BYTES // max(threads, 4)
        self._constants: dict[int, tuple[View, Array]] = {}  # the latest small inputs of formulas, by their ids

    def __enter__(self) -> "ViewReader":
        return self

    def __exit__(self, *_: object) -> None:
        self.files.close()

    def check(self) -> None:
        """Read the rest of every record that was touched, and raise if one fails its checksum."""
        for gap in self.tracker.gaps():
            deque(self.fetch(gap), maxlen=0)
        if failures := self.tracker.failures():
            raise checksum_error(failures[0])

    def read(self, view: View, elements: range | None = None, dtype: str | None = None) -> Array:
        """The whole view, or some elements of it, flat. `dtypes.numeric` makes any type fit for arithmetic."""
        out = np.empty(view.numel if elements is None else len(elements), NUMPY[dtype or view.dtype])
        self.read_into(view, elements.start if elements else 0, out)
        return out.reshape(view.shape) if elements is None else out

    def read_into(self, view: View, start: int, out: Array) -> None:
        """Fill the flat array `out` with the view's elements from `start` on, cast to its type."""
        with self._repeating(isinstance(view, Repeat)):
            self._read_into(view, start, out)

    @contextmanager
    def _repeating(self, is_so: bool) -> Iterator[None]:
        """Meanwhile what is read is left for another read to check."""
        before, self._is_repeating = self._is_repeating, self._is_repeating or is_so
        try:
            yield
        finally:
            self._is_repeating = before

    def _read_into(self, view: View, start: int, out: Array) -> None:
        is_as_stored = out.size and same_type(out.dtype, NUMPY[view.dtype])
        if is_as_stored and (span := _small_span(view, range(start, start + out.size), view.dtype)):
            self._read_runs((span,), raw_bytes(out))
            return
        position = 0
        self._expect(view, range(start, start + out.size))
        if out.nbytes > CHUNK_BYTES and is_transposed(view):
            for rows in self._transposed_rows(view, range(start, start + out.size), out.dtype):
                position += copy_rows(out[position:], rows).size
            return
        for box in split_flat_range(view.shape, start, start + out.size, CHUNK_BYTES // out.itemsize):
            self._read_box(view, box, out[position : position + box.numel].reshape(box.shape))
            position += box.numel

    def chunks(self, view: View, elements: range | None = None, dtype: str | None = None) -> Iterator[Array]:
        """The view's elements in flat pieces. Each is valid until the next is asked for, and must not be changed."""
        elements, dtype = range(view.numel) if elements is None else elements, dtype or view.dtype
        buffer = self._chunk.view(NUMPY[dtype])
        self._expect(view, elements)
        if elements and (line := view.as_line()):
            yield from self._line_chunks(line, elements, buffer)
            return
        if elements and is_transposed(view):
            yield from (copy_rows(buffer, rows) for rows in self._transposed_rows(view, elements, buffer.dtype))
            return
        for box in split_flat_range(view.shape, elements.start, elements.stop, buffer.size):
            out = buffer[: box.numel]
            self._read_box(view, box, out.reshape(box.shape))
            yield out

    def expect(self, spans: list[Span]) -> None:
        """A hint for many reads to come. Without any, each read gives its own."""
        if spans or self._has_spans:
            self.files.expect(spans)
        self._has_spans = bool(spans)

    def _expect(self, view: View, elements: range) -> None:
        if self._is_far and elements and not self._has_spans:
            self.files.expect(() if self._is_sharing else list_spans_in_order(view, elements))

    @cached_property
    def _block(self) -> Array:
        return np.empty(int(self._block_bytes * SPACING), np.uint8)

    def _transposed_rows(self, view: View, elements: range, dtype: np.dtype[Any]) -> Iterator[Array]:
        """Boxes of at most a chunk. They are transposed only as they leave, so that the result is in the cache."""
        for matrix, own in list_matrices(view, elements):
            yield from self._transposed_matrix(matrix, own, dtype)

    def _transposed_matrix(self, view: View, elements: range, dtype: np.dtype[Any]) -> Iterator[Array]:
        width = view.shape[1]
        rows = range(elements.start // width, ceil_div(elements.stop, width))
        step = self._block_bytes // (width * dtype.itemsize)
        memory = self._block if step else np.empty(width * dtype.itemsize, np.uint8)
        for start in rows[:: step or 1]:
            box = Box((start, 0), (min(step or 1, rows.stop - start), width))
            reads = Reads(
                self._read_runs, None if self._is_sharing or self._is_far else self._read_rows, self._read_shard
            )
            read_transposed(view, box, block := view_block(memory, box.shape, dtype), self._scratch, reads)
            first, stop = max(elements.start - start * width, 0), min(elements.stop - start * width, box.numel)
            for part in split_flat_range(box.shape, first, stop, CHUNK_BYTES // dtype.itemsize):
                yield block[part.slices]

    def _line_chunks(self, line: Shard, elements: range, buffer: Array) -> Iterator[Array]:
        """Unlike `_read_shard`, it can hand out shared bytes without copying them."""
        stored = NUMPY[line.dtype]
        is_same_type, step = same_type(stored, buffer.dtype), CHUNK_BYTES // max(stored.itemsize, buffer.itemsize)
        for start in elements[::step]:
            out = buffer[: min(step, elements.stop - start)]
            size = out.size * stored.itemsize
            runs = list(line.stream.runs((line.offset + start) * stored.itemsize, size))
            if (found := self._borrow(runs)) is None:
                found = (self._chunk if is_same_type else self._scratch)[:size]
                self._read_runs(runs, found.data)
            if not is_same_type:
                assign(out, found.view(stored))
            yield found.view(stored) if is_same_type else out

    def fetch(self, source: Payload | Span, first: int = 0, stop: int | None = None) -> Iterator[memoryview]:
        """A range of the source's bytes, in pieces. Each is valid until the next is asked for."""
        stop = source.size if stop is None else stop
        if isinstance(source, Span):
            if not self._has_spans:
                self.files.expect([Span(source.record, source.start + first, stop - first)])
            for start in range(first, stop, CHUNK_BYTES):
                yield self._read_span(Span(source.record, source.start + start, min(CHUNK_BYTES, stop - start)))
            return
        self._is_repeating = source.repeats
        try:
            waiting: Span | None = None  # small neighbours are read as one
            for view, elements, _ in source.within(first, stop):
                span = None if self._is_sharing or view is None else _small_span(view, elements, source.dtype)
                if waiting and span and _follows(waiting, span):
                    waiting = Span(span.record, waiting.start, waiting.size + span.size)
                    continue
                if waiting:
                    yield self._read_span(waiting)
                if waiting := span:
                    continue
                if view is None:
                    yield from self._zeros(len(elements) * itemsize(source.dtype))
                elif may_overflow(view.dtype, source.dtype):
                    yield from map(raw_bytes, self._chunks_in_range(view, elements, source.dtype))
                else:
                    yield from map(raw_bytes, self.chunks(view, elements, source.dtype))
            if waiting:
                yield self._read_span(waiting)
        finally:
            self._is_repeating = False

    def _chunks_in_range(self, view: View, elements: range, dtype: str) -> Iterator[Array]:
        """`chunks`, which raises where the cast turns a finite value into infinity."""
        for chunk in self.chunks(view, elements, dtype):
            own, elements = elements[: chunk.size], elements[chunk.size :]
            if not is_all_finite(chunk):
                with ViewReader(checksums=False) as reader:
                    saved = to_numeric(reader.read(view, own))
                if (lost := saved[np.isfinite(saved) & np.isinf(to_numeric(chunk).reshape(-1))]).size:
                    raise UsageError(
                        f"{next(view.spans(own)).record.path}: {view.name} holds {lost[0]:g}, which would be infinite "
                        f"in {dtype}. Nothing was written. Choose a wider type, as with --dtype fp32."
                    )
            yield chunk

    def _read_span(self, span: Span) -> memoryview:
        self._read_runs((span,), out := self._chunk.data[: span.size])
        return out

    @contextmanager
    def sharing(self, is_wanted: bool) -> Iterator[None]:
        """Meanwhile a range that is asked for again comes from memory, as far as `SHARED_BYTES` go."""
        self._is_sharing = is_wanted
        try:
            yield
        finally:
            self._is_sharing = False
            self._cache.forget()

    def _zeros(self, size: int) -> Iterator[memoryview]:
        for start in range(0, size, CHUNK_BYTES):
            yield memoryview(bytes(min(CHUNK_BYTES, size - start)))

    def _read_box(self, view: View, box: Box, out: Array) -> None:
        pieces = list(view.within(box))
        if sum(piece.box.numel for piece in pieces) < box.numel:
            out[...] = 0
        for piece in pieces:
            target = out[piece.box.moved(box.origin).slices] if box.shape else out
            if len(piece.copies) > 1:
                assign(target, self._compare(view, piece))
            else:
                self._read_shard(piece.copies[0], target)

    def read_shard(self, shard: Copy, dtype: str | None = None) -> Array:
        out = np.empty(shard.shape, NUMPY[dtype or shard.dtype])
        self._read_shard(shard, out)
        return out

    def _compare(self, view: View, piece: Piece) -> Array:
        first = self.read_shard(piece.copies[0])
        for copy in piece.copies[1:]:
            other = self.read_shard(copy, piece.copies[0].dtype)
            differs = np.asarray(raw_bytes(first)) != np.asarray(raw_bytes(other))
            if view.name not in self.suspects and differs.any():
                at = int(np.argmax(differs)) // first.itemsize
                self.suspects[view.name] = (
                    f"{_file_of(copy, at)}: its replica of {view.name} differs from the one in "
                    f"{_file_of(piece.copies[0], at)}. If the ranks really differ, give the tensor a rule with "
                    'placement = "average", "sum", "first" or "split" (--rules).'
                )
        return first

    def _read_shard(self, copy: Copy, out: Array) -> None:
        if isinstance(copy, Computed):
            assign(out, self._compute(copy, name_of(out)))
            return
        shard, dtype = copy.resolve(), NUMPY[copy.dtype]
        strides = tuple(stride * dtype.itemsize for stride in shard.strides)
        if (lent := self._borrow(shard.runs())) is not None:
            assign(out, np.ndarray(shard.shape, dtype, lent, 0, strides))
        elif same_type(out.dtype, dtype) and out.flags.c_contiguous and is_contiguous(shard.shape, shard.strides):
            self._read_runs(shard.runs(), raw_bytes(out))
        elif not (self._is_far or self._is_sharing) and _is_narrow(shard):
            rows, width = np.empty(shard.shape, dtype), shard.shape[1] * dtype.itemsize
            first = shard.offset * dtype.itemsize
            self._read_rows(
                shard.stream, range(first, first + shard.shape[0] * strides[0], strides[0]), width, raw_bytes(rows)
            )
            assign(out, rows)
        elif (size := extent(shard.shape, shard.strides) * dtype.itemsize) <= CHUNK_BYTES:
            # One read of the whole span beats a short read for each row. Whoever has the first columns checks them.
            with self._repeating(not self._is_sharing and _lacks_first_columns(shard)):
                self._read_runs(shard.runs(), self._scratch.data[:size])
            assign(out, np.ndarray(shard.shape, dtype, self._scratch, 0, strides))
        else:
            for part in _halves(shard.shape, shard.strides):
                self._read_shard(shard.narrow(part), out[part.slices])

    def _compute(self, copy: Computed, dtype: str) -> Array:
        box = copy.bounds
        result = copy.formula.compute(box, map(self._read_input, copy.formula.list_inputs(box)), dtype)
        return as_strided(result, copy.shape, [step and result.strides[dim] * step for dim, step in copy.axes])

    def _read_input(self, wanted: Input) -> Array:
        view, dtype, part = wanted
        if part is None:
            return self.read(view, dtype=dtype)
        if id(view) not in self._constants:
            values = self.read(view, dtype=dtype)
            self._constants = dict([*self._constants.items()][1 - _CONSTANTS :]) | {id(view): (view, values)}
        return self._constants[id(view)][1][part.slices]

    def _borrow(self, runs: Iterable[Span]) -> Array | None:
        return self._cache.lend(runs, self._read_file) if self._is_sharing else None

    def _read_runs(self, runs: Iterable[Span], out: memoryview) -> None:
        for record, start, size in runs:
            part, out = out[:size], out[size:]
            if record.data is not None:
                part[:] = memoryview(record.data)[start : start + size]
            elif self._is_sharing:
                self._cache.read(record, start, part, self._read_file)
            else:
                self._read_file(record, start, part)

    def _read_rows(self, stream: StripedBytes, starts: range, width: int, out: memoryview) -> None:
        """The check reads the whole rows, once for all who take some columns."""
        whole = stream.single_run(starts[0], starts[-1] + width - starts[0])
        if whole is None or whole.record.data is not None:
            with self._repeating(True):
                self._read_runs((run for start in starts for run in stream.runs(start, width)), out)
            return
        shift = whole.record.offset + whole.start - starts[0]
        self.files.read_rows(
            whole.record.path, range(starts.start + shift, starts.stop + shift, starts.step), width, out
        )
        if self._checksums:
            self.tracker.require(whole.record)

    def _read_file(self, record: Record, start: int, out: memoryview) -> None:
        self.files.read_into(record.path, record.offset + start, out)
        # Ranges that overlap cannot be combined, and would have to be read again.
        if self._checksums and (self._is_repeating or record.crc is None):
            self.tracker.require(record)
        elif self._checksums:
            self.tracker.add([Entry(record, start, start + len(out), zlib_ng.crc32(out))])


def _is_narrow(shard: Shard) -> bool:
    """Whether it has so few of a wide matrix's columns that a read for each row pays."""
    if len(shard.shape) != 2 or shard.strides[1] != 1 or shard.strides[0] < 3 * shard.shape[1]:
        return False
    return (shard.strides[0] - shard.shape[1]) * itemsize(shard.dtype) >= _WORTH_SKIPPING


def _lacks_first_columns(shard: Shard) -> bool:
    return len(shard.shape) == 2 and shard.strides[1] == 1 and shard.offset % max(shard.strides[0], 1) > 0


def _small_span(view: View, elements: range, dtype: str) -> Span | None:
    """The bytes of a few elements, if they are in one piece and in this type."""
    if len(elements) > _SMALL_ELEMENTS or (line := view.as_line()) is None or line.dtype != dtype:
        return None
    size = itemsize(dtype)
    return line.stream.single_run((line.offset + elements.start) * size, len(elements) * size)


def _follows(one: Span, other: Span) -> bool:
    return other.record is one.record and other.start == one.start + one.size and one.size + other.size <= CHUNK_BYTES


def list_spans_in_order(view: View, elements: range) -> Iterable[Span]:
    """What reading these elements takes, unless that jumps to and fro."""
    return () if is_transposed(view) else view.spans(elements)


def _halves(shape: Shape, strides: Shape) -> tuple[Box, Box]:
    dim = max((dim for dim, size in enumerate(shape) if size > 1), key=lambda dim: strides[dim])
    half = shape[dim] // 2
    return Box.whole(shape).along(dim, 0, half), Box.whole(shape).along(dim, half, shape[dim] - half)


def _file_of(shard: Copy, element: int) -> str:
    box = next(split_flat_range(shard.shape, element, prod(shard.shape), 1))
    return next(shard.narrow(box).runs()).record.path
