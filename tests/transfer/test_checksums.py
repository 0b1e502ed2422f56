import zlib

from hypothesis import example, given
from hypothesis import strategies as st

from unickpt.core.records import Record
from unickpt.transfer.checksums import ChecksumTracker, Entry


@given(
    st.binary(min_size=1, max_size=30),
    st.lists(st.tuples(st.integers(0, 29), st.integers(1, 12))),
    st.none() | st.integers(0, 239),
)
@example(b"abcd", [(0, 2), (1, 1), (1, 2), (2, 1)], None)
@example(b"abcd", [(0, 2), (1, 1), (2, 2)], None)
def test_any_ranges_in_any_order_check_a_record(data, reads, flipped_bit):
    record, found = Record("file", "data/0", 0, len(data), zlib.crc32(data)), bytearray(data)
    if flipped_bit is not None:
        found[flipped_bit // 8 % len(data)] ^= 1 << flipped_bit % 8
    tracker = ChecksumTracker()
    tracker.require(record)

    def read(start, size):
        if part := found[start : start + size]:
            tracker.add([Entry(record, start, start + len(part), zlib.crc32(part))])

    for start, size in reads:
        read(start, size)
    for gap in tracker.gaps():
        read(gap.start, gap.size)
    assert tracker.gaps() == []
    assert tracker.failures() == ([] if flipped_bit is None else [record])
