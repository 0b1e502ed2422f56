"""What a rank reads beyond its own elements, where TP grows."""

import numpy as np
import pytest
import torch

import unickpt
from tests.support.files import flip_data_bit
from unickpt.containers import torch_load
from unickpt.core.geometry import Box
from unickpt.core.view import Piece, Repeat, View
from unickpt.transfer.pool import Pool


def read_by_ranks(path, ranks, checksums=True):
    """Each rank's columns, and the bytes that all read together, the check included."""
    whole, pool, found = View.of("w", torch_load.load(str(path)).root.shard), Pool(checksums=checksums), {}
    width = whole.shape[1] // ranks

    def read(rank, reader):
        found[rank] = reader.read(whole.crop(Box((0, rank * width), (whole.shape[0], width))))

    pool.run(range(ranks), read)
    if checksums:
        pool.check()
    return np.hstack([found[rank] for rank in range(ranks)]), pool.bytes_read / whole.nbytes


@pytest.mark.parametrize(
    ("columns", "ranks", "checksums", "times"), [(8192, 8, True, 2), (8192, 8, False, 1), (1024, 2, True, 2)]
)
def test_wide_rows_are_not_read_whole_by_every_rank(columns, ranks, checksums, times, tmp_path):
    torch.save(matrix := torch.rand(700, columns), tmp_path / "w.pt")
    values, read = read_by_ranks(tmp_path / "w.pt", ranks, checksums)
    assert np.array_equal(values, matrix) and read == pytest.approx(times, abs=0.01)
    flip_data_bit(tmp_path / "w.pt")
    with pytest.raises(unickpt.DamagedCheckpointError, match="CRC-32"):
        read_by_ranks(tmp_path / "w.pt", ranks)


def test_only_one_rank_reads_every_replica(tmp_path):
    torch.save([torch.ones(100), torch.zeros(100)], tmp_path / "w.pt")
    copies = tuple(each.shard for each in torch_load.load(str(tmp_path / "w.pt")).root)
    view = View("w", (100,), "float32", (Piece(Box.whole((100,)), copies),))
    for each, size, suspects in ((view, 800, 1), (Repeat.like(view), 400, 0)):
        (pool := Pool()).run([each], lambda view, reader: reader.read(view))
        assert (pool.bytes_read, len(pool.suspects)) == (size, suspects)
