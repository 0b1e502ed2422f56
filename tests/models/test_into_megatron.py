"""Hugging Face folders as Megatron's files. tests/trainers/test_megatron_names.py loads them in real Megatron."""

import json

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

import unickpt
from tests.support import hub, megatron_files
from tests.support.hub import DEEPSPEED_CASES, LLAMA
from tests.support.paths import CONFIGS
from tools.ranks import torch

MODELS = [
    ("gpt2", {}),
    ("gpt2", {"tie_word_embeddings": False, "n_inner": 40, "n_layer": 12}),
    ("llama", {}),
    ("llama", {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True, "head_dim": 6}),
    ("mistral", {"sliding_window": 16}),
]


def tensors_in(node, path=()):
    if isinstance(node, dict):
        return {key: value for name, each in node.items() for key, value in tensors_in(each, (*path, name)).items()}
    return {path: node}


@pytest.mark.parametrize("case", DEEPSPEED_CASES, ids=lambda case: case.name)
def test_the_files_are_those_that_megatron_wrote(case, tmp_path):
    layout, own = case.facts["layout"], case.checkpoint / "global_step4"
    unickpt.convert(case.checkpoint, tmp_path / "hf", to="hf", dtype="bf16", padded_vocab_size=112)
    options = {"tp": layout["tp"], "pp": layout["pp"], "padded_vocab_size": 112}
    options |= {"names": "megatron-pipeline" if layout["pipeline"] else "megatron"}
    unickpt.reshape(tmp_path / "hf", tmp_path / "new/step", qkv="interleaved" if case is LLAMA else "blocks", **options)
    names = sorted(path.name for path in own.glob("*model_states.pt"))
    assert sorted(path.name for path in (tmp_path / "new/step").glob("*.pt")) == names
    for name in names:
        expected, found = (megatron_files.load(folder / name) for folder in (own, tmp_path / "new/step"))
        if name.startswith("mp_rank"):
            keys = ("checkpoint_version", "mp_world_size")
            assert [found[key] for key in keys] == [expected[key] for key in keys] and found["iteration"] == 0
            expected, found = expected["module"] or {}, found["module"] or {}
        torch.testing.assert_close(tensors_in(found), tensors_in(expected), rtol=0, atol=0)


@pytest.mark.parametrize(("scheme", "pp"), [("megatron", 1), ("megatron-pipeline", 2)])
@pytest.mark.parametrize(("kind", "changes"), MODELS, ids=str)
def test_there_and_back(kind, changes, scheme, pp, tmp_path):
    source = hub.saved(tmp_path / "source", kind, **changes)
    there = unickpt.reshape(
        source, tmp_path / "there/step", names=scheme, qkv="interleaved", tp=4, pp=pp, padded_vocab_size=112
    )
    assert unickpt.verify(there).problems == [] and unickpt.diff(source, there, weights_only=True).differences == []
    unickpt.convert(there, tmp_path / "back", to="hf")
    expected, found = (load_file(folder / "model.safetensors") for folder in (source, tmp_path / "back"))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    hub.assert_computes(tmp_path / "back", hub.logits(hub.load(source)), 0)


def test_padding_is_the_mean_row_and_the_flags_are_printed(tmp_path, cli):
    source = hub.saved(tmp_path / "source", "llama", rope_parameters={"rope_theta": 500.0, "rope_type": "default"})
    status, out, _ = cli(
        "reshape", source, tmp_path / "new/step", "--names", "megatron", "--tp", "2", "--qkv", "interleaved"
    )
    flags = "--num-key-value-heads 4,--layernorm-epsilon 1e-06,--swiglu,--rotary-position-embeddings-theta 500 "
    flags += (
        ",--disable-bias-linear,--untie-embeddings,--no-pipeline-parallel,--make-vocab-size-divisible-by 128,--finetune"
    )
    assert status == 0 and [flag for flag in flags.split(",") if flag not in out] == []
    for name in ("language_model.embedding.word_embeddings.weight", "language_model.output_layer.weight"):
        rows = unickpt.open(tmp_path / "new").read(name, padded=True)
        np.testing.assert_allclose(rows[101:], np.tile(rows[:101].mean(axis=0), (256 - 101, 1)), atol=1e-7)


def test_the_hubs_own_gpt2_has_no_prefix_and_saves_its_masks(tmp_path):
    source = hub.saved(tmp_path / "source", "gpt2")
    expected = hub.logits(hub.load(source))
    tensors = {name.removeprefix("transformer."): t for name, t in load_file(source / "model.safetensors").items()}
    save_file(tensors | {"h.0.attn.bias": torch.ones(1, 1, 16, 16)}, source / "model.safetensors")
    hub.edit_config(source, tie_word_embeddings=None, n_inner=None)
    there = unickpt.reshape(source, tmp_path / "there/step", names="megatron-pipeline", qkv="blocks", tp=2)
    assert [(each.reason, each.names) for each in there.account if each.names] == [
        ("redundant", ["transformer.h.0.attn.bias"])
    ]
    hub.assert_computes(unickpt.convert(there, tmp_path / "back", to="hf").destination, expected, 0)


@pytest.mark.parametrize(
    ("kind", "config", "options", "cause"),
    [
        ("llama", {}, {"qkv": "blocks"}, "cosine of each angle"),
        ("llama", {}, {"tp": 8}, "num_key_value_heads"),
        ("llama", {}, {"padded_vocab_size": 100}, "smaller than the vocabulary"),
        ("llama", {}, {"pp": 2}, "not from a PipelineModule"),
        ("llama", {"hidden_act": "gelu"}, {}, "hidden_act is 'gelu'"),
        ("llama", {"rope_parameters": {"rope_theta": 5.0, "rope_type": "linear", "factor": 2}}, {}, "rope_scaling"),
        ("llama", {"rope_parameters": {"rope_theta": 5.5}}, {}, "rope_theta=5.5"),
        ("llama", {"mlp_bias": True}, {}, "attention_bias and mlp_bias differ"),
        ("llama", {"num_key_value_heads": 2}, {}, "k_proj.weight as"),
        ("llama", {"num_hidden_layers": 1}, {}, "also has model.layers.1"),
        ("llama", {"hidden_size": None}, {}, "lacks hidden_size"),
        ("llama", {"num_attention_heads": "8"}, {}, "num_attention_heads is '8'"),
        ("gpt2", {"activation_function": "relu"}, {}, "activation_function is 'relu'"),
        ("gpt2", {"tie_word_embeddings": False}, {}, "lacks lm_head.weight"),
        ("mixtral", {}, {}, "num_experts=3"),
        ("olmoe", {}, {}, "'olmoe'"),
    ],
    ids=str,
)
def test_what_megatron_cannot_compute_is_refused(kind, config, options, cause, tmp_path):
    hub.edit_config(source := hub.saved(tmp_path / "source", kind), **config)
    with pytest.raises(unickpt.UnickptError, match=cause):
        unickpt.reshape(source, tmp_path / "new/step", names="megatron", **{"qkv": "interleaved"} | options)
    assert not (tmp_path / "new").exists()


def test_cores_own_settings_go_there_and_back(tmp_path):
    rope = {"rope_theta": 500.0, "rope_type": "llama3", "factor": 32.0, "original_max_position_embeddings": 8192}
    rope |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    source = hub.saved(tmp_path / "source", "llama", rope_parameters=rope)
    there = unickpt.convert(source, tmp_path / "core", to="dcp", names="megatron-core")
    assert unickpt.open(there).info("decoder.layers.mlp.linear_fc1.weight").shape == (2, 96, 32)
    hub.assert_computes(unickpt.convert(there, tmp_path / "back", to="hf").destination, hub.logits(hub.load(source)), 0)


def test_a_family_of_ones_own(tmp_path):
    rope = {"rope_theta": 500.0, "partial_rotary_factor": 0.5, "rope_type": "default"}
    source = hub.saved(tmp_path / "source", "gpt_neox", use_parallel_residual=False, rope_parameters=rope)
    family = CONFIGS / "gpt-neox-family.toml"
    with pytest.raises(unickpt.UnsupportedCheckpointError, match="--family"):
        unickpt.reshape(source, tmp_path / "there/step", names="megatron")
    there = unickpt.reshape(source, tmp_path / "there/step", names="megatron", qkv="interleaved", tp=2, family=family)
    assert "--rotary-percent 0.5" in there.advice[0]
    unickpt.convert(there, tmp_path / "back", to="hf", family=family)
    hub.assert_computes(tmp_path / "back", hub.logits(hub.load(source)), 0)
    assert json.loads((tmp_path / "back/config.json").read_text())["model_type"] == "gpt_neox"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("like = 'opt'", "like is 'opt'"),
        ("like = 'llama'\nmodeltype = 'x'", "unknown key modeltype"),
        ("like = 'llama'\n[config]\nn_embd = 'width'", "no setting width"),
        ("like = 'llama'\n[tensors]\n'layers.{layer}.a' = 'b'", "on both sides"),
        ("like = 'llama'\n[tensors]\n'{n}.a' = '{n}.b'", "may have {layer}"),
        ("like = 'llama'\n[tensors]\nlayers.a = 'b'", "must be a name"),
        ("model_type = 'x'", "is missing"),
        ("[[", "is not a family"),
    ],
)
def test_a_wrong_family_file_is_explained(text, cause, tmp_path):
    (tmp_path / "family.toml").write_text(text)
    with pytest.raises(unickpt.UsageError, match=f"family.toml: .*{cause}"):
        unickpt.convert(LLAMA.checkpoint, tmp_path / "hf", to="hf", family=tmp_path / "family.toml")


@pytest.mark.parametrize(
    "flags",
    [
        "convert --base x",
        "convert --qkv blocks",
        "convert --padded-vocab-size 8",
        "convert --to hf --names megatron",
        "convert --to peft --max-shard-size 1GB",
        "convert --names megatron-core --qkv blocks",
        "reshape --names megatron-core",
        "reshape --names hf --keep-layout",
    ],
)
def test_flags_that_do_not_go_together(flags, tmp_path, cli):
    command, *rest = flags.split()
    status, _, err = cli(command, LLAMA.checkpoint, tmp_path / "new/step", *rest)
    assert status == 2 and any(word in err for word in rest if word.startswith(("--", "megatron")))
