"""Keeps a few source bytes for a moment, for outputs that are made from the same ones."""

from bisect import insort
from collections.abc import Callable, Iterable
from functools import cached_property

import numpy as np

from unickpt.core.dtypes import Array
from unickpt.core.records import Record, Span

SHARED_BYTES = 16 << 20

_Read = Callable[[Record, int, memoryview], None]


class ReadCache:
    """Up to `SHARED_BYTES` of ranges that were just read."""

    def __init__(self) -> None:
        self._used = 0
        self._ranges: dict[Record, list[tuple[int, int, int]]] = {}  # start, stop, and the place in memory

    @cached_property
    def _memory(self) -> Array:
        """Most readers never share. It is numpy's, which copies without the interpreter's lock."""
        return np.empty(SHARED_BYTES, np.uint8)

    def forget(self) -> None:
        self._used = 0
        self._ranges.clear()

    def lend(self, spans: Iterable[Span], from_file: _Read) -> Array | None:
        """The spans' bytes without a copy, if they can be had in one piece. They are valid until `forget`."""
        first, size = 0, 0
        for span in spans:
            place = self._keep(span, from_file) if span.record.data is None else None
            if place is None or (size and place != first + size):
                return None
            first, size = place - size, size + span.size
        return self._memory[first : first + size]

    def _keep(self, span: Span, from_file: _Read) -> int | None:
        """Where the span's bytes are in memory, if they are or can be put there in one piece."""
        ranges, stop = self._ranges.setdefault(span.record, []), span.start + span.size
        met = [kept for kept in ranges if kept[0] < stop and span.start < kept[1]]
        low, high, place = met[0] if met else (span.start, span.start, self._used)
        if len(met) > 1 or low > span.start:
            return None
        if stop > high:
            end = place + stop - low
            if place + high - low != self._used or end > len(self._memory):
                return None
            from_file(span.record, high, self._memory[self._used : end].data)
            if met:
                ranges.remove(met[0])
            insort(ranges, (low, stop, place))
            self._used = end
        return place + span.start - low

    def read(self, record: Record, start: int, out: memoryview, from_file: _Read) -> None:
        """Fills `out`. Only what is not kept comes from the file."""
        position, stop = start, start + len(out)
        for low, high, place in list(self._ranges.get(record, ())):
            first, last = max(low, position), min(high, stop)
            if first < last:
                self._fetch(record, position, out[position - start : first - start], from_file)
                np.asarray(out)[first - start : last - start] = self._memory[place + first - low : place + last - low]
                position = last
        self._fetch(record, position, out[position - start :], from_file)

    def _fetch(self, record: Record, start: int, out: memoryview, from_file: _Read) -> None:
        if out:
            from_file(record, start, out)
        if kept := min(len(out), len(self._memory) - self._used):
            self._memory[self._used : self._used + kept] = out[:kept]
            insort(self._ranges.setdefault(record, []), (start, start + kept, self._used))
            self._used += kept
