"""A TP2 save of GPT-NeoX's, with no rules."""

import json

import numpy as np
import pytest
import yaml
from safetensors.torch import load_file

import unickpt
from tests.support import hub
from tests.support.paths import DATA
from tools.ranks import launch

SAVED, LIVE = DATA / "neox/ckpt", load_file(DATA / "neox/logits.safetensors")
CONFIG = "global_step3/configs/tiny.yml"


def assert_has_live_logits(model):
    np.testing.assert_allclose(hub.logits(model, LIVE["input_ids"]), LIVE["logits"], atol=2e-6, rtol=0)


def edited(copy, **changes):
    path = copy(SAVED) / CONFIG
    path.write_text(yaml.safe_dump(json.loads(path.read_text()) | changes))
    return path.parents[2]


@pytest.mark.parametrize("by", [None, "universal", "dcp", "tp1", "pp2"])
def test_an_export_has_the_live_logits(tmp_path, by):
    if by in ("universal", "dcp"):
        source = unickpt.convert(SAVED, tmp_path / "by", to=by)
    else:
        source = unickpt.reshape(SAVED, tmp_path / "by/step", **{by[:2]: int(by[2])}) if by else SAVED
    unickpt.convert(source, tmp_path / "hf", to="hf")
    assert_has_live_logits(hub.load(tmp_path / "hf"))


def test_a_reshape_has_the_new_args_and_the_runs_files(tmp_path):
    for _ in range(2):
        result = unickpt.reshape(SAVED, tmp_path / "global_step3", tp=1, padded_vocab_size=56, force=True)
    args = unickpt.open(SAVED).client_state["args"] | {"model_parallel_size": 1, "padded_vocab_size": 56}
    assert unickpt.open(result).client_state["args"] == args
    assert (tmp_path / CONFIG).read_text() == (SAVED / CONFIG).read_text()


def test_a_transformers_job_continues_with_its_moments_and_at_its_step(tmp_path):
    unickpt.convert(SAVED, tmp_path / "hf", to="hf")

    def work():
        model = hub.randomised(hub.load(tmp_path / "hf"))
        unickpt.load(engine := hub.engine(model, 1), SAVED)
        assert_has_live_logits(model)
        weight = model.gpt_neox.layers[1].mlp.dense_4h_to_h.weight
        return hub.deepspeed.utils.safe_get_full_optimizer_state(
            weight, "exp_avg"
        ).numpy(), engine.lr_scheduler.last_epoch

    np.testing.assert_equal(launch(2, work)[0], (unickpt.open(SAVED).read("3.mlp.linear2.weight", "exp_avg"), 3))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"pos-emb": "alibi"}, "pos_emb is 'alibi'"),
        ({"gpt_j_tied": True}, "gpt_j_tied is True"),
        ({"attention_config": [[["global", "local"], 1]]}, "attention_config has 'local'"),
    ],
)
def test_what_the_class_does_not_compute_is_refused(copy, tmp_path, changes, cause):
    source = edited(copy, **changes)
    (source / CONFIG).write_text(
        (source / CONFIG).read_text().replace("pos_emb: rotary", "" if "pos-emb" in changes else "pos_emb: rotary")
    )
    with pytest.raises(unickpt.UnsupportedCheckpointError, match=cause):
        unickpt.convert(source, tmp_path / "hf", to="hf")


def test_a_base_with_other_rotary_settings_is_refused(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gpt_neox", "rotary_pct": 0.25}))
    with pytest.raises(unickpt.ModelMismatchError, match="partial_rotary_factor is 0.25, and the run's 0.5"):
        unickpt.convert(SAVED, tmp_path / "hf", to="hf", base=tmp_path)


@pytest.mark.parametrize("text", [None, "pos_emb: [rotary"])
def test_without_its_files_nothing_says_whether_biases_add_up(copy, text):
    source = copy(SAVED)
    (source / CONFIG).write_text(text) if text else (source / CONFIG).unlink()
    with pytest.raises(unickpt.PlacementError, match="attention.dense.bias"):
        unickpt.open(source)


def test_a_configuration_that_cannot_be_read_is_named_as_the_cause(copy, tmp_path):
    (path := copy(SAVED) / CONFIG).write_text("```")
    with pytest.raises(unickpt.PlacementError, match=r"tiny\.yml: is not a configuration"):
        unickpt.convert(path.parents[2], tmp_path / "model", to="hf")
