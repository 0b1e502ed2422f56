"""A running Megatron-Core job as the target. The oracle is the run that went on."""

import shutil

import numpy as np
import pytest

import unickpt
from tests.support import hub
from tests.support.core_jobs import BUCKETS, EP, EXPERTS, GPT, LLAMA, PP, RATES, TP, VIRTUAL, assert_same_state


@pytest.mark.parametrize(
    ("model", "saved_on", "loaded_on", "ranks"),
    [
        (f"{LLAMA} --bf16", f"{TP} {BUCKETS}", VIRTUAL, (2, 2)),
        (GPT, VIRTUAL, f"{TP} {BUCKETS}", (2, 4)),
        (EXPERTS, f"{EP} --ckpt-format torch", PP, (2, 2)),
        (f"{LLAMA} --fp16 --initial-loss-scale 256 --loss-scale-window 2", "", TP, (1, 2)),
    ],
    ids=["into virtual stages", "tied into tp and dp", "from the old format", "fp16"],
)
@pytest.mark.parametrize("way", ["launcher", "load"])
def test_a_job_resumes_the_default_format_on_another_layout(model, saved_on, loaded_on, ranks, way, core, tmp_path):
    run = core(f"{model} {RATES} {saved_on}", ranks[0], steps=3, save=tmp_path / "run")
    flags, how = (
        (f"--load {tmp_path / 'run'}", {"plugin": True}) if way == "launcher" else ("", {"load": str(tmp_path / "run")})
    )
    resumed = core(f"{model} {RATES} {loaded_on} {flags} --seed 5", ranks[1], **how)
    assert_same_state(resumed.state, run.state)
    assert resumed.progress == run.progress and resumed.loss_scale == run.loss_scale
    np.testing.assert_allclose(
        resumed.losses, run.losses, atol=5e-3 if "--bf16" in model or "--fp16" in model else 1e-5
    )


def test_megatron_alone_refuses_that(core, tmp_path):
    core(f"{LLAMA} {RATES} {TP}", 2, steps=1, save=tmp_path / "run")
    with pytest.raises(AssertionError, match="mismatch after resume"):
        core(f"{LLAMA} {RATES} --load {tmp_path / 'run'}")


def test_on_the_same_layout_the_random_state_goes_on_too(core, tmp_path):
    model = f"{LLAMA} {RATES} --hidden-dropout 0.3"
    run = core(model, steps=2, save=tmp_path / "run")
    np.testing.assert_array_equal(core(f"{model} --seed 5 --load {tmp_path / 'run'}", plugin=True).losses, run.losses)


def test_an_optimizer_that_is_not_distributed_is_filled(core, tmp_path):
    run = core(f"{LLAMA} {RATES} --bf16 {TP}", 2, steps=3, save=tmp_path / "run")
    resumed = core(f"{LLAMA} {RATES} --bf16 --load {tmp_path / 'run'}", plugin=True, whole_optimizer=True)
    assert_same_state(resumed.state, run.state)
    np.testing.assert_allclose(resumed.losses, run.losses, atol=5e-3)


def test_the_library_of_release_0_16_is_filled(core, old_core, tmp_path):
    run = core(f"{LLAMA} {RATES} {PP}", 2, steps=3, save=tmp_path / "run")
    unickpt.convert(tmp_path / "run", tmp_path / "settings", to="megatron-core")
    resumed = old_core(f"--load {tmp_path / 'settings'} {TP} --without-loading", 2, load=str(tmp_path / "run"))
    assert_same_state(resumed.state, run.state)
    assert resumed.progress == run.progress
    np.testing.assert_allclose(resumed.losses, run.losses, atol=1e-5)


def test_a_run_of_megatron_deepspeed_goes_on_with_no_conversion(core, tmp_path):
    case, saved = hub.LLAMA, unickpt.open(hub.LLAMA.checkpoint)
    advice = unickpt.convert(case.checkpoint, tmp_path / "new", to="megatron-core", dry_run=True).advice[0]
    args = saved.client_state["args"]
    flags = f"{advice.partition(': ')[2]} --vocab-size {args.padded_vocab_size} {RATES} --load {case.checkpoint}"
    resumed = core(f"{flags} --use-checkpoint-opt-param-scheduler", tokens=case.truth["tokens"].tolist(), plugin=True)
    np.testing.assert_allclose(resumed.logits, case.truth["logits"], atol=1e-4)
    assert resumed.progress == (saved.global_steps, args.consumed_train_samples, saved.param_groups[0]["lr"])
    found = resumed.state["decoder.layers.mlp.linear_fc2.weight", "exp_avg"][1]
    np.testing.assert_array_equal(found, saved.read("3.mlp.dense_4h_to_h.weight", "exp_avg"))


def test_a_first_launch_starts_afresh_and_the_flags_keep_their_meaning(core, tmp_path):
    job = f"{LLAMA} {RATES} --load {tmp_path / 'run'}"
    run = core(f"{job} {TP}", 2, steps=2, save=tmp_path / "run", plugin=True)
    assert run.progress[:2] == (2, 8)
    assert core(f"{job} --finetune", plugin=True).progress[:2] == (0, 0)
    assert core(f"{job} --no-load-optim", plugin=True, steps=1).first_losses == pytest.approx(run.losses[:1], abs=1e-5)
    pretrained = f"{LLAMA} {RATES} --load {tmp_path / 'none'} --pretrained-checkpoint {tmp_path / 'run'}"
    assert core(pretrained, plugin=True).losses[0] == core(f"{job} --finetune --seed 5", plugin=True).losses[0]


def test_another_model_or_schedule_and_a_damaged_file_are_refused(core, tmp_path):
    core(f"{LLAMA} {RATES} {TP}", 2, steps=1, save=tmp_path / "run")
    job = f"{LLAMA} {RATES} --load {tmp_path / 'run'}"
    for change, cause in [("--rotary-base 500", "rope_theta is 500"), ("--lr 0.01", "another schedule")]:
        with pytest.raises(AssertionError, match=f"ModelMismatchError.*{cause}"):
            core(f"{job} {change}", plugin=True)
    assert core(f"{job} --rotary-base 500", plugin={"strict": False}).progress[0] == 1
    with pytest.raises(AssertionError, match="ModelMismatchError.*lacks.*q_layernorm"):
        core(f"{job} --qk-layernorm", plugin={"strict": False})
    shutil.copytree(tmp_path / "run", tmp_path / "bad")
    moment = unickpt.open(tmp_path / "run").read("output_layer.weight", "exp_avg")[0].tobytes()
    (file,) = (each for each in (tmp_path / "bad").glob("*/*.distcp") if moment in each.read_bytes())
    file.write_bytes(file.read_bytes().replace(moment, moment[::-1]))
    with pytest.raises(AssertionError, match="(?s)DamagedCheckpointError.*partly loaded"):
        core(f"{LLAMA} {RATES} --load {tmp_path / 'bad'}", plugin=True)
