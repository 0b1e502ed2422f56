"""`--to hf` of real Megatron checkpoints, against the logits of the models that saved them."""

import json
import re

import numpy as np
import pytest
from safetensors.torch import load_file

import unickpt
from tests.support import hub
from tests.support.hub import CORE, DEEPSPEED_CASES, GPT_PIPELINE, GPT_PLAIN, LLAMA
from tests.support.megatron_files import edit_args, with_engine_layers


def by_name(case):
    return case.name


@pytest.mark.parametrize("case", DEEPSPEED_CASES, ids=by_name)
def test_the_args_are_enough(case, tmp_path):
    result = unickpt.convert(case.checkpoint, tmp_path / "hf", to="hf")
    case.assert_is(tmp_path / "hf")
    config = json.loads((tmp_path / "hf/config.json").read_text())
    assert config.items() >= case.facts["config"].items() and config["eos_token_id"] is None
    assert ("lm_head.weight" in load_file(tmp_path / "hf/model.safetensors")) != case.facts["tied"]
    assert result.names[1] == "hf" and result.layout.tp == 2
    assert any("pad the vocabulary" in note for note in result.notes)


@pytest.mark.parametrize("case", [*DEEPSPEED_CASES, CORE], ids=by_name)
def test_a_base_gives_the_configuration_and_the_tokenizer(case, tmp_path):
    base = case.base(tmp_path / "base", eos_token_id=7, vocab_size=case.facts["padded_vocab_size"])
    (base / "tokenizer.json").write_text("{}")
    unickpt.convert(case.checkpoint, tmp_path / "hf", to="hf", base=base, dtype="bf16", max_shard_size="8KB")
    case.assert_is(tmp_path / "hf")
    config = json.loads((tmp_path / "hf/config.json").read_text())
    assert (config["eos_token_id"], config["torch_dtype"]) == (7, "bfloat16")
    assert (tmp_path / "hf/tokenizer.json").exists() and len(list((tmp_path / "hf").glob("model-*"))) > 1


def test_an_epsilon_and_a_rotary_base_are_never_guessed(tmp_path):
    with pytest.raises(unickpt.UsageError, match="rms_norm_eps, rope_theta.*--base"):
        unickpt.convert(CORE.checkpoint, tmp_path / "hf", to="hf")
    with pytest.raises(unickpt.UsageError, match="model's rope_theta"):
        unickpt.convert(CORE.checkpoint, tmp_path / "hf", to="hf", base=CORE.base(tmp_path / "base", rope_theta=None))


@pytest.mark.parametrize(
    ("case", "changes", "cause"),
    [
        (LLAMA, {"rms_norm_eps": 1e-6}, "rms_norm_eps is 1e-06"),
        (LLAMA, {"rope_theta": 10000}, "rope_theta is 10000"),
        (
            LLAMA,
            {"rope_theta": None, "rope_parameters": {"rope_theta": 9.0, "rope_type": "default"}},
            "rope_theta is 9",
        ),
        (LLAMA, {"rope_scaling": {"type": "linear", "factor": 2.0}}, "rope_scaling"),
        (LLAMA, {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}, "num_attention_heads is 4"),
        (LLAMA, {"num_hidden_layers": 3}, "num_hidden_layers is 3"),
        (LLAMA, {"tie_word_embeddings": True}, "tie_word_embeddings"),
        (LLAMA, {"hidden_act": "gelu"}, "hidden_act"),
        (LLAMA, {"vocab_size": 100}, "vocab_size of 100"),
        (LLAMA, {"vocab_size": 113}, "vocab_size of 113"),
        (LLAMA, {"model_type": "gpt2"}, "normalization"),
        (LLAMA, {"model_type": "gemma"}, "gemma"),
        (LLAMA, {"architectures": ["LlamaForSequenceClassification"]}, "names the class LlamaForSequence"),
        (LLAMA, {"model_type": "mistral", "architectures": None, "sliding_window": 8}, "sliding_window is 8"),
        (GPT_PLAIN, {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        (GPT_PLAIN, {"activation_function": "gelu_new"}, "activation_function"),
        (CORE, {"vocab_size": 46}, "vocab_size of 46"),
    ],
)
def test_a_base_that_contradicts_the_run_is_refused(case, changes, cause, tmp_path):
    with pytest.raises(unickpt.UnickptError, match=cause):
        unickpt.convert(case.checkpoint, tmp_path / "hf", to="hf", base=case.base(tmp_path / "base", **changes))
    assert not (tmp_path / "hf").exists()


def test_a_mistral_whose_window_spans_the_runs_sequences(tmp_path):
    base = LLAMA.base(tmp_path / "base", model_type="mistral", architectures=None, sliding_window=16)
    model = hub.load(unickpt.convert(LLAMA.checkpoint, tmp_path / "hf", to="hf", base=base).destination)
    assert type(model).__name__ == "MistralForCausalLM"
    LLAMA.assert_logits(hub.logits(model, LLAMA.truth["tokens"]))


@pytest.mark.parametrize(
    ("case", "args", "cause"),
    [
        (LLAMA, {"rotary_percent": 0.5}, "rotary_percent is 0.5"),
        (LLAMA, {"apply_residual_connection_post_layernorm": True}, "apply_residual_connection_post_layernorm"),
        (LLAMA, {"use_rotary_position_embeddings": False}, "positions is 'none'"),
        (LLAMA, {"num_experts": [4]}, "num_experts is 4"),
        (LLAMA, {"num_layers": 3}, "lacks layers.2"),
        (LLAMA, {"ds_sequence_parallel_fpdt": False}, "ds_sequence_parallel_fpdt"),
        (GPT_PLAIN, {"apply_layernorm_1p": True}, "apply_layernorm_1p"),
        (GPT_PLAIN, {"normalization": "rmsnorm"}, "also has layers.0.input_layernorm.bias"),
    ],
)
def test_what_fits_no_class_is_refused_with_its_setting(case, args, cause, copy, tmp_path):
    edit_args(folder := copy(case.checkpoint), **args)
    with pytest.raises(unickpt.UnsupportedCheckpointError, match=re.escape(cause)):
        unickpt.convert(folder, tmp_path / "hf", to="hf")


@pytest.mark.parametrize(
    ("args", "activation"),
    [({"bias_gelu_fusion": True}, "gelu_new"), ({"openai_gelu": True}, "gelu_new"), ({"squared_relu": True}, "relu2")],
)
def test_the_activation_follows_the_flags(args, activation, copy, tmp_path):
    edit_args(folder := copy(GPT_PIPELINE.checkpoint), **args)
    unickpt.convert(folder, tmp_path / "hf", to="hf")
    assert json.loads((tmp_path / "hf/config.json").read_text())["activation_function"] == activation


def test_transformer_engines_layers(tmp_path):
    """They interleave QKV on either side of the commit that changed Megatron's own, and their GELU is the fused one."""
    source = hub.saved(tmp_path / "source", "gpt2")
    unickpt.reshape(source, tmp_path / "local/step", names="megatron", tp=2, qkv="interleaved")
    with_engine_layers(tmp_path / "local")
    edit_args(tmp_path / "local", ds_sequence_parallel_fpdt=False, bias_gelu_fusion=False)
    result = unickpt.convert(tmp_path / "local", tmp_path / "hf", to="hf")
    hub.assert_computes(tmp_path / "hf", hub.logits(hub.load(source)), 0)
    assert "Transformer Engine" in result.names[0]
    assert [each.fate for each in result.account if each.item == "extra state"] == ["left out"]


def test_names_without_args_do_not_tell_the_qkv_order(tmp_path):
    unickpt.convert(GPT_PLAIN.checkpoint, tmp_path / "plain", to="safetensors")
    with pytest.raises(unickpt.UnsupportedCheckpointError, match="order of the QKV rows"):
        unickpt.convert(tmp_path / "plain", tmp_path / "hf", to="hf", base=GPT_PLAIN.base(tmp_path / "base"))


@pytest.mark.parametrize("to", ["universal", "dcp"])
def test_a_conversion_translates_as_its_source_does(to, tmp_path):
    unickpt.convert(unickpt.convert(GPT_PIPELINE.checkpoint, tmp_path / "step", to=to), tmp_path / "hf", to="hf")
    GPT_PIPELINE.assert_is(tmp_path / "hf")


@pytest.mark.parametrize("scheme", ["hf", "megatron-core", "megatron", "megatron-pipeline"])
@pytest.mark.parametrize("case", DEEPSPEED_CASES, ids=by_name)
def test_there_and_back_is_bit_for_bit(case, scheme, tmp_path):
    own = "megatron-pipeline" if case.facts["layout"]["pipeline"] else "megatron"
    there = unickpt.convert(case.checkpoint, tmp_path / "there/step", names=scheme, padded_vocab_size=112)
    back = unickpt.convert(there, tmp_path / "back/step", names=own, qkv="interleaved" if case is LLAMA else "blocks")
    first, last = unickpt.open(case.checkpoint), unickpt.open(back)
    assert (first.names, first.aliases, first.lr_scheduler) == (last.names, last.aliases, last.lr_scheduler)
    for name in first:
        for state in ("fp32", "exp_avg", "exp_avg_sq"):
            np.testing.assert_array_equal(last.read(name, state, padded=True), first.read(name, state, padded=True))
    assert first.param_groups == last.param_groups
    for pair in ((case.checkpoint, back), (case.checkpoint, there), (there, case.checkpoint)):
        assert unickpt.diff(*pair).differences == []
    unickpt.convert(there, tmp_path / "hf", to="hf")
    case.assert_is(tmp_path / "hf")


def test_diff_finds_a_change_across_schemes(tmp_path, cli):
    unickpt.convert(LLAMA.checkpoint, tmp_path / "hf", to="hf")
    model = hub.load(tmp_path / "hf")
    model.model.layers[1].self_attn.k_proj.weight.data[3, 4] += 1
    model.save_pretrained(tmp_path / "changed")
    assert cli("diff", LLAMA.checkpoint, tmp_path / "hf", "--weights-only")[0] == 0
    found = unickpt.diff(tmp_path / "changed", LLAMA.checkpoint, weights_only=True).differences
    assert [difference.name for difference in found] == ["model.layers.1.self_attn.k_proj.weight"]


def test_the_output_never_replaces_its_base(tmp_path):
    unickpt.convert(LLAMA.checkpoint, tmp_path / "hf", to="hf")
    with pytest.raises(unickpt.OutputError, match="is the source"):
        unickpt.convert(LLAMA.checkpoint, tmp_path / "hf", to="hf", base=tmp_path / "hf", force=True)
    unickpt.convert(LLAMA.checkpoint, tmp_path / "hf", to="hf", force=True)
    LLAMA.assert_is(tmp_path / "hf")
