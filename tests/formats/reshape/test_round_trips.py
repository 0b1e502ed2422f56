"""A to B to A, over random layouts."""

import random

import pytest

import unickpt
from tests.support.paths import cases, sample
from tools import synthetic

MEGATRON = sample("megatron-gpt-bf16-tp2pp2dp2")


def assert_round_trip(source, there, back, tmp_path, rules=None):
    middle = unickpt.reshape(source, tmp_path / "b" / "step", rules=rules, **there)
    end = unickpt.reshape(middle, tmp_path / "a" / "step", rules=rules, **back)
    assert unickpt.open(end, rules=rules).layout == unickpt.open(source, rules=rules).layout
    for path in (middle, end):
        assert unickpt.diff(source, path, rules=rules).differences == []
    assert unickpt.verify(middle, rules=rules).problems == []
    return end


@pytest.mark.parametrize("seed", range(25))
def test_random_models_and_layouts(seed, tmp_path):
    draw = random.Random(seed)
    tp, shapes = draw.choice([1, 2, 3]), {}
    for at in range(draw.randint(1, 7)):
        kind, size = draw.choice(["column", "row", "gated", "norm"]), draw.randint(1, 9)
        cut = 12 // tp * draw.randint(1, 2)
        shapes[f"{kind}{at}"] = {"column": (cut, size), "row": (size, cut), "gated": (2 * cut,), "norm": (size,)}[kind]
    rules = tmp_path / "rules.toml"
    text = (
        "rule = [{match='column.', placement='split', dim=0}, {match='row.', placement='split', dim=1}, "
        "{match='gated.', placement='split', dim=0, blocks=2}, {match='norm.', placement='replicated'}]"
    )
    rules.write_text(text.replace("}", ", optional=true}"))
    back = {"dp": draw.randint(1, 12), "tp": tp, "zero_stage": draw.choice([1, 3])}
    values = synthetic.random_values(shapes, lambda name: name.startswith("norm"))
    source = synthetic.write(tmp_path / "source", shapes, values, back["dp"], tp, back["zero_stage"])
    options = {"stage": draw.randint(1, 3), "sub_group_size": draw.randint(1, 60)}
    options |= {key: draw.random() < 0.5 for key in ("round_robin_gradients", "parameter_alignment")}
    config = {"bf16": {"enabled": True}, "zero_optimization": options}
    there = {"dp": draw.randint(1, 13), "tp": draw.choice([1, 2, 3, 4, 6]), "ds_config": config}
    end = assert_round_trip(source, there, back | {"ds_config": {"bf16": {"enabled": True}}}, tmp_path, rules)
    assert unickpt.open(end, rules=rules).param_groups[0]["params"] == list(shapes)


@pytest.mark.parametrize("seed", range(3))
def test_megatron_round_trip(seed, tmp_path):
    draw = random.Random(seed)
    there = {"tp": draw.choice([1, 4]), "pp": draw.choice([1, 4]), "dp": draw.randint(1, 3)}
    assert_round_trip(MEGATRON, there, {"tp": 2, "pp": 2, "dp": 2}, tmp_path)


@pytest.mark.parametrize(
    "case", [case for case in cases("ds0.", "megatron-") if "zero0" not in case.name], ids=lambda case: case.name
)
def test_real_checkpoints(case, tmp_path):
    layout = unickpt.open(case / "ckpt").layout
    there = {"dp": 5, "tp": 1, "ep": 1} | (
        {} if "pp" in case.name or "moe" in case.name else {"zero_stage": 1 + layout.zero_stage % 3}
    )
    back = {"dp": layout.dp, "tp": layout.tp, "ep": layout.ep, "zero_stage": layout.zero_stage}
    if "uneven" in case.name:
        there["tp"] = layout.tp
    if "elastic" in case.name:
        there["zero_stage"] = layout.zero_stage
    assert_round_trip(case / "ckpt", there, back, tmp_path)
