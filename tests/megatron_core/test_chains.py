"""What a run still has after it has passed through Megatron-Core's format."""

import json

import pytest

import unickpt
from tests.megatron_core.test_reading import ITERATION, LEGACY, change
from tests.megatron_core.test_resume import LLAMA, RATES, launch_flags
from tests.support import hub
from tests.support.paths import core_sample
from tools.ranks import torch


@pytest.mark.parametrize("case", [hub.GPT_PIPELINE, hub.LLAMA], ids=lambda case: case.name)
def test_step_and_vocabulary_survive(case, tmp_path):
    saved, core = unickpt.open(case.checkpoint), unickpt.convert(case.checkpoint, tmp_path / "core", to="megatron-core")
    assert unickpt.diff(case.checkpoint, core).differences == []
    back = unickpt.reshape(core, tmp_path / "back/step", names="megatron-pipeline", tp=2, zero_stage=1)
    for result in (back, unickpt.convert(core, tmp_path / "dcp", to="dcp", names="hf")):
        found = unickpt.open(result)
        assert (found.optimizer_step, found.global_steps, found.global_samples) == (4, 4, saved.global_samples)
    assert unickpt.diff(case.checkpoint, back).differences == []
    case.assert_is(unickpt.convert(core, tmp_path / "hf", to="hf").destination)
    assert json.loads((tmp_path / "hf/config.json").read_text())["vocab_size"] == hub.VOCABULARY
    with pytest.raises(unickpt.ModelMismatchError, match="has 101 tokens in 112 rows"):
        unickpt.convert(core, tmp_path / "cut", to="hf", padded_vocab_size=64)


def test_the_loss_scale_survives_both_ways(core, tmp_path):
    model = f"{LLAMA} --fp16"
    original = core(f"{model} {RATES} --initial-loss-scale 256", steps=3, save=tmp_path / "run")
    away = unickpt.reshape(tmp_path / "run", tmp_path / "away/step", names="hf", dp=2, zero_stage=2)
    assert unickpt.open(away).loss_scaler["cur_scale"] == 256
    back = unickpt.convert(away, tmp_path / "back", to="megatron-core")
    resumed = core(f"{model} --seed 5 {launch_flags(back)}")  # at the default scale every step would overflow
    assert resumed.losses == pytest.approx(original.losses, abs=1e-5)


def test_the_classes_that_cpu_offload_puts_in_the_groups_are_not_written(copy, tmp_path):
    def offload(saved):
        for group in saved["optimizer"]["optimizer"]["param_groups"]:
            group |= {"cpu_optimizer_cls": torch.optim.AdamW, "gpu_optimizer_cls": torch.optim.Adam}

    for path in (run := copy(core_sample(LEGACY))).glob("iter_*/mp_rank_*/model_optim_rng.pt"):
        change(path, offload)
    unickpt.convert(run, tmp_path / "new", to="megatron-core")
    names = torch.serialization.get_unsafe_globals_in_checkpoint(tmp_path / "new" / ITERATION / "common.pt")
    assert names == ["argparse.Namespace"]


def test_a_run_that_counts_no_samples_needs_its_batch_size(core, tmp_path):
    model = hub.build("llama")
    optimizer = torch.optim.AdamW(model.named_parameters(), lr=0.003, weight_decay=0)
    for _ in range(2):
        model(hub.TOKENS, labels=hub.TOKENS).loss.backward()
        optimizer.step()
    model.config.save_pretrained(run := tmp_path / "run")
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, run / "model.pt")
    with pytest.raises(unickpt.UsageError, match="--global-batch-size"):
        unickpt.convert(run, tmp_path / "core", to="megatron-core")
    result = unickpt.convert(run, tmp_path / "core", to="megatron-core", global_batch_size=4)
    assert core(f"{launch_flags(result)} --vocab-size {hub.VOCABULARY}").progress[:2] == (2, 8)


def test_a_norm_under_two_keys_is_still_one_tensor_in_a_copy(tmp_path):
    source = hub.saved(tmp_path / "source", "mixtral")
    copied = unickpt.convert(unickpt.convert(source, tmp_path / "core", to="megatron-core"), tmp_path / "dcp", to="dcp")
    assert unickpt.diff(source, unickpt.convert(copied, tmp_path / "back", to="hf")).same
