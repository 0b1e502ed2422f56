"""However a view is stored and asked for, the reader gives what torch computes, and checks every byte."""

import zlib

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from unickpt import DamagedCheckpointError
from unickpt.core.formulas import add_up
from unickpt.core.geometry import Box
from unickpt.core.records import Record, Span, StripedBytes
from unickpt.core.view import Shard, View
from unickpt.transfer import read_cache, reader

WHOLE = torch.randn(12, 10, generator=torch.Generator().manual_seed(0))


def as_bytes(tensor):
    return tensor.contiguous().view(torch.uint8).numpy().tobytes()


def dealt_out(folder, ranks):
    data, spans = as_bytes(WHOLE), []
    width = len(data) // ranks
    for rank in range(ranks):
        part = data[rank * width :][:width]
        (folder / str(rank)).write_bytes(b"head" + part)
        spans.append(Span(Record(str(folder / str(rank)), "data/0", 4, width, zlib.crc32(part)), 0, width))
    return Shard.dense(StripedBytes(spans, width), "float32", tuple(WHOLE.shape))


def views(shard):
    whole = View.of("w", shard)
    return {
        "whole": (whole, WHOLE),
        "rows": (whole.crop(Box((3, 0), (7, 10))), WHOLE[3:10]),
        "columns": (whole.crop(Box((0, 2), (12, 5))), WHOLE[:, 2:7]),
        "transposed": (View.of("w", Shard(shard.stream, "float32", (10, 12), (1, 10))), WHOLE.T),
        "padded": (View("w", (14, 10), "float32", whole.pieces), torch.cat([WHOLE, torch.zeros(2, 10)])),
        "halved": (add_up([whole], 2), WHOLE / 2),
        "summed": (add_up([whole, whole]), WHOLE * 2),
    }


@given(data=st.data())
def test_any_range_in_any_type_and_order(data, tmp_path_factory):
    def pick(*choices):
        return data.draw(st.sampled_from(choices))

    found = views(dealt_out(tmp_path_factory.mktemp("ranks"), pick(1, 3, 8)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reader, "CHUNK_BYTES", pick(16, 104, 4096))
        patch.setattr(read_cache, "SHARED_BYTES", pick(100, 4096))
        with reader.ViewReader() as source:
            with source.sharing(pick(False, True)):
                for _ in range(6):
                    (view, truth), dtype = found[pick(*found)], pick("float32", "bfloat16", "float16", "float64")
                    start, stop = sorted(data.draw(st.integers(0, view.numel)) for _ in range(2))
                    expected = as_bytes(truth.flatten()[start:stop].to(getattr(torch, dtype)))
                    chunks = source.chunks(view, range(start, stop), dtype)
                    assert b"".join(chunk.tobytes() for chunk in chunks) == expected
                    assert source.read(view, range(start, stop), dtype).tobytes() == expected
            source.check()


@pytest.mark.parametrize("is_sharing", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_damaged_byte_is_found(dtype, is_sharing, tmp_path):
    view = View.of("w", dealt_out(tmp_path, 3))
    damaged = bytearray((tmp_path / "1").read_bytes())
    damaged[20] ^= 1
    (tmp_path / "1").write_bytes(damaged)
    with reader.ViewReader() as source:
        with source.sharing(is_sharing):
            list(source.chunks(view, dtype=dtype))
        with pytest.raises(DamagedCheckpointError, match=str(tmp_path / "1")):
            source.check()


def test_a_tensor_over_several_ranks_is_read_once_for_two_types(tmp_path):
    view = View.of("w", dealt_out(tmp_path, 8))
    with reader.ViewReader() as source, source.sharing(True):
        for dtype in ("float32", "bfloat16"):
            list(source.chunks(view, dtype=dtype))
        assert source.files.bytes_read == view.nbytes
