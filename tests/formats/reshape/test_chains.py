"""What one command writes keeps its meaning for the next."""

import numpy as np
import pytest
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict

import unickpt
from tests.support.paths import sample
from tools.ranks import launch, torch


def test_an_autotp_run_is_reshaped_from_its_export(tmp_path):
    run = sample("ds0.20-autotp-zero1-bf16-tp2-dp2")
    export = unickpt.convert(run, tmp_path / "dcp", to="dcp")
    assert unickpt.diff(run, unickpt.reshape(export, tmp_path / "new/step", dp=2, zero_stage=1)).same


def test_a_pipelines_tied_weight_keeps_its_name_without_the_optimizer(tmp_path):
    run = sample("ds0.20-pipe-zero1-bf16-pp2-dp2")
    output = unickpt.reshape(run, tmp_path / "new/step", weights_only=True)
    assert unickpt.open(output).aliases == unickpt.open(run).aliases != {}
    assert unickpt.diff(run, output, weights_only=True, atol=0.1).same


@pytest.mark.parametrize("tp", [1, 4])
def test_new_padding_rows_are_the_mean_with_no_moments(tp, tmp_path):
    run = unickpt.open(sample("megatron-gpt-bf16-tp2pp2dp2"))
    name = next(name for name in run if "word_embeddings" in name)
    output = unickpt.open(unickpt.reshape(run.path, tmp_path / "new/step", tp=tp, padded_vocab_size=128))
    before, after = (each.read(name, padded=True) for each in (run, output))
    np.testing.assert_array_equal(after[: len(before)], before)
    np.testing.assert_allclose(after[len(before) :] - run.read(name).mean(axis=0), 0, atol=1e-7)
    assert len(after) > len(before) and not output.read(name, "exp_avg", padded=True)[len(before) :].any()


def test_the_folder_around_a_dcp_keeps_its_keys(tmp_path):
    def build(rate):
        model = torch.nn.Linear(4, 4)
        optimizer = torch.optim.AdamW(model.parameters(), lr=rate)
        state = get_state_dict(model, optimizer, options=StateDictOptions(flatten_optimizer_state_dict=True))
        return dict(zip(("model", "optim"), state, strict=True))

    def work():
        dcp.save(saved := build(0.01), checkpoint_id=tmp_path / "step1/model_and_optim")
        unickpt.convert(tmp_path / "step1", tmp_path / "out", to="dcp")
        dcp.load(loaded := build(0.5), checkpoint_id=tmp_path / "out")
        assert torch.equal(loaded["model"]["weight"], saved["model"]["weight"])
        return loaded["optim"]["param_groups.weight.lr"]

    assert launch(1, work, join=False) == [0.01]


def test_an_optimizer_that_was_not_read_is_not_left_out_in_silence(tmp_path):
    (source := tmp_path / "run").mkdir()
    torch.save(torch.nn.Linear(2, 2).state_dict(), source / "pytorch_model.bin")
    torch.save({"momentum": torch.ones(6)}, source / "optimizer_of_my_own.pt")
    with pytest.raises(unickpt.UnsupportedCheckpointError, match=r"optimizer_of_my_own.pt.*--weights-only"):
        unickpt.convert(source, tmp_path / "out", to="dcp")
    assert unickpt.diff(source, unickpt.convert(source, tmp_path / "out", to="dcp", weights_only=True)).same
