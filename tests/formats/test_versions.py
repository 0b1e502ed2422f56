"""Folders that earlier releases wrote. Never write a sample again: a new format version gets a new folder."""

import json
import zlib

import numpy as np
import pytest
import torch

import unickpt
from tests.support.paths import DATA
from unickpt.checkpoint.saves import read_mirrored
from unickpt.formats.deepspeed.universal import manifest
from unickpt.frameworks.huggingface.trainer_save import read_job
from unickpt.live.patches.hf_batch import Batch

FORMATS = DATA / "formats"
VERSION_1 = FORMATS / "universal-1"

# A made-up ZeRO-3 job at TP2 x DP2. Each tensor counts up from its first value, and each state starts 1,000 higher.
TRAINED = {
    "embed.weight": ((12, 2), 0, "split on dim 0, vocabulary 7"),
    "qkv.weight": ((8, 2), 100, "split on dim 0 in blocks 2:1:1"),
    "out.weight": ((2, 4), 200, "split on dim 1"),
    "gain": ((), 300, "replicated"),
}


def test_the_current_version_has_a_sample():
    assert manifest.load(str(FORMATS / f"universal-{manifest.VERSION}"))["format_version"] == manifest.VERSION


@pytest.mark.parametrize("converted_again", [False, True])
def test_version_1_opens_whole(converted_again, tmp_path):
    path = unickpt.convert(VERSION_1, tmp_path / "out", to="universal") if converted_again else VERSION_1
    report = unickpt.verify(path)
    assert (report.problems, report.warnings) == ([], [])
    checkpoint = unickpt.open(path)
    assert checkpoint.names == [*TRAINED, "frozen", "positions"]
    for name, (shape, first, placement) in TRAINED.items():
        counted = np.arange(np.prod(shape, dtype=int)).reshape(shape) + first
        for number, state in enumerate(("fp32", "exp_avg", "exp_avg_sq")):
            expected = np.asarray(counted + 1000 * number, "float32")
            np.testing.assert_array_equal(checkpoint.read(name, state, padded=True), expected, strict=True)
        assert (checkpoint.info(name).placement, checkpoint.info(name).dtype) == (placement, "bfloat16")
        assert checkpoint.read(name, "step") == 5
    assert checkpoint.read("head.weight").tolist() == np.arange(14).reshape(7, 2).tolist()
    for name, role, dtype, values in [
        ("frozen", "frozen", "bfloat16", [40, 41, 42, 43]),
        ("positions", "buffer", "int64", [0, 1, 2]),
    ]:
        found = checkpoint.read(name)
        assert (checkpoint.info(name).role, found.dtype.name, found.tolist()) == (role, dtype, values)

    assert str(checkpoint.layout) == "TP2 x PP1 x DP2, ZeRO-3"
    assert (checkpoint.global_steps, checkpoint.global_samples, checkpoint.optimizer_step) == (5, 10, 5)
    (group,) = checkpoint.param_groups
    assert (group["params"], group["lr"], group["betas"]) == (list(TRAINED), 0.001, (0.9, 0.999))
    assert (checkpoint.lr_scheduler, checkpoint.loss_scaler["cur_scale"]) == ({"last_epoch": 5}, 1.0)
    assert checkpoint.extra_state == {"qkv._extra_state": {"calls": 5}}
    np.testing.assert_equal(checkpoint.client_state, {"epoch": 1, "seed": np.array([0, 0])})


def test_version_1_keeps_each_ranks_client_state(tmp_path):
    unickpt.convert(VERSION_1, tmp_path / "out", to="universal")
    for name, seed in [(manifest.model_file(1), [1, 0]), *((manifest.client_file(mp, 1), [mp, 1]) for mp in (0, 1))]:
        assert torch.load(tmp_path / "out" / name)["seed"].tolist() == seed


def rewrite_manifest(folder, **changes):
    path = folder / "unickpt.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes, indent=8))


def test_the_manifests_checksum_is_of_its_contents(copy):
    folder = copy(VERSION_1)
    contents = json.loads((folder / "unickpt.json").read_text())
    assert contents.pop("crc32") == zlib.crc32(json.dumps(contents, separators=(",", ":")).encode())
    rewrite_manifest(folder)
    assert unickpt.verify(folder).ok
    rewrite_manifest(folder, aliases={})
    with pytest.raises(unickpt.DamagedCheckpointError, match="checksum"):
        unickpt.open(folder)


def test_a_newer_version_asks_for_an_upgrade(copy):
    folder = copy(VERSION_1)
    rewrite_manifest(folder, format_version=manifest.VERSION + 1)
    with pytest.raises(unickpt.UnsupportedCheckpointError, match="Upgrade unickpt"):
        unickpt.open(folder)


@pytest.mark.parametrize("name", ["dcp-1", "safetensors-1"])
def test_what_an_export_adds_to_its_format_is_still_read(name):
    exported, source = (DATA / "formats" / folder for folder in (name, "universal-1"))
    report = unickpt.verify(exported)
    assert (report.problems, [warning for warning in report.warnings if "checksums" in warning]) == ([], [])
    assert unickpt.diff(source, exported, weights_only=name != "dcp-1").differences == []
    checkpoint, expected = unickpt.open(exported), unickpt.open(source)
    assert checkpoint.aliases == expected.aliases != {}
    if name == "dcp-1":
        assert (checkpoint.global_steps, checkpoint.loss_scaler) == (expected.global_steps, expected.loss_scaler)
        assert checkpoint.client_state.keys() == expected.client_state.keys()
        assert [checkpoint.info(name).role for name in expected] == [expected.info(name).role for name in expected]


@pytest.mark.parametrize("name", ["torch-1/model.pt", "lightning-1/model.ckpt"])
def test_a_single_file_is_still_read_with_its_optimizer(name):
    checkpoint, expected = unickpt.open(FORMATS / name), unickpt.open(VERSION_1)
    assert (checkpoint.optimizer_step, checkpoint.param_groups[0]["params"]) == (5, list(TRAINED))
    for tensor in TRAINED:
        for state in ("fp32", "exp_avg", "exp_avg_sq"):
            np.testing.assert_array_equal(checkpoint.read(tensor, state), expected.read(tensor, state), strict=True)


def test_verls_files_are_still_read():
    checkpoint, counted = unickpt.open(FORMATS / "verl-1"), np.arange(6).reshape(3, 2)
    assert (checkpoint.layout.dp, checkpoint.optimizer_step) == (2, 1)
    np.testing.assert_array_equal(checkpoint.read("weight"), counted)
    np.testing.assert_allclose(checkpoint.read("weight", "exp_avg"), counted, rtol=1e-6)


def test_the_records_that_a_restart_reads_open_whole():
    folder = str(FORMATS / "restart-1")
    record = read_mirrored(folder)
    assert (record.name, record.url, record.folder) == ("checkpoint-4", "s3://runs/llama", "/scratch/run")
    assert (sum(record.sizes.values()), record.disks, record.best) == (1296, 2, "checkpoint-2")
    assert record.to_json() == (FORMATS / "restart-1/.unickpt-mirrored").read_bytes()
    batch = Batch(**read_job(folder)["batch"])
    assert (batch.total, batch.given_accumulation) == (12, 3)
