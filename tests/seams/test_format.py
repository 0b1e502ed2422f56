"""A further format is one row: here a folder with a raw file for each weight."""

import json
import os

import numpy as np

import unickpt
from tests.support.paths import sample
from unickpt.containers.output_file import PlainFile
from unickpt.core.geometry import row_major
from unickpt.core.objects import StoredTensor
from unickpt.core.payload import Payload
from unickpt.core.records import Record
from unickpt.formats import registry, writers
from unickpt.formats.options import WriteOptions
from unickpt.formats.pytorch.read.indexing import build_index
from unickpt.formats.pytorch.read.state_dict import StateDict
from unickpt.storage import source
from unickpt.transfer.plan import Plan


def plan(index, options, path):
    files = {name: PlainFile(sources=[Payload.of(t.weight, "float32")]) for name, t in index.tensors.items()}
    shapes = {name: tensor.shape for name, tensor in index.tensors.items()}
    return Plan(files | {"shapes": PlainFile(json.dumps(shapes).encode())})


def read(path, options):
    saved = StateDict("raw", "a test", files=[os.path.join(path, "shapes")])
    for name, shape in json.loads(source.read_text(saved.files[0])).items():
        saved.files.append(file := os.path.join(path, name))
        record = Record(file, name, 0, source.stamp(file)[0])
        saved.tree[name] = StoredTensor(record, "float32", tuple(shape), row_major(tuple(shape)))
    return build_index(path, saved, options)


def test_every_command_takes_it(cli, tmp_path, monkeypatch):
    writer = writers.Writer(WriteOptions, plan, lambda path: False)
    row = registry.Format("raw", lambda listing: "shapes" in listing.files, read)
    monkeypatch.setitem(writers.WRITERS, "raw", writer)
    monkeypatch.setattr(registry, "FORMATS", [row, *registry.FORMATS])
    saved = unickpt.open(sample("ds0.20-zero1-bf16-dp11"))
    status, _, error = cli("convert", saved.path, tmp_path / "raw", "--to", "raw")
    assert status == 2 and "would lack its optimizer state (" in error and ", step, " in error
    assert cli("convert", saved.path, tmp_path / "raw", "--to", "raw", "--weights-only")[0] == 0
    assert all(cli(command, tmp_path / "raw")[0] == 0 for command in ("inspect", "verify"))
    assert cli("diff", saved.path, tmp_path / "raw", "--weights-only")[0] == 0
    again = unickpt.open(unickpt.convert(tmp_path / "raw", to="safetensors"))
    np.testing.assert_equal({name: again.read(name) for name in again}, {name: saved.read(name) for name in saved})
