"""`inspect --all`, and the order and summary of `diff`."""

import json
import os
import shutil

import numpy as np
import pytest
import torch

import unickpt
from tests.support.files import tag_of
from tests.support.paths import DATA
from tools import synthetic
from unickpt.storage.local.reading import Descriptors

SHAPES = {"weight": (600, 500)}


@pytest.fixture
def run(tmp_path):
    """A Trainer's run, in which step 5 is whole."""
    tag = synthetic.write(tmp_path / "run/checkpoint-5", SHAPES, synthetic.random_values(SHAPES), dp=3)
    shutil.copy(DATA / "formats/safetensors-1/model.safetensors", tag.parent)
    for path in tag.iterdir():
        os.utime(path, (86400, 86400))
    return tmp_path / "run"


def listed(cli, run):
    status, out, _ = cli("inspect", run, "--all", "--json")
    assert status == 0
    return {row["name"]: row for row in json.loads(out)["checkpoints"]}


def test_a_whole_checkpoint_is_described_without_reading_its_tensors(run, cli, monkeypatch):
    sizes, read = [], Descriptors.read_into
    monkeypatch.setattr(Descriptors, "read_into", lambda *args: sizes.append(len(args[3])) or read(*args))
    ((name, row),) = listed(cli, run).items()
    assert (name, row["step"], row["layout"]["dp"], row["complete"]) == ("checkpoint-5/global_step5", 5, 3, True)
    assert row["time"] == "1970-01-02T00:00:00+00:00" and row["is_default"]
    assert row["bytes"] == sum(path.stat().st_size for path in (run / name).iterdir()) > 50 * sum(sizes)


@pytest.mark.parametrize("harm", [os.unlink, lambda path: os.truncate(path, 0), lambda path: os.truncate(path, 999)])
def test_an_incomplete_one_is_marked_and_the_rest_still_listed(harm, run, cli):
    shutil.copytree(run / "checkpoint-5", run / "checkpoint-10")
    harm(shard := next(tag_of(run / "checkpoint-10").glob("*rank_2_*")))
    rows = listed(cli, run)
    assert [rows[f"checkpoint-{step}/global_step5"]["complete"] for step in (5, 10)] == [True, False]
    text = cli("inspect", run, "--all")[1]
    assert " NO" in text and " yes" in text and shard.name in text
    assert "inspect --all" in cli("inspect", run)[2]


def test_other_formats_and_single_files_come_by_step(run, cli):
    shutil.copytree(DATA / "formats/megatron-core-1", run / "core")
    torch.save({"model": {"weight": torch.ones(2)}, "global_step": 40}, run / "last.ckpt")
    assert [(name, row["step"]) for name, row in listed(cli, run).items()] == [
        ("core/iter_0000003", 3),
        ("checkpoint-5/global_step5", 5),
        ("last.ckpt", 40),
    ]
    assert "does not exist" in cli("inspect", run / "typo", "--all")[2]


def test_diff_puts_the_largest_relative_difference_first(cli, tmp_path):
    scales = {"layers.0.big": 1e6, "layers.1.a": 1.0, "layers.1.b": 1.0, "head.tiny": 1e-30, "same": 1.0}
    changes = {"layers.0.big": 1.001, "layers.1.a": 1.01, "layers.1.b": 1.1, "head.tiny": 2.0, "same": 1.0}
    first = {name: torch.full((400, 400), scale) for name, scale in scales.items()}
    second = {name: value.clone() for name, value in first.items()}
    for name, change in changes.items():
        second[name][-1] *= change  # past the first chunk
    for name, state in (("a.pt", first), ("b.pt", second)):
        torch.save(state, tmp_path / name)
    found = unickpt.diff(tmp_path / "a.pt", tmp_path / "b.pt").differences
    assert [each.name for each in found] == ["head.tiny", "layers.1.b", "layers.1.a", "layers.0.big"]
    for each in found:
        a, b = first[each.name].double(), second[each.name].double()
        np.testing.assert_allclose(each.relative, (a - b).norm() / b.norm(), rtol=1e-9)
    summary = json.loads(cli("diff", tmp_path / "a.pt", tmp_path / "b.pt", "--json")[1])["summary"]
    assert [(row["layer"], row["tensors"]) for row in summary] == [("head", 1), ("layers.1", 2), ("layers.0", 1)]
    assert cli("diff", tmp_path / "a.pt", tmp_path / "b.pt")[1].splitlines()[2].split() == ["head", "0.05", "(1)"]


def weights_only(folder):
    folder.mkdir(parents=True)
    shutil.copy(DATA / "formats/safetensors-1/model.safetensors", folder)


def dcp(folder):
    shutil.copytree(DATA / "formats/dcp-1", folder)


def zero(folder):
    synthetic.write(folder, {"weight": (4,)}, synthetic.random_values({"weight": (4,)}), dp=2)


@pytest.mark.parametrize(("earlier", "later"), [(dcp, weights_only), (zero, weights_only), (dcp, zero)])
def test_a_later_step_in_another_format_is_not_passed_over(earlier, later, tmp_path):
    earlier(tmp_path / "checkpoint-500")
    weights_only(tmp_path / "export-2000")
    assert "checkpoint-500" in unickpt.open(tmp_path).path
    later(tmp_path / "checkpoint-1000")
    with pytest.raises(unickpt.AmbiguousCheckpointError, match="checkpoint-500.*checkpoint-1000"):
        unickpt.open(tmp_path)


def test_a_save_that_barely_began_and_its_pointer_are_shown(run, cli):
    (run / "checkpoint-6").mkdir()
    (run / "logs").mkdir()
    (run / "latest").write_text("checkpoint-6")
    assert [(name, row["complete"]) for name, row in listed(cli, run).items()] == [
        ("checkpoint-5/global_step5", True),
        ("checkpoint-6", False),
    ]
    assert "latest: names 'checkpoint-6'" in cli("inspect", run, "--all")[1]


def test_a_pointer_that_cannot_be_fetched_is_an_error(run, cli, monkeypatch):
    def fail(path):
        raise unickpt.StorageError(f"{path}: cannot be reached.")

    (run / "latest").write_text("checkpoint-5")
    monkeypatch.setattr("unickpt.checkpoint.find.read_pointer", fail)
    status, _, errors = cli("inspect", run, "--all")
    assert status == 2 and "cannot be reached" in errors


def test_diff_says_which_side_has_nan(tmp_path):
    torch.save({"weight": torch.ones(3)}, tmp_path / "a.pt")
    torch.save({"weight": torch.tensor([1, torch.nan, torch.inf])}, tmp_path / "b.pt")
    (difference,) = unickpt.diff(tmp_path / "a.pt", tmp_path / "b.pt").differences
    assert difference.detail.endswith("relative inf; 1 NaN in B")


def test_names_are_not_taken_for_transformers_without_a_configuration(run, cli, tmp_path):
    status, _, err = cli("reshape", run, tmp_path / "new/step", "--names", "hf", "--dry-run")
    assert status == 2 and "lacks a config.json" in err
