"""What a family's file may say, and how much a translation reads."""

import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

import unickpt
from tests.support import families, hub
from tests.support.paths import ROOT

BUILT_IN = ROOT / "unickpt/models/families"


@pytest.mark.parametrize("kind", ["smollm3", "deepseek_v3", "qwen3_5_moe_text"])
def test_a_built_in_file_works_as_a_users_with_its_parts_as_files_beside_it(kind, tmp_path):
    text = (BUILT_IN / f"{kind}.toml").read_text().replace('"norms_and_head"', '"mine/norms_and_head.toml"')
    shutil.copytree(BUILT_IN / "parts", tmp_path / "mine")
    (tmp_path / "family.toml").write_text(text)
    source = families.saved(tmp_path / "source", kind)
    own = unickpt.convert(source, tmp_path / "own", to="megatron-core", family=tmp_path / "family.toml")
    ours = unickpt.convert(source, tmp_path / "ours", to="megatron-core")
    assert unickpt.diff(own, ours).same and own.advice[0] == ours.advice[0]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('use = ["nothing"]', "use is 'nothing', not one of"),
        ('use = ["gone.toml"]', "gone.toml, which does not exist"),
        ('use = ["family.toml"]', "is not a family"),
        ('[to_config]\nx = "1 +"', "not an expression"),
        ('[to_config]\nx = "hiden_size"', "no setting hiden_size"),
        ('[modules."layers.{layer}.x"]\nnorm = "hidden_size"', "needs `after`"),
        ('[modules."layers.{layer}.x"]\nnorm = 4', "wrong type"),
        ('[modules."layers.{layer}.mlp.router"]\ntp = "diagonal"', "tp of"),
        ('[defaults]\npartial_rotary_factor = "0.5"', "partial_rotary_factor is in quotes"),
        ('[settings]\ntied = "False"', "tied is in quotes"),
        ("[arguments]\nx = 4", "must be a table"),
        ('[tensors]\n"a.{layer}" = { join = ["b"] }', "on both sides"),
        ('[from_config]\nwindow = "().__class__"', "cannot be evaluated"),
        ('[from_config]\nwindow = "sum(range(10**12))"', "layers"),
    ],
)
def test_a_mistake_in_a_file_is_named(text, cause, tmp_path):
    (tmp_path / "family.toml").write_text(f'like = "llama"\n{text}')
    with pytest.raises(unickpt.UsageError, match=cause):
        unickpt.convert(
            hub.saved(tmp_path / "in", "llama"), tmp_path / "out", to="megatron-core", family=tmp_path / "family.toml"
        )


def test_gpt2_is_read_at_most_twice_on_its_way_to_megatron_core(tmp_path):
    source = hub.saved(tmp_path / "source", "gpt2", n_embd=768, n_head=12, n_layer=1)
    result = unickpt.convert(source, tmp_path / "out", to="megatron-core")
    assert result.bytes_read < 2 * (source / "model.safetensors").stat().st_size
    found = unickpt.open(result).read("decoder.layers.mlp.linear_fc1.weight")[0]
    np.testing.assert_array_equal(found, load_file(source / "model.safetensors")["transformer.h.0.mlp.c_fc.weight"].T)


def test_large_interleaved_and_transposed_experts_are_read_once_in_either_direction(tmp_path):
    sizes = {"hidden_size": 640, "intermediate_size": 640, "num_hidden_layers": 1, "num_local_experts": 2}
    size = ((source := families.saved(tmp_path / "source", "gpt_oss", **sizes)) / "model.safetensors").stat().st_size
    there = unickpt.convert(source, tmp_path / "there", to="megatron-core")
    fused = load_file(source / "model.safetensors")["model.layers.0.mlp.experts.gate_up_proj"].transpose(0, 2, 1)
    found = unickpt.open(there).read("decoder.layers.mlp.experts.experts.linear_fc1.weight")[0]
    np.testing.assert_array_equal(found, np.concatenate([fused[:, ::2], fused[:, 1::2]], axis=1))
    back = unickpt.convert(there, tmp_path / "back", to="hf")
    assert unickpt.diff(source, back).same and max(there.bytes_read, back.bytes_read) < 1.2 * size
