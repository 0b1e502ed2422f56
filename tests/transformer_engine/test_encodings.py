"""Every encoding of Transformer Engine's state, in samples that its own functions made on stand-in modules."""

import json
import os

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

import unickpt
from tests.support import fp8
from tests.support.paths import cases

(CASE,) = cases("te-")
FILES = sorted((CASE / "ckpt").iterdir())
KEY = "linear._extra_state"
GROWN = CASE / "ckpt" / "te0.6-grown-300-steps.pt"


def assert_matches_truth(path, stem):
    checkpoint = unickpt.open(path)
    truth = {key: value for key, value in load_file(CASE / "truth.safetensors").items() if key.startswith(f"{stem}:")}
    assert list(checkpoint) == ["linear.weight"] and truth
    for key, expected in truth.items():
        np.testing.assert_array_equal(checkpoint.read(*key.partition(":")[2].split("/")), expected, strict=True)


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
def test_fp8_state_comes_through_every_format_with_its_bytes_unchanged(file, tmp_path):
    path = file
    for to in ("universal", "dcp", "torch"):
        assert_matches_truth(path, file.stem)
        path = unickpt.convert(path, tmp_path / to, to=to)
        assert [warning for warning in path.warnings if "grown" not in warning] == []
    before, after = (torch.load(each, weights_only=False)[KEY] for each in (file, path.destination))
    assert type(after) is type(before) and fp8.raw(after) == fp8.raw(before)
    assert unickpt.diff(file, path).same


@pytest.mark.parametrize(
    ("stem", "encoding", "recipe"),
    [
        ("te0.2-delayed", "list", "DelayedScaling"),
        ("te0.5-delayed", "dict", "DelayedScaling"),
        ("te0.5-off", "None", None),
        ("te1.5-delayed", "BytesIO", "DelayedScaling"),
        ("te1.13-off", "BytesIO", None),
        ("te2.3-mxfp8", "pickled uint8 tensor", "MXFP8BlockScaling"),
        ("te2.18-off", "empty tensor", None),
    ],
)
def test_inspect_lists_encoding_recipe_and_size(stem, encoding, recipe, cli):
    file = CASE / "ckpt" / f"{stem}.pt"
    entry = json.loads(cli("inspect", file, "--tensors", "--json")[1])["extra_state_details"][KEY]
    assert (entry["encoding"], entry["recipe"], entry["has_grown"]) == (encoding, recipe, False)
    if encoding not in ("list", "dict", "None"):
        assert entry["bytes"] == len(fp8.raw(torch.load(file, weights_only=False)[KEY]))
    assert encoding in cli("inspect", file, "--tensors")[1].splitlines()[-1]


@pytest.mark.parametrize("is_large", [False, True])
def test_a_grown_buffer_is_pointed_out_with_its_cause(is_large, cli, monkeypatch):
    if is_large:
        monkeypatch.setattr("unickpt.frameworks.transformer_engine.survey._QUICKLY_DECODED", 8000)
    for command in ("inspect", "verify"):
        status, _, errors = cli(command, GROWN)
        assert status == 0 and "fp8_autocast" in errors and "--extra-state compact" in errors


def test_compact_removes_the_buffer_and_keeps_scales_and_history(cli, tmp_path):
    status, _, errors = cli("convert", GROWN, tmp_path / "small.pt", "--to", "torch", "--extra-state", "compact", "-q")
    assert (status, errors) == (0, "")
    assert_matches_truth(tmp_path / "small.pt", GROWN.stem)
    before, after = (fp8.decode(torch.load(path)[KEY]) for path in (GROWN, tmp_path / "small.pt"))
    assert after.keys() == before.keys() and after["global_fp8_buffer"] == {}
    assert before["extra_fp8_variables"].keys() - after["extra_fp8_variables"].keys() == {
        f"{name}_{direction}" for name in ("global_fp8_buffer_pos", "autocast_id") for direction in ("fwd", "bwd")
    }


def test_compact_leaves_other_state_as_it_is_and_drop_removes_it(tmp_path):
    file = CASE / "ckpt" / "te1.5-delayed.pt"
    kept = unickpt.convert(file, tmp_path / "kept.pt", to="torch", extra_state="compact")
    before, after = (torch.load(path, weights_only=False)[KEY] for path in (file, kept.destination))
    assert fp8.raw(after) == fp8.raw(before)
    assert unickpt.open(unickpt.convert(file, tmp_path / "dropped", to="dcp", extra_state="drop")).extra_state == {}


class Marks:
    def __init__(self, call):
        self.call = call

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize("encoding", ["blob", "BytesIO"])
def test_nested_pickles_are_held_to_the_same_rules(encoding, tmp_path):
    def saved(call):
        torch.save(
            {"w": torch.ones(2), "_extra_state": fp8.encode({"x": Marks(call)}, encoding)}, tmp_path / "model.pt"
        )
        return tmp_path / "model.pt"

    with pytest.raises(unickpt.UnsafeCheckpointError, match="mkdir"):
        unickpt.convert(saved((os.mkdir, (str(tmp_path / "ran"),))), tmp_path / "out", to="universal")
    assert "mkdir" in unickpt.verify(tmp_path / "model.pt").problems[0]
    assert "Marks" in unickpt.convert(saved((Marks, (1,))), tmp_path / "out", to="universal").warnings[0]
    assert not (tmp_path / "ran").exists()
