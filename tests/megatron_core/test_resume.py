"""Real Megatron-Core saves, and loads the conversion on another layout. The oracle is the run that went on."""

import numpy as np
import pytest
from deepspeed.utils import safe_get_full_optimizer_state
from transformers import AutoConfig, AutoModelForCausalLM

import unickpt
from tests.support import hub
from tests.support.core_jobs import (
    BUCKETS,
    EP,
    EXPERTS,
    GPT,
    LLAMA,
    PP,
    RATES,
    TP,
    VIRTUAL,
    assert_same_state,
    launch_flags,
)
from tools.ranks import launch

UNEVEN = "--pipeline-model-parallel-size 3 --decoder-last-pipeline-num-layers 3 --decoder-first-pipeline-num-layers"
ENGINE = f"{LLAMA} --spec tests.megatron_core.engine_spec spec"


@pytest.mark.parametrize(
    ("model", "saved_on", "ranks", "loaded_on", "options"),
    [
        (f"{LLAMA} --bf16", f"{TP} {BUCKETS}", (4, 2), PP, {}),
        (f"{GPT} --decoupled-lr 0.001", f"{VIRTUAL} {BUCKETS}", (2, 2), TP, {}),
        (GPT, f"{VIRTUAL} {BUCKETS} --ckpt-format torch", (2, 1), "", {}),
        (EXPERTS, f"{EP} {PP} --decoder-first-pipeline-num-layers 1", (4, 1), "", {"ep": 1}),
        (EXPERTS, f"{EP} --ckpt-format torch", (2, 2), EP, {}),
        (f"{LLAMA} --num-experts 4", PP, (2, 2), EP, {"ep": 2}),
        (f"{ENGINE} --fp16 --initial-loss-scale 256", BUCKETS, (1, 1), "", {}),
        (f"{LLAMA} --num-layers 6", f"{UNEVEN} 1", (3, 1), "", {}),
        (f"{LLAMA} --num-experts 4 --moe-layer-freq [1,1,1,1]", "--ckpt-format torch", (1, 1), "", {}),
    ],
    ids=[
        "tp",
        "virtual stages",
        "legacy",
        "ep to none",
        "legacy experts",
        "none to ep",
        "engine's order",
        "uneven",
        "listed",
    ],
)
def test_a_run_goes_on_as_if_it_had_never_stopped(model, saved_on, ranks, loaded_on, options, core, tmp_path):
    original = core(f"{model} {RATES} {saved_on}", ranks[0], steps=3, save=tmp_path / "run")
    checkpoint = unickpt.open(tmp_path / "run")
    states = [(name, state) for name in checkpoint for state in checkpoint.info(name).states]
    assert_same_state({key: checkpoint.read(*key) for key in states}, original.state)
    result = unickpt.convert(tmp_path / "run", tmp_path / "new/iter_0000003", to="megatron-core", **options)
    assert result.warnings == [] and unickpt.diff(tmp_path / "run", tmp_path / "new").differences == []
    resumed = core(f"{model} {loaded_on} --seed 5 {launch_flags(result)}", ranks[1])
    assert_same_state(resumed.state, original.state)
    assert resumed.progress == original.progress and resumed.progress[:2] == (3, 12)
    np.testing.assert_allclose(resumed.losses, original.losses, atol=5e-3 if "bf16" in model else 1e-5)


def test_the_library_of_release_0_16_goes_on_from_a_save_of_0_21(core, old_core, tmp_path):
    original = core(f"{LLAMA} {RATES} {PP} {BUCKETS}", 2, steps=3, save=tmp_path / "run")
    unickpt.convert(tmp_path / "run", tmp_path / "new", to="megatron-core")
    resumed = old_core(f"--load {tmp_path / 'new'} {TP}", 2)
    assert_same_state(resumed.state, original.state)
    assert resumed.progress == original.progress
    np.testing.assert_allclose(resumed.losses, original.losses, atol=1e-5)


def test_masters_stay_fp32_whichever_way_they_came_and_what_is_lost_shows(core, tmp_path, copy):
    model = f"{LLAMA} --bf16"
    original = core(f"{model} {RATES}", steps=3, save=tmp_path / "run")
    universal = unickpt.convert(tmp_path / "run", tmp_path / "universal/step3", to="universal")
    assert unickpt.diff(tmp_path / "run", universal).same
    result = unickpt.convert(universal, tmp_path / "new", to="megatron-core")
    assert_same_state(core(f"{model} --seed 5 {launch_flags(result)}").state, original.state)
    assert unickpt.open(tmp_path / "run", tag="3").global_steps == 3
    for name in ("train_state.pt", "metadata.json"):
        (copy(tmp_path / "run", name) / "iter_0000003" / name).unlink()
        assert f"{name}: is missing" in unickpt.verify(tmp_path / name).problems[0]
        assert len(unickpt.open(tmp_path / name, weights_only=True)) == len(unickpt.open(universal))
    (tmp_path / "run/latest_checkpointed_iteration.txt").write_text("7")
    with pytest.raises(unickpt.DamagedCheckpointError, match="iter_0000003"):
        unickpt.open(tmp_path / "run")


FAMILIES = {
    "gpt2": {},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {"head_dim": 6},
    "mixtral": {},
    "qwen3_moe": {"norm_topk_prob": False},
}


@pytest.mark.parametrize("kind", FAMILIES)
def test_a_family_computes_the_same_on_both_sides(kind, core, tmp_path):
    source = hub.saved(tmp_path / "source", kind, **FAMILIES[kind])
    result = unickpt.convert(source, tmp_path / "there", to="megatron-core")
    flags = f"{launch_flags(result)} --vocab-size {hub.VOCABULARY} {RATES}"
    started = core(flags, tokens=hub.TOKENS.tolist())
    np.testing.assert_allclose(started.logits[..., : hub.VOCABULARY], hub.logits(hub.load(source)), atol=1e-4)

    trained = core(flags, steps=2, save=tmp_path / "run", tokens=hub.TOKENS.tolist())
    model = hub.load(unickpt.convert(tmp_path / "run", tmp_path / "back", to="hf").destination)
    assert model.config.model_type == kind
    np.testing.assert_allclose(hub.logits(model), trained.logits, atol=1e-4)


def test_a_run_of_megatron_deepspeed_goes_on_with_its_optimizer(core, tmp_path):
    case, saved = hub.LLAMA, unickpt.open(hub.LLAMA.checkpoint)
    result = unickpt.convert(case.checkpoint, tmp_path / "new", to="megatron-core", dtype="fp32")
    args, tokens = saved.client_state["args"], case.truth["tokens"].tolist()
    flags = f"{launch_flags(result)} --vocab-size {args.padded_vocab_size} --use-checkpoint-opt-param-scheduler"
    resumed = core(flags, tokens=tokens)
    np.testing.assert_allclose(resumed.logits, case.truth["logits"], atol=1e-4)
    assert resumed.progress == (saved.global_steps, args.consumed_train_samples, saved.param_groups[0]["lr"])
    for state in ("fp32", "exp_avg", "exp_avg_sq"):
        found = resumed.state["decoder.layers.mlp.linear_fc2.weight", state][1]
        np.testing.assert_array_equal(found, saved.read("3.mlp.dense_4h_to_h.weight", state))


def test_the_plugin_goes_on_in_transformers(core, tmp_path):
    original = core(f"{LLAMA} {RATES} {BUCKETS}", steps=3, save=tmp_path / "run", tokens=(hub.TOKENS % 48).tolist())
    config = AutoConfig.from_pretrained(unickpt.convert(tmp_path / "run", tmp_path / "hf", to="hf").destination)

    def work():
        engine = hub.engine(AutoModelForCausalLM.from_config(config), stage=2)
        unickpt.load(engine, tmp_path / "run")
        moment = safe_get_full_optimizer_state(engine.module.model.layers[2].mlp.down_proj.weight, "exp_avg_sq")
        return hub.logits(engine.module, hub.TOKENS % 48).numpy(), moment.numpy(), engine.global_steps

    logits, moment, steps = launch(2, work)[0]
    np.testing.assert_allclose(logits, original.logits, atol=1e-4)
    np.testing.assert_array_equal(moment, original.state["decoder.layers.mlp.linear_fc2.weight", "exp_avg_sq"][2])
    assert steps == 3
