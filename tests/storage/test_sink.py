"""Dropping written pages from the page cache never changes a file."""

import errno
import os
from random import Random

import pytest

from unickpt.storage.local import sink


def refuse(*_):
    raise OSError(errno.ENOSYS, "not implemented")


@pytest.mark.parametrize("advice", ["taken", "refused", "missing"])
def test_ranges_in_any_order_give_the_whole_file(advice, tmp_path, monkeypatch):
    monkeypatch.setattr(sink, "_WRITEBACK_BYTES", 20_000)
    if advice == "refused":
        monkeypatch.setattr(os, "posix_fadvise", refuse, raising=False)
    elif advice == "missing":
        monkeypatch.delattr(os, "posix_fadvise", raising=False)
    rng, path = Random(0), tmp_path / "file"
    data, offsets = rng.randbytes(700_000), list(range(0, 700_000, 7_000))
    offsets[50:] = rng.sample(offsets[50:], 50)
    with sink.FileSink(str(path)) as out:
        for offset in offsets:
            out.write(offset, data[offset : offset + 7_000])
    sink.flush(str(path))
    assert path.read_bytes() == data
