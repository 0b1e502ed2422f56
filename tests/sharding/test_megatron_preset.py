"""The preset alone, on a real checkpoint whose own patterns are taken out."""

import numpy as np
import pytest

import unickpt
from tests.support.files import edit, tag_of
from tests.support.paths import sample
from unickpt.core.objects import Inert
from unickpt.formats.deepspeed.read.assemble import Placer
from unickpt.sharding.rules import Rules

CASE = "megatron-gpt-bf16-tp2pp2dp2"
IN_TRANSFORMER_ENGINE = {
    "input_layernorm.": "self_attention.layernorm_qkv.layer_norm_",
    "query_key_value.": "layernorm_qkv.",
    "self_attention.dense.": "self_attention.proj.",
    "post_attention_layernorm.": "layernorm_mlp.layer_norm_",
    "mlp.dense_h_to_4h.": "layernorm_mlp.fc1_",
    "mlp.dense_4h_to_h.": "layernorm_mlp.fc2_",
}


def placement(name, shape=(6, 4), **args):
    args |= {"tensor_model_parallel_size": 2, "padded_vocab_size": 64, "num_attention_heads": 4, "ffn_hidden_size": 12}
    decision = Placer(Rules(), {}, {"args": Inert(None, state=args)}, "").decide(f"layers.0.{name}", [shape] * 2)
    return decision and str(decision.placement)


def without_patterns(copy):
    folder = copy(CASE)
    for path in tag_of(folder).glob("mp_rank_*"):
        edit(path, lambda root: root.pop("universal_checkpoint_info"))
    return folder


def test_the_preset_joins_every_tensor_as_the_recorded_patterns_do(copy):
    found, expected = unickpt.open(without_patterns(copy)), unickpt.open(sample(CASE))
    assert found.names == expected.names
    for name in expected:
        for state in expected.info(name).states:
            np.testing.assert_array_equal(found.read(name, state, padded=True), expected.read(name, state, padded=True))


def test_transformer_engines_names_are_placed_as_the_layers_that_they_replace():
    names = [name.partition(".")[2] for name in unickpt.open(sample(CASE)) if name.startswith("2.")]
    assert len(names) == 12
    for name in names:
        (renamed,) = (name.replace(old, new) for old, new in IN_TRANSFORMER_ENGINE.items() if old in name)
        assert placement(renamed) == placement(name) is not None, renamed


@pytest.mark.parametrize(
    ("name", "shape", "expected"),
    [
        ("self_attention.query_key_value.weight", (6, 4), "split on dim 0 in blocks 1:1:1"),
        ("self_attention.layernorm_qkv.weight", (6, 4), "split on dim 0"),
        ("mlp.dense_h_to_4h.weight", (12, 4), "split on dim 0 in blocks 1:1"),
        ("layernorm_mlp.fc1_weight", (12, 4), "split on dim 0 in blocks 1:1"),
        ("layernorm_mlp.fc1_weight", (6, 4), "split on dim 0"),
        ("layernorm_linear.weight", (6, 4), None),
    ],
)
def test_fused_blocks_follow_the_layer_that_made_them(name, shape, expected):
    assert placement(name, shape, swiglu=True, ds_sequence_parallel_fpdt=False) == expected


def test_padding_does_not_pile_up(tmp_path):
    def rows(source, name, **layout):
        output = unickpt.reshape(source, tmp_path / name / "step", **layout)
        checkpoint = unickpt.open(output)
        embedding = next(name for name in checkpoint if "word_embeddings" in name)
        return checkpoint.read(embedding, padded=True).shape[0], output

    own, _ = rows(sample(CASE), "direct", tp=4)
    asked, output = rows(sample(CASE), "asked", tp=1, padded_vocab_size=own + 8)
    kept, output = rows(output, "kept", dp=1)
    assert (asked, kept, rows(output, "again", tp=4)[0]) == (own + 8, own + 8, own)
