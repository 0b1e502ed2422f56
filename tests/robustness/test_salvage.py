"""--weights-only takes what is there, and every file that is not read is named."""

import os
import shutil
from functools import reduce
from pathlib import Path

import numpy as np
import pytest

import unickpt
from tests.support.files import edit, flip_bit, save, tag_of
from tests.support.jobs import Job
from tests.support.loading import loaded, refused
from tests.support.paths import sample
from tools.ranks import torch
from unickpt.containers import torch_load
from unickpt.core.objects import Global, Inert

SAVED = Job(dp=3, stage=2, dtype="bf16")
SHARD, MODEL = "bf16_zero_pp_rank_1_mp_rank_00_optim_states.pt", "mp_rank_00_model_states.pt"


def flip_master(path):
    master = torch_load.load(str(path)).root["optimizer_state_dict"]["single_partition_of_fp32_groups"][0]
    flip_bit(path, master.record.name, 0)


def assert_has_working_weights(path, run):
    checkpoint = unickpt.open(path, weights_only=True)
    for name, expected in run.before.working.items():
        np.testing.assert_array_equal(checkpoint.read(name).astype(expected.dtype), expected)


@pytest.mark.parametrize(
    "lose", [os.remove, lambda path: os.truncate(path, 500), flip_master], ids=["missing", "truncated", "flipped"]
)
@pytest.mark.parametrize("rank", "01")
def test_a_lost_shard_leaves_the_16_bit_weights(lose, rank, original, copy, cli, tmp_path):
    run = original(SAVED)
    folder = copy(run.folder)
    lose(tag_of(folder) / SHARD.replace("rank_1", f"rank_{rank}"))
    assert cli("convert", folder, tmp_path / "out", "--to", "safetensors")[0] == 2
    status, _, errors = cli("convert", folder, tmp_path / "out", "--to", "safetensors", "--weights-only")
    assert status == 0 and "not the fp32 masters" in errors
    assert_has_working_weights(tmp_path / "out", run)


@pytest.mark.parametrize("lose", [os.remove, lambda path: os.truncate(path, 500), flip_master])
def test_the_plugin_takes_them_too(lose, original, copy):
    run = original(SAVED)
    folder = copy(run.folder)
    lose(tag_of(folder) / SHARD)
    outcome = loaded(SAVED.but(dp=2), folder, load_module_only=True)
    assert "not the fp32 masters" in outcome.log
    np.testing.assert_equal(outcome.after.working, run.before.working)


def test_zero3_has_nothing_to_salvage_and_does_not_offer_it(original, copy):
    folder = copy(original(SAVED.but(stage=3)).folder)
    (tag_of(folder) / SHARD).unlink()
    with pytest.raises(unickpt.DamagedCheckpointError, match=SHARD) as raised:
        unickpt.open(folder, weights_only=True)
    assert "--weights-only" not in str(raised.value)


@pytest.mark.parametrize("lost", ["*mp_rank*", "mp_rank_01*"])
def test_layer_files_alone_give_their_weights(lost, copy):
    name = "ds0.20-pipe-zero1-bf16-pp2-dp2"
    whole, folder = unickpt.open(sample(name)), copy(name)
    for path in tag_of(folder).glob(lost):
        path.unlink()
    with pytest.raises(unickpt.DamagedCheckpointError, match="--weights-only"):
        unickpt.open(folder)
    rest = unickpt.open(folder, weights_only=True)
    assert len(rest) >= len(whole) and any("all the layers" in warning for warning in rest.warnings)
    for name in rest:
        np.testing.assert_allclose(rest.read(name).astype("f4"), whole.read(name).astype("f4"), rtol=2**-8)


UNSAFE = {
    "dangerous": Inert(Global("os", "system"), ("true",)),
    "deep": reduce(lambda inner, _: [inner], range(250), None),
}


@pytest.mark.parametrize("kind", UNSAFE)
def test_unsafe_client_state_is_left_behind(kind, original, copy, cli, tmp_path):
    run = original(SAVED)
    folder = copy(run.folder)
    edit(tag_of(folder) / MODEL, lambda root: root.update(mine=UNSAFE[kind]))
    status, _, errors = cli("convert", folder, tmp_path / "a/out")
    assert status == 2 and "--weights-only" in errors
    status, _, errors = cli("convert", folder, tmp_path / "a/out", "--weights-only")
    assert status == 0 and "'mine' is left out" in errors
    assert unickpt.open(tmp_path / "a/out").client_state.keys() == {"epoch", "sampler"}
    refused(SAVED, folder, unickpt.UnsafeCheckpointError, load_optimizer_states=False)
    assert "mine" not in loaded(SAVED, folder, load_module_only=True).result[1]


def test_unsafe_state_is_left_out_of_a_torch_file_unless_it_is_in_the_model(tmp_path):
    torch.save({"model": {"a.weight": torch.ones(2)}, "hook": os.getcwd}, tmp_path / "beside.pt")
    torch.save({"model": {"a.weight": torch.ones(2), "hook": os.getcwd}}, tmp_path / "inside.pt")
    assert unickpt.open(tmp_path / "beside.pt", weights_only=True).names == ["a.weight"]
    for name, weights_only in (("beside.pt", False), ("inside.pt", True)):
        with pytest.raises(unickpt.UnsafeCheckpointError, match="getcwd"):
            unickpt.open(tmp_path / name, weights_only=weights_only)


def test_files_that_may_hold_state_are_named(copy, passed):
    tag = tag_of(copy("ds0.20-zero2-bf16-dp3-frozen-tied"))
    assert unickpt.open(tag).warnings == []
    for name in ("ema.pt", "sampler/rank_0.pkl", "README.md", "config.json", ".DS_Store"):
        (tag / name).parent.mkdir(exist_ok=True)
        (tag / name).write_text("{}")
    passed(tag, "also holds ema.pt, sampler/, which")


def test_a_slip_of_ours_is_not_called_damage(monkeypatch):
    monkeypatch.setattr("unickpt.formats.deepspeed.read.native.sort_untrained", lambda *_, **__: None + 1)
    with pytest.raises(unickpt.UnsupportedCheckpointError, match="a bug in unickpt"):
        unickpt.open(sample("ds0.20-zero2-bf16-dp3-frozen-tied"))


@pytest.mark.parametrize("name", ["dataloader_state.json", "cursor.json", "rng_state.txt", "ema.model"])
def test_text_that_may_hold_state_is_named(name, copy):
    tag = tag_of(copy("ds0.20-zero1-bf16-dp11"))
    for each in (name, "config.json", "notes.txt", "tokenizer.model"):
        (tag / each).write_text("{}")
    (warning,) = unickpt.open(tag).warnings
    assert f"also holds {name}, which" in warning


def test_a_trainers_files_beside_the_tag_are_checked(copy):
    folder = copy("ds0.20-zero1-bf16-dp11")
    step = unickpt.open(folder).global_steps
    shutil.copy(Path(unickpt.convert(folder, folder.parent / "hf", to="safetensors")) / "model.safetensors", folder)
    save({"last_epoch": step}, folder / "scheduler.pt")
    (folder / "trainer_state.json").write_text(f'{{"global_step": {step}}}')
    assert (report := unickpt.verify(folder)).ok and not report.warnings
    (folder / "trainer_state.json").write_text(f'{{"global_step": {step - 1}}}')
    assert "different saves" in unickpt.verify(folder).warnings[0]
    for name in ("model.safetensors", "scheduler.pt", "trainer_state.json"):
        os.truncate(folder / name, 10)
        assert any(name in problem for problem in unickpt.verify(folder).problems)
    shutil.rmtree(tag_of(folder))
    with pytest.raises(unickpt.DamagedCheckpointError, match="weights alone, give .*model.safetensors"):
        unickpt.open(folder)


@pytest.mark.parametrize(
    "other", [{"optimizer": "sgd"}, {"features": ("frozen",)}], ids=["same shapes", "other shapes"]
)
def test_sound_shards_are_not_given_up_for_another_runs_model_file(other, original, copy, tmp_path):
    folder = copy(original(SAVED).folder)
    shutil.copy(tag_of(original(SAVED.but(**other)).folder) / MODEL, tag_of(folder))
    with pytest.raises(unickpt.DamagedCheckpointError, match="another"):
        unickpt.convert(folder, tmp_path / "out", to="safetensors", weights_only=True)
    refused(SAVED, folder, unickpt.DamagedCheckpointError, load_module_only=True)
