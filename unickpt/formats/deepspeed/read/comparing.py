"""Comparisons of saved copies that cover every element, where a sample would prove nothing."""

from collections.abc import Iterator

import numpy as np

from unickpt.core.dtypes import FLOATS, Array, numeric
from unickpt.core.objects import StoredTensor, fingerprint
from unickpt.core.view import Shard, View
from unickpt.transfer.reader import ViewReader
from unickpt.transfer.samples import are_equal

_BLOCK = 1 << 18
_STRETCH = 1 << 12  # about a row, so that a few rows that differ do not drown in the rest


def have_same_values(one: StoredTensor, other: StoredTensor) -> bool:
    """The files' checksums cover every byte. Only where they are missing, or differ, is the data read."""
    return fingerprint(one) == fingerprint(other) or are_equal(View.of("", one.shard), View.of("", other.shard))


def rounds_to(reader: ViewReader, master: Shard, weight: Shard) -> bool:
    if master.shape != weight.shape or weight.dtype not in FLOATS:
        return False
    return all(np.array_equal(*pair, equal_nan=True) for pair in _read_pairs(reader, master, weight, weight.dtype))


def are_near(reader: ViewReader, one: Shard, other: Shard, share: float) -> bool:
    """Whether they differ nowhere by more than this share of their size."""
    if one.shape != other.shape:
        return False
    for first, second in _read_pairs(reader, one, other, "float32"):
        starts = np.arange(0, first.size, _STRETCH)
        with np.errstate(all="ignore"):  # a run that has diverged is for `verify` to report
            gaps, sizes = (np.add.reduceat(np.abs(values), starts) for values in (first - second, first))
        if (gaps > share * sizes).any():
            return False
    return True


def _read_pairs(reader: ViewReader, one: Shard, other: Shard, dtype: str) -> Iterator[tuple[Array, Array]]:
    first, second = View.of("", one), View.of("", other)
    for start in range(0, first.numel, _BLOCK):
        block = range(start, min(start + _BLOCK, first.numel))
        yield numeric(reader.read(first, block, dtype)), numeric(reader.read(second, block, dtype))
