"""Our reader and writer against real `torch.save` and `torch.load`."""

import argparse
import collections
import enum
import io
import pickle
import zipfile

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.files import plain, save
from unickpt.containers import pickler, rebuild, torch_load
from unickpt.containers import torch_save as zip_writer
from unickpt.containers.unpickler import Unpickler
from unickpt.core.dtypes import NUMPY
from unickpt.core.objects import fingerprint
from unickpt.transfer import reader


class Colour(enum.Enum):
    RED = 1


class Outer:
    class Slotted:
        __slots__ = ("value",)


def tensors():
    base = torch.arange(120.0).reshape(4, 5, 6)
    marked = base[0].clone()
    marked.ds_id = 3
    found = {name: torch.arange(1, 7).to(getattr(torch, name)).reshape(2, 3) for name in NUMPY}
    return found | {
        "view": base[1:3, 2:, ::2],
        "transposed": base.permute(2, 0, 1),
        "broadcast": base[0, 0].expand(3, 6),
        "empty": base[:0],
        "scalar": base[1, 1, 1],
        "parameter": torch.nn.Parameter(base),
        "marked": marked,
    }


def as_bytes(tensor):
    return tensor.detach().contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()


@pytest.mark.parametrize("chunk_bytes", [16, reader.CHUNK_BYTES])
@pytest.mark.parametrize("options", [{}, {"pickle_protocol": 5}, {"_use_new_zipfile_serialization": False}], ids=str)
def test_tensors_are_read_and_written_back(options, chunk_bytes, tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "CHUNK_BYTES", chunk_bytes)
    expected = tensors()
    torch.save(expected, tmp_path / "in.pt", **options)
    root = torch_load.load(str(tmp_path / "in.pt")).root
    save(root, tmp_path / "out.pt")
    assert zipfile.ZipFile(tmp_path / "out.pt").testzip() is None
    for loaded in (torch.load(tmp_path / "out.pt"), torch.load(tmp_path / "out.pt", mmap=True)):
        for name, tensor in expected.items():
            assert (type(loaded[name]), loaded[name].dtype, loaded[name].shape) == (
                type(tensor),
                tensor.dtype,
                tensor.shape,
            )
            assert as_bytes(loaded[name]) == plain(root[name]).tobytes() == as_bytes(tensor), name


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_objects_survive_without_being_built(protocol, tmp_path):
    slotted, cycle, module = Outer.Slotted(), [], torch.nn.Linear(2, 2).state_dict()
    slotted.value = 3
    cycle.append(cycle)
    values = [
        argparse.Namespace(size=3, dtype=torch.bfloat16),
        Colour.RED,
        collections.defaultdict(list, a=[1]),
        collections.deque([1, 2], maxlen=5),
        {frozenset({1, (2, "x")}): {3.5, None}},
        (2**100, -1, b"\xff\x00", bytearray(b"ab"), "\ud800é", range(3), 1j, torch.Size([2])),
        np.float32(1.5),
    ]
    torch.save(
        [values, slotted, cycle, module, np.eye(2, dtype=">i2"), io.BytesIO(b"abc")],
        tmp_path / "in.pt",
        pickle_protocol=protocol,
    )
    root = torch_load.load(str(tmp_path / "in.pt")).root
    save(root, tmp_path / "out.pt")
    found, slotted, cycle, loaded_module, array, stream = torch.load(tmp_path / "out.pt", weights_only=False)
    assert (found, slotted.value, stream.getvalue(), loaded_module._metadata) == (values, 3, b"abc", module._metadata)
    assert cycle[0] is cycle
    assert array.tolist() == plain(root[4]).tolist() == [[1, 0], [0, 1]]
    assert plain(root[0])[0].size == 3


atoms = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary()
data = st.recursive(
    atoms, lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(atoms, inner) | st.sets(atoms)
)


@given(data, st.sampled_from([2, 3, 4, 5]))
def test_plain_data_agrees_with_the_standard_pickle(value, protocol):
    pickled = pickle.dumps(value, protocol)
    found = Unpickler("", rebuild.call, lambda _: None).load(io.BytesIO(pickled), len(pickled))
    assert found == value == pickle.loads(pickler.dumps(found, lambda _: None))
    assert fingerprint(found) == fingerprint(value) != fingerprint([value])


def test_zip64_fields_are_read_by_torch_and_zipfile(tmp_path, monkeypatch):
    torch.save(tensors(), tmp_path / "in.pt")
    monkeypatch.setattr(zip_writer, "_ZIP64_FROM", 100)
    save(torch_load.load(str(tmp_path / "in.pt")).root, tmp_path / "out.pt")
    assert zipfile.ZipFile(tmp_path / "out.pt").testzip() is None
    assert torch.equal(torch.load(tmp_path / "out.pt")["parameter"], tensors()["parameter"])
    assert (
        plain(torch_load.load(str(tmp_path / "out.pt")).root["parameter"]).tolist() == tensors()["parameter"].tolist()
    )


def test_tensors_saved_from_a_gpu_are_read(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:3")
    torch.save(torch.arange(4), tmp_path / "in.pt")
    assert b"cuda:3" in (tmp_path / "in.pt").read_bytes()
    assert plain(torch_load.load(str(tmp_path / "in.pt")).root).tolist() == [0, 1, 2, 3]
