"""Today's families between transformers and real Megatron-Core jobs. No weight has a neutral value."""

import json
import os
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from transformers import AutoModelForCausalLM

import unickpt
from tests.support import hub
from tests.support.core_jobs import EP, PP, RATES, TP, assert_same_state, launch_flags
from tests.support.families import FAMILIES, build, saved
from tests.support.paths import ROOT

TOLERANCE = 2e-5
LOCAL, ENGINE = "--transformer-impl local", "--transformer-impl transformer_engine --no-moe-grouped-gemm"
DELTA = f"{ENGINE} --deterministic-mode --gdn-kernel-backend torch"
WITH_EXPERTS = f"{TP} --sequence-parallel"
CASES = {  # the layers, and the two layouts with their world sizes
    "glm4_moe": (LOCAL, (EP, 2), (WITH_EXPERTS, 2)),
    "deepseek_v3": (LOCAL, (f"{EP} {PP}", 4), (WITH_EXPERTS, 2)),
    "glm4_moe_lite": (ENGINE, (PP, 2), (EP, 2)),
    "gpt_oss": (LOCAL, (EP, 2), (PP, 2)),
    "qwen3_next": (DELTA, (EP, 2), (PP, 2)),
    "qwen3_5_text": (DELTA, (TP, 2), (PP, 2)),
    "qwen3_5_moe_text": (DELTA, ("", 1), (EP, 2)),
    "qwen2_moe": (ENGINE, (PP, 2), (EP, 2)),
    "qwen3_moe": (LOCAL, (EP, 2), ("", 1)),
    "smollm3": (LOCAL, (TP, 2), (PP, 2)),
}
TOKENS = hub.TOKENS.tolist()


def model_flags(result):
    return re.search("--.*", result.advice[0])[0] + f" --vocab-size {hub.VOCABULARY} {RATES}"


@pytest.mark.parametrize("kind", CASES)
def test_a_family_goes_into_megatron_across_layouts_and_back(kind, core, tmp_path):
    layers, (first, first_ranks), (second, second_ranks) = CASES[kind]
    source = saved(tmp_path / "source", kind)
    there = unickpt.convert(source, tmp_path / "there", to="megatron-core")
    model = f"{model_flags(there)} {layers}"
    started = core(f"{model} {launch_flags(there)}", tokens=TOKENS, stand_ins=True)
    np.testing.assert_allclose(started.logits[..., : hub.VOCABULARY], hub.logits(hub.load(source)), atol=TOLERANCE)

    live = {"plugin": True, "stand_ins": True}
    run = core(f"{model} {first} --load {source} --finetune", first_ranks, steps=2, save=tmp_path / "run", **live)
    np.testing.assert_allclose(run.first_losses, started.losses, atol=1e-5)
    resumed = core(f"{model} {second} --load {tmp_path / 'run'} --seed 5", second_ranks, **live)
    assert_same_state(resumed.state, run.state)
    assert resumed.progress == run.progress
    further = 1 if kind == "deepseek_v3" else 2  # Megatron's local latent attention has other gradients with TP
    np.testing.assert_allclose(resumed.losses[:further], run.losses[:further], atol=1e-5)

    away = unickpt.convert(tmp_path / "run", tmp_path / "away", to="universal", names="hf", padded_vocab_size=128)
    back = unickpt.convert(away, tmp_path / "back", to="megatron-core", ep=1)
    again = core(f"{layers} {launch_flags(back)} --vocab-size {hub.VOCABULARY} {RATES}", tokens=TOKENS, stand_ins=True)
    assert_same_state(again.state, run.state, but="out_norm.weight")
    np.testing.assert_allclose(again.losses, run.losses, atol=1e-5)
    exported = hub.load(unickpt.convert(tmp_path / "run", tmp_path / "hf", to="hf", base=source).destination)
    np.testing.assert_allclose(hub.logits(exported), again.logits[..., : hub.VOCABULARY], atol=TOLERANCE)
    alone = hub.load(unickpt.convert(tmp_path / "run", tmp_path / "alone", to="hf").destination)
    np.testing.assert_allclose(hub.logits(alone), again.logits, atol=TOLERANCE)


@pytest.mark.parametrize("kind", FAMILIES)
def test_the_moments_of_a_step_in_transformers_are_those_of_that_step_in_megatron(kind, core, tmp_path):
    """It also shows that the names are in the order of the class, by which DeepSpeed's own loader goes."""
    there = unickpt.convert(
        saved(tmp_path / "source", kind), tmp_path / "there", to="megatron-core", padded_vocab_size=101
    )
    layers = DELTA if "qwen3_next" in kind or "qwen3_5" in kind else LOCAL
    core(f"{launch_flags(there)} --vocab-size 101 {RATES} {layers}", steps=1, save=tmp_path / "run", stand_ins=True)
    base = {"base": tmp_path / "source"}
    found = unickpt.open(unickpt.convert(tmp_path / "run", tmp_path / "hf", to="universal", names="hf", **base))

    model = hub.load(tmp_path / "source")
    tokens = torch.stack([(torch.arange(17) * 3 + 7 * sample) % 101 for sample in range(4)])
    torch.nn.functional.cross_entropy(model(tokens[:, :-1]).logits.transpose(1, 2), tokens[:, 1:]).backward()
    parameters = dict(model.named_parameters())
    assert [name for name in found if name in parameters] == list(parameters)
    for name, parameter in parameters.items():
        np.testing.assert_allclose(found.read(name, "exp_avg"), 0.1 * parameter.grad, atol=1e-5, err_msg=name)


@pytest.mark.parametrize(
    ("kind", "layers"), [("llama", "separate"), ("llama", "hybrid"), ("mixtral", "separate"), ("glm4_moe", "hybrid")]
)
def test_layers_are_written_and_read_apart_or_as_a_hybrid_model(kind, layers, core, tmp_path):
    source = saved(tmp_path / "source", kind)
    plain = unickpt.convert(source, tmp_path / "plain", to="megatron-core")
    there = unickpt.convert(source, tmp_path / "there", to="megatron-core", layers=layers)
    own = f"--vocab-size {hub.VOCABULARY} {RATES} {ENGINE}"
    started = core(f"{launch_flags(there)} {own}", tokens=TOKENS, stand_ins=True)
    np.testing.assert_allclose(started.logits[..., : hub.VOCABULARY], hub.logits(hub.load(source)), atol=TOLERANCE)

    run = core(f"{launch_flags(plain)} {own}", steps=2, save=tmp_path / "run", tokens=TOKENS, stand_ins=True)
    moved = unickpt.convert(tmp_path / "run", tmp_path / "moved", to="megatron-core", layers=layers)
    flags = f"{model_flags(there)} {own} --load {tmp_path / 'run'}"
    for job in (
        core(f"{model_flags(there)} {launch_flags(moved)} {own}", save=tmp_path / "saved", stand_ins=True),
        core(f"{flags} {PP}", 2, stand_ins=True, plugin=True),
    ):
        assert job.progress == run.progress
        np.testing.assert_allclose(job.losses, run.losses, atol=1e-5)
    assert not [each for each in unickpt.diff(tmp_path / "saved", tmp_path / "run").differences if each.state]
    exported = hub.load(unickpt.convert(tmp_path / "saved", tmp_path / "hf", to="hf").destination)
    np.testing.assert_allclose(hub.logits(exported), run.logits, atol=TOLERANCE)


@pytest.mark.parametrize(
    ("kind", "layers", "layout", "first_name"),
    [
        ("deepseek_v3", LOCAL, PP, "model.layers.2.eh_proj.weight"),
        ("qwen3_5_text", DELTA, TP, "mtp.fc.weight"),
        ("glm4_moe", ENGINE, f"{PP} --overlap-grad-reduce --ddp-bucket-size 900", "model.layers.2.eh_proj.weight"),
    ],
)
def test_mtp_layers_survive_another_layout_and_the_classs_files(kind, layers, layout, first_name, core, tmp_path):
    there = unickpt.convert(source := saved(tmp_path / "source", kind), tmp_path / "there", to="megatron-core")
    model = f"{model_flags(there)} {layers} --mtp-num-layers 1"
    if kind == "glm4_moe":
        model = f"{model} --num-layers 4 --moe-layer-freq 1 --hybrid-layer-pattern *-|*E/*E"
    run = core(f"{model} {layout}", 2, steps=2, save=tmp_path / "run", stand_ins=True)
    resumed = core(f"{model.replace('|', '')} --load {tmp_path / 'run'} --seed 5", stand_ins=True, plugin=True)
    assert_same_state(resumed.state, run.state)
    np.testing.assert_allclose(resumed.losses, run.losses, atol=1e-5)

    folder = unickpt.convert(tmp_path / "run", tmp_path / "hf", to="hf")
    files = load_file(tmp_path / "hf/model.safetensors")
    np.testing.assert_array_equal(files[first_name], run.state["mtp.layers.0.eh_proj.weight", "fp32"])
    back = unickpt.convert(folder, tmp_path / "back", to="megatron-core")
    assert "--mtp-num-layers 1" in back.advice[0]
    started = core(f"{launch_flags(back)} --vocab-size {hub.VOCABULARY} {RATES} {layers}", steps=1, stand_ins=True)
    assert started.state.keys() >= {key for key in run.state if key[0].startswith("mtp.layers.0.e")}
    differences = unickpt.diff(tmp_path / "run", back, weights_only=True).differences
    assert all(each.max_abs is not None and each.max_abs < 2e-7 for each in differences)

    assert unickpt.diff(folder, unickpt.convert(folder, tmp_path / "copy", to="hf")).same
    plain = f"{model.replace('|', '').partition('/')[0]} --load {tmp_path / 'run'}".replace("--mtp-num-layers 1", "")
    with pytest.raises(AssertionError, match="other MTP layers"):
        core(plain, stand_ins=True, plugin=True)
    assert core(plain, stand_ins=True, plugin={"strict": False}).progress == run.progress

    carried = unickpt.convert(there, tmp_path / "carried", to="hf", base=folder)
    np.testing.assert_array_equal(load_file(tmp_path / "carried/model.safetensors")[first_name], files[first_name])
    assert any("not trained" in note for note in carried.notes) and source.exists()


@pytest.mark.parametrize(
    ("kind", "changes", "cause"),
    [
        ("deepseek_v3", {"norm_topk_prob": False}, "moe_router_normalizes"),
        ("deepseek_v3", {"rope_interleave": False}, "rope_interleave"),
        ("deepseek_v3", {"num_experts_per_tok": 1}, "best 2"),
        ("gpt_oss", {"swiglu_alpha": 1.0}, "swiglu_alpha"),
        ("smollm3", {"use_sliding_window": True, "sliding_window": 4}, "sliding"),
    ],
)
def test_what_megatron_would_compute_otherwise_is_refused(kind, changes, cause, tmp_path):
    with pytest.raises(unickpt.UnsupportedCheckpointError, match=cause):
        unickpt.convert(saved(tmp_path / "source", kind, **changes), tmp_path / "out", to="megatron-core")


def test_kimi_k2_is_taken_with_its_publishers_code_and_its_own_yarn(tmp_path):
    source = saved(tmp_path / "source", "deepseek_v3")
    config = json.loads((source / "config.json").read_text())
    config |= {"model_type": "kimi_k2", "auto_map": {"AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM"}}
    config["rope_parameters"] |= {"beta_fast": 1.0}
    (source / "config.json").write_text(json.dumps(config))
    there = unickpt.convert(source, tmp_path / "there", to="megatron-core")
    assert any("no flag for beta_fast=1.0" in note for note in there.notes)
    back = unickpt.convert(there, tmp_path / "back", to="hf")
    assert unickpt.diff(source, back).same
    assert json.loads((tmp_path / "back/config.json").read_text())["model_type"] == "kimi_k2"


def test_an_export_keeps_the_routers_bias_in_fp32_and_names_no_quantiser_and_no_absent_code(tmp_path):
    source = saved(tmp_path / "source", "deepseek_v3")
    config = json.loads((source / "config.json").read_text())
    config["auto_map"] = {"AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM"}
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    (source / "config.json").write_text(json.dumps(config))
    there = unickpt.convert(source, tmp_path / "there", to="megatron-core", dtype="bf16")
    for name, base in (("alone", None), ("based", source)):
        result = unickpt.convert(there, tmp_path / name, to="hf", dtype="bf16", base=base)
        assert (
            not {"auto_map", "quantization_config"} & json.loads((tmp_path / name / "config.json").read_text()).keys()
        )
        bias = "model.layers.1.mlp.gate.e_score_correction_bias"
        np.testing.assert_array_equal(unickpt.open(result).read(bias), load_file(source / "model.safetensors")[bias])


def test_the_text_model_is_taken_out_of_a_published_qwen3_5(tmp_path):
    from transformers import Qwen3_5Config, Qwen3_5ForConditionalGeneration

    tower = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": 16}
    config = Qwen3_5Config(
        text_config=build("qwen3_5_text").config.to_dict(), vision_config=tower, tie_word_embeddings=True
    )
    (whole := hub.randomised(Qwen3_5ForConditionalGeneration(config))).save_pretrained(tmp_path / "source")
    there = unickpt.convert(tmp_path / "source", tmp_path / "there", to="megatron-core")
    assert any("text model" in entry.cause for entry in there.account)
    back = unickpt.convert(there, tmp_path / "back", to="hf", base=tmp_path / "source")
    np.testing.assert_allclose(hub.logits(hub.load(back.destination)), hub.logits(whole), atol=TOLERANCE)


SAMPLES = sorted(Path(os.environ.get("UNICKPT_CORPUS") or "/none/corpus").with_name("corpus-families").glob("*/ckpt"))


@pytest.mark.parametrize("run", SAMPLES, ids=lambda run: run.parent.name)
def test_a_stored_run_has_its_live_logits_and_moments(run, tmp_path):
    folder = unickpt.convert(run, tmp_path / "hf", to="hf").destination
    model, live = (
        AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32),
        load_file(run.parent / "logits.safetensors"),
    )
    np.testing.assert_allclose(hub.logits(model, torch.tensor(live["tokens"])), live["logits"], atol=TOLERANCE)
    found = unickpt.open(unickpt.convert(run, tmp_path / "all", to="universal", names="hf"))
    for key, expected in load_file(run.parent / "truth.safetensors").items():
        np.testing.assert_array_equal(found.read(*key.split("/")), expected, err_msg=key)


def test_a_users_file_adds_modules_with_their_order_in_the_buckets(core, tmp_path):
    own = {"family": ROOT / "configs/glm4-family.toml"}
    there = unickpt.convert(source := saved(tmp_path / "source", "glm4"), tmp_path / "there", to="megatron-core", **own)
    model = f"{model_flags(there)} --spec tests.megatron_core.sandwich_spec spec"
    started = core(f"{model} {launch_flags(there)}", tokens=TOKENS)
    np.testing.assert_allclose(started.logits[..., : hub.VOCABULARY], hub.logits(hub.load(source)), atol=TOLERANCE)
    run = core(f"{model} {launch_flags(there)} {TP}", 2, steps=2, save=tmp_path / "run")
    with pytest.raises(unickpt.UnsupportedCheckpointError, match="post_layernorm"):
        unickpt.convert(tmp_path / "run", tmp_path / "any", to="megatron-core")
    moved = unickpt.convert(tmp_path / "run", tmp_path / "any", to="megatron-core", **own)
    live = core(f"{model} --load {tmp_path / 'run'}", tokens=TOKENS, plugin={"family": str(own["family"])})
    for job in (live, core(f"{model} {launch_flags(moved)}")):
        assert_same_state(job.state, run.state)
    exported = hub.load(unickpt.convert(tmp_path / "run", tmp_path / "hf", to="hf", **own).destination)
    np.testing.assert_allclose(hub.logits(exported), live.logits, atol=TOLERANCE)
