"""ZeRO's partition arithmetic, in elements."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import accumulate, pairwise
from math import gcd

from unickpt.core.geometry import ceil_div
from unickpt.core.records import RankSpans, StripedBytes

_ALIGNMENT = 2  # stages 1 and 2 keep every partition's start 4-byte aligned in 16-bit elements


@dataclass(frozen=True)
class Flat:
    """One flat buffer of parameters, cut for `ranks` data-parallel ranks.

    Stages 1 and 2 join the parameters and cut the result. Stage 3 cuts each parameter and joins a rank's parts.
    """

    numels: Sequence[int]
    ranks: int
    per_parameter: bool
    offsets: Sequence[int]  # one more than there are parameters

    @classmethod
    def stage2(cls, numels: Sequence[int], ranks: int, paddings: Sequence[int] | None = None) -> "Flat":
        padded = [numel + padding for numel, padding in zip(numels, paddings or [0] * len(numels), strict=True)]
        return cls(numels, ranks, False, list(accumulate(padded, initial=0)))

    @classmethod
    def stage3(cls, numels: Sequence[int], ranks: int) -> "Flat":
        return cls(numels, ranks, True, list(accumulate((ceil_div(numel, ranks) for numel in numels), initial=0)))

    @cached_property
    def width(self) -> int:
        """The size of every rank's partition, with padding."""
        total = self.offsets[-1]
        return total if self.per_parameter else _ALIGNMENT * ceil_div(total, _ALIGNMENT * self.ranks)

    def unpadded_width(self, rank: int) -> int:
        if self.per_parameter:
            return self.width
        return max(0, min(self.width, self.offsets[-1] - rank * self.width))

    def parameters_of(self, rank: int) -> range:
        """The parameters that can have elements on `rank`."""
        count = len(self.numels)
        if self.per_parameter:
            return range(count)
        low = rank * self.width
        return range(
            max(bisect_right(self.offsets, low) - 1, 0), min(bisect_left(self.offsets, low + self.width), count)
        )

    def fragment(self, parameter: int, rank: int) -> tuple[range, int]:
        """The elements of a parameter that `rank` holds, and where they start in its partition."""
        numel, offset = self.numels[parameter], self.offsets[parameter]
        if self.per_parameter:
            part = ceil_div(numel, self.ranks)
            return range(min(rank * part, numel), min((rank + 1) * part, numel)), offset
        low = rank * self.width
        return range(max(low - offset, 0), min(low + self.width - offset, numel)), max(offset - low, 0)

    def touched_by(self, rank: int) -> list[int]:
        """The parameters that do have elements on `rank`."""
        return [at for at in self.parameters_of(rank) if self.fragment(at, rank)[0]]

    def whole_stream(self, parameter: int, buffers: RankSpans, itemsize: int) -> StripedBytes:
        """Its bytes, where each rank's buffer has the whole of every parameter that the rank touches."""
        rank, width = self.offsets[parameter] // self.width, self.numels[parameter] * itemsize
        before = sum(self.numels[at] for at in self.touched_by(rank) if at < parameter)
        return StripedBytes(buffers, width, skip=before * itemsize, first=rank * width)

    def stream(self, parameter: int, partitions: RankSpans, itemsize: int) -> StripedBytes:
        offset = _in_bytes(self.offsets[parameter], itemsize)
        if self.per_parameter:
            return StripedBytes(partitions, ceil_div(self.numels[parameter], self.ranks) * itemsize, skip=offset)
        return StripedBytes(partitions, _in_bytes(self.width, itemsize), first=offset)


@lru_cache(maxsize=8)
def _in_bytes(elements: int, itemsize: int) -> int:
    """The states of all parameters then share these numbers."""
    return elements * itemsize


def compute_alignment_paddings(numels: Sequence[int], itemsize: int) -> list[int]:
    """The elements after each parameter with which `parameter_alignment` starts the next on a 16-byte boundary."""
    return [-numel % (16 // gcd(16, itemsize)) for numel in numels[:-1]] + [0]


def split_into_sub_groups(numels: Sequence[int], ranks: int, size: int) -> list[range]:
    """Stage 3's sub-groups. It closes one once a rank's part of it reaches `size`."""
    stops, filled = [], 0
    for stop, numel in enumerate(numels, start=1):
        filled += ceil_div(numel, ranks)
        if filled >= size or stop == len(numels):
            stops.append(stop)
            filled = 0
    return [range(start, stop) for start, stop in pairwise([0, *stops])]
