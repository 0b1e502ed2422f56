import re
from pathlib import Path

import numpy as np
import pytest

import unickpt
from tests.support.paths import CONFIGS, sample
from tools import synthetic
from tools.ranks import torch
from unickpt.sharding.rules import parse_rules

NEOX = CONFIGS / "gpt-neox.toml"
VOCABULARY = 50277
NEOX_SHARDS = {
    "0.word_embeddings.weight": (25216, 2),  # the vocabulary, padded to a multiple of 128 x TP2
    "2.input_layernorm.weight": (2,),
    "2.attention.query_key_value.weight": (3, 2),
    "2.attention.dense.weight": (2, 1),
    "2.attention.dense.bias": (2,),
    "2.mlp.dense_h_to_4h.bias": (4,),
    "2.mlp.dense_4h_to_h.weight": (2, 4),
    "2.mlp.dense_4h_to_h.bias": (2,),
    "2.attention.rotary_emb.inv_freq": (3,),
    "4.norm.bias": (2,),
    "5.final_linear.weight": (25216, 2),
}


@pytest.fixture
def rules(tmp_path):
    def write(*bodies):
        path = tmp_path / "rules.toml"
        path.write_text("".join(f"[[rule]]\n{body.replace('; ', chr(10))}\n" for body in bodies))
        return path

    return write


def at_tp2(folder, shapes, **client):
    """A save directory, and a function that gives both ranks' shards."""
    values = synthetic.random_values(shapes)
    synthetic.write(folder, shapes, values, dp=2, tp=2, **client)
    return folder, lambda name, state="fp32": [values(name, state, rank).numpy() for rank in range(2)]


def joined_as_neox(name, state, first, second):
    if name.endswith(("dense.bias", "4h_to_h.bias")) and state == "fp32":
        return first + second
    if name.endswith(("dense.bias", "4h_to_h.bias")) or "norm" in name:
        return (first + second) / 2
    if name.endswith("inv_freq"):
        return first
    return np.concatenate([first, second], axis=int(name.endswith(("dense.weight", "4h_to_h.weight"))))


def test_the_neox_example_joins_a_neox_checkpoint(tmp_path, cli):
    saved, shards = at_tp2(tmp_path / "saved", NEOX_SHARDS)
    status, out, err = cli("convert", saved, tmp_path / "out", "--rules", NEOX, "--to", "universal")
    assert status == 0 and "warning" not in err
    assert str(NEOX) in out and "summed tensor (2.attention.dense.bias, 2.mlp.dense_4h_to_h.bias)" in out
    for checkpoint in (unickpt.open(saved, rules=NEOX), unickpt.open(tmp_path / "out")):
        for name in NEOX_SHARDS:
            for state in synthetic.STATES:
                expected = joined_as_neox(name, state, *shards(name, state))
                np.testing.assert_array_equal(checkpoint.read(name, state, padded=True), expected, f"{name} {state}")
                np.testing.assert_array_equal(checkpoint.read(name, state), expected[:VOCABULARY])
    entry = torch.load(tmp_path / "out/zero/0.word_embeddings.weight/fp32.pt")
    assert (len(entry["param"]), len(entry["vocab_padding"])) == (393 * 128, 128)
    assert cli("diff", saved, tmp_path / "out", "--rules", NEOX)[0] == 0
    assert cli("verify", saved, "--rules", NEOX, "-q") == (0, "", "")
    assert re.search(r"dense\.bias .* sum ", cli("inspect", saved, "--rules", NEOX, "--tensors")[1])


def test_a_tensor_without_a_placement_is_named_with_a_rule_that_works(tmp_path, cli):
    shapes = {"layers.0.w": (2, 3), "layers.11.w": (2, 3), "head+1": (4,)}
    saved, shards = at_tp2(tmp_path / "saved", shapes)
    status, _, err = cli("convert", saved, tmp_path / "out")
    assert status == 2 and all(name in err for name in shapes) and err.count("[[rule]]") == 2
    assert [path.name for path in tmp_path.iterdir()] == ["saved"]
    with pytest.raises(unickpt.PlacementError, match="layers.0.w is sharded over TP2"):
        unickpt.open(saved)

    (tmp_path / "pasted.toml").write_text("\n".join(line for line in err.splitlines() if line.startswith(" ")))
    checkpoint = unickpt.open(saved, rules=tmp_path / "pasted.toml")
    for name in shapes:
        np.testing.assert_array_equal(checkpoint.read(name), np.concatenate(shards(name)))


@pytest.mark.parametrize(
    ("keys", "cuts", "axis"),
    [("dim = 0; blocks = 3", 3, 0), ("dim = 0; blocks = [32, 8, 8]", [4, 5], 0), ("dim = 1; blocks = 2", 2, 1)],
)
def test_each_block_is_split_on_its_own(keys, cuts, axis, rules, tmp_path):
    saved, shards = at_tp2(tmp_path / "saved", {"w": (6, 4)})
    blocks = zip(*(np.split(shard, cuts, axis) for shard in shards("w")), strict=True)
    checkpoint = unickpt.open(saved, rules=rules(f"match = 'w'; placement = 'split'; {keys}"))
    np.testing.assert_array_equal(checkpoint.read("w"), np.concatenate([b for pair in blocks for b in pair], axis))


def test_the_first_matching_rule_overrides_the_checkpoints_patterns(rules, tmp_path):
    info = {"parameter_with_row_parallelism_patterns": ["w"]}
    saved, _ = at_tp2(tmp_path / "saved", {"w": (2, 3), "w2": (2, 3)}, universal_checkpoint_info=info)
    path = rules("match = 'w'; placement = 'split'; dim = 0", "match = 'w'; placement = 'first'")
    output = unickpt.convert(saved, rules=path)
    assert [unickpt.open(output).info(name).shape for name in ("w", "w2")] == [(4, 3), (2, 6)]
    assert output.rules_used == [str(path), "the checkpoint's patterns"]


def test_rules_override_the_megatron_preset(rules):
    source, name = sample("megatron-gpt-bf16-tp2pp2dp2"), "2.self_attention.query_key_value.weight"
    by_block = unickpt.open(source).read(name)
    by_rank = unickpt.open(source, rules=rules(r"match = '.*query_key_value\..*'; placement = 'split'; dim = 0"))
    q0, q1, k0, k1, v0, v1 = np.split(by_block, 6)
    np.testing.assert_array_equal(by_rank.read(name), np.concatenate([q0, k0, v0, q1, k1, v1]))


def test_rules_tell_the_loader_how_to_cut_a_tp1_source(rules, tmp_path):
    source = sample("ds0.20-zero1-bf16-dp11")
    unplaced = unickpt.convert(source, tmp_path / "unplaced")
    for number, path in enumerate((source, unplaced)):
        rule = rules(r"match = 'fc2\.weight'; placement = 'split'; dim = 1")
        output = unickpt.convert(path, tmp_path / str(number), rules=rule)
        assert torch.load(Path(output, "zero/fc2.weight/fp32.pt"))["cat_dim"] == 1
        assert unickpt.diff(source, output).same


def test_replicas_that_differ_stop_a_conversion(rules, tmp_path):
    saved, _ = at_tp2(tmp_path / "saved", {"gain": (4,)})
    with pytest.raises(unickpt.DamagedCheckpointError, match="gain"):
        unickpt.convert(saved, tmp_path / "out", rules=rules("match = 'gain'; placement = 'replicated'"))
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ("dim = 2", "no dimension 2"),
        ("dim = 0; blocks = 3", "does not divide"),
        ("dim = 0; vocab_size = 9", "8 rows, fewer than"),
    ],
)
def test_a_rule_that_does_not_fit_its_tensor(keys, cause, rules, tmp_path):
    saved, _ = at_tp2(tmp_path / "saved", {"w": (4, 3)})
    with pytest.raises(unickpt.PlacementError, match=cause):
        unickpt.open(saved, rules=rules(f"match = 'w'; placement = 'split'; {keys}"))


def test_a_pattern_has_to_match_a_whole_name_unless_it_is_optional(rules):
    saved, rule = sample("ds0.20-zero1-bf16-dp11"), "match = 'fc1'; placement = 'first'"
    with pytest.raises(unickpt.PlacementError, match="'fc1' matches no tensor"):
        unickpt.open(saved, rules=rules(rule))
    assert not unickpt.open(saved, rules=rules(f"{rule}; optional = true")).warnings


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ('match = "\\d"', "not valid TOML.*single quotes"),
        ("[[rules]]", "Did you mean 'rule'"),
        ("placement = 'sum'", "rule 2: it needs 'match'"),
        ("match = '*.w'; placement = 'sum'", "not a regular expression"),
        ("match = 'w'; placement = 'replicate'", "Did you mean 'replicated'"),
        ("match = 'w'; placement = 'split'; dims = 0", "Did you mean 'dim'"),
        ("match = 'w'; placement = 'split'", "needs 'dim'"),
        ("match = 'w'; placement = 'split'; dim = '0'", "without quotes"),
        ("match = 'w'; placement = 'split'; dim = -1", "from 0 up"),
        ("match = 'w'; placement = 'sum'; dim = 0", "'dim' belongs with"),
        ("match = 'w'; placement = 'split'; dim = 0; blocks = [1, 0]", "from 1 up"),
        ("match = 'w'; placement = 'split'; dim = 1; vocab_size = 5", "a vocabulary needs"),
        ("match = 'w'; placement = 'split'; dim = 0; vocab_multiple = 8", "a vocabulary needs"),
    ],
)
def test_a_mistake_in_a_rules_file_is_explained(body, cause, rules):
    with pytest.raises(unickpt.PlacementError, match=f"^mine.toml: .*{cause}"):
        parse_rules(rules("match = 'a'; placement = 'first'", body).read_text(), "mine.toml")


@pytest.mark.parametrize("name", ["absent.toml", "."])
def test_a_missing_rules_file(name, tmp_path):
    with pytest.raises(unickpt.PlacementError, match="no such rules file"):
        unickpt.open(sample("ds0.20-zero1-bf16-dp11"), rules=tmp_path / name)
