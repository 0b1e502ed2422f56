"""Compare tensor data, for what names and shapes cannot tell: by samples, or element by element."""

from collections.abc import Iterable, Iterator
from math import prod

import numpy as np

from unickpt.core.dtypes import FLOATS, Array, same_type, to_numeric
from unickpt.core.geometry import is_contiguous
from unickpt.core.objects import StoredTensor, fingerprint
from unickpt.core.view import Shard, View
from unickpt.transfer.reader import ViewReader

_SAMPLE = 256
_BLOCK = 1 << 18
_STRETCH = 1 << 12  # about a row, so that a few rows that differ do not drown in the rest


def sample_range(elements: range) -> range:
    middle = max(len(elements) - _SAMPLE, 0) // 2
    return elements[middle : middle + _SAMPLE]


def _read(reader: ViewReader, shard: Shard, elements: range, dtype: str) -> Array:
    """Thousands of shards are sampled, so a contiguous one takes the short way."""
    if not is_contiguous(shard.shape, shard.strides):
        return reader.read(View.of("", shard), elements, dtype)
    return reader.read_shard(
        Shard(shard.stream, shard.dtype, (len(elements),), (1,), shard.offset + elements.start), dtype
    )


def count_mismatches(
    reader: ViewReader, master: Shard, weight: Shard, elements: range | None = None
) -> tuple[int, int]:
    """In a sample, how many 16-bit weights are not their rounded masters, and of how many. Pruned ones do not count."""
    if master.shape != weight.shape or weight.dtype not in FLOATS:
        return 0, 0
    elements = sample_range(range(prod(master.shape)) if elements is None else elements)
    expected, found = (to_numeric(_read(reader, shard, elements, weight.dtype)) for shard in (master, weight))
    counted = (found != 0) & ~np.isnan(found)
    return int((counted & (found != expected)).sum()), int(counted.sum())


def are_close(reader: ViewReader, first: Shard, second: Shard, share: float = 1e-3) -> bool:
    """Whether samples are close: by default, as those of copies whose gradients were reduced in another order."""
    elements = sample_range(range(prod(first.shape)))
    a, b = (reader.read(View.of("", shard), elements, "float32") for shard in (first, second))
    return bool(np.abs(a - b).sum() <= share * np.abs(a).sum()) or a.tobytes() == b.tobytes()


def are_identical_and_varied(reader: ViewReader, shards: list[Shard]) -> bool:
    """Whether samples are the same without being constant, as independent shards never are."""
    if len({shard.shape for shard in shards}) > 1:
        return False
    elements = sample_range(range(prod(shards[0].shape)))
    first = _read(reader, shards[0], elements, "float64")
    others = (_read(reader, shard, elements, "float64") for shard in shards[1:])
    return len(set(first.tolist())) > 2 and all(np.array_equal(first, other) for other in others)


def any_nonzero(reader: ViewReader, shards: Iterable[Shard]) -> bool:
    return any(chunk.any() for shard in shards for chunk in reader.chunks(View.of("", shard), dtype="float32"))


def are_equal(one: View, other: View, dtype: str | None = None) -> bool:
    """Whether two tensors are equal throughout, or are once cast to `dtype`. It stops at the first difference."""
    if one.shape != other.shape:
        return False
    blocks = (range(one.numel)[start : start + _BLOCK] for start in range(0, one.numel, _BLOCK))
    with ViewReader(checksums=False) as reader:
        for block in blocks:
            first, second = (reader.read(view, block, dtype) for view in (one, other))
            is_same = same_type(first.dtype, second.dtype) and first.tobytes() == second.tobytes()
            if not is_same and not np.array_equal(to_numeric(first), to_numeric(second), equal_nan=True):
                return False
    return True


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
        yield to_numeric(reader.read(first, block, dtype)), to_numeric(reader.read(second, block, dtype))
