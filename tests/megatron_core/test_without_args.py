"""Megatron-Bridge and verl save no `args`."""

import json
import shutil

import numpy as np
import pytest
import torch
import yaml

import unickpt
from tests.support import hub
from tests.support.core_jobs import EP, RATES, TP, assert_same_state, launch_flags
from tests.support.families import saved

TOKENS = hub.TOKENS.tolist()


def start(kind, tmp_path, **options):
    """The flags of a job that begins with a model of this family."""
    there = unickpt.convert(saved(tmp_path / "base", kind), tmp_path / "there", to="megatron-core", **options)
    return f"{launch_flags(there)} --vocab-size {hub.VOCABULARY} {RATES}"


def assert_has_state(folder, expected):
    checkpoint = unickpt.open(folder)
    assert_same_state({key: checkpoint.read(*key) for key in expected}, expected)
    assert checkpoint.optimizer_step == 2 and unickpt.verify(folder).ok


@pytest.mark.parametrize(("kind", "is_flat"), [("deepseek_v3", True), ("gpt_oss", False)])
def test_run_config_tells_the_model_and_stays_true_in_the_output(kind, is_flat, core, tmp_path):
    """Megatron-Core writes the file in Bridge's form. Bridge's providers have the settings in one table."""
    flags = start(kind, tmp_path)
    run = core(flags, steps=2, save=tmp_path / "run", tokens=TOKENS, stand_ins=True, without_args=True)
    path = tmp_path / "run/iter_0000002/run_config.yaml"
    tree = yaml.safe_load(path.read_text())
    if kind == "gpt_oss":  # they are fields of Bridge's provider, and only attributes of Megatron's own
        yarn = {"rotary_scaling_factor": 8.0, "original_max_position_embeddings": 8, "mscale": None}
        tree["model"] |= {f"yarn_{key}": value for key, value in yarn.items()}
        tree["model"]["yarn_correction_range_round_to_int"] = False
    tree["model"] |= tree["model"].pop("transformer") if is_flat else {}
    path.write_text(yaml.safe_dump(tree))
    assert "args" not in unickpt.open(tmp_path / "run").client_state
    exported = hub.load(unickpt.convert(tmp_path / "run", tmp_path / "hf", to="hf").destination)
    np.testing.assert_allclose(hub.logits(exported), run.logits, atol=2e-5)

    for name, weights_only in (("all", False), ("weights", True)):
        result = unickpt.convert(tmp_path / "run", tmp_path / name, to="megatron-core", weights_only=weights_only)
        written = yaml.safe_load((tmp_path / name / "iter_0000002/run_config.yaml").read_text())
        assert written["model"] == tree["model"] and written["checkpoint"]["save_optim"] is not weights_only
        state = torch.load(tmp_path / name / "iter_0000002/train_state.pt")
        assert state.keys() >= {"do_train", "do_valid", "do_test", "step", "floating_point_operations_so_far"}
        if not weights_only and is_flat is False:
            resumed = core(f"{flags.replace('--finetune', '')} {launch_flags(result)}", stand_ins=True)
            assert_same_state(resumed.state, run.state)
            assert resumed.progress == run.progress


def test_with_no_settings_at_all_the_base_has_to_give_them(core, tmp_path):
    run = core(start("llama", tmp_path), steps=2, save=tmp_path / "run", tokens=TOKENS, without_args=True)
    path = tmp_path / "run/iter_0000002/run_config.yaml"
    for text in ("model: !!python/object/apply:os.getcwd []", "model: [", "just: text"):
        path.write_text(text)
        with pytest.raises(unickpt.DamagedCheckpointError, match=r"run_config\.yaml"):
            unickpt.open(tmp_path / "run")
    path.unlink()
    with pytest.raises(unickpt.UsageError, match="--base"):
        unickpt.convert(tmp_path / "run", tmp_path / "hf", to="hf")
    with pytest.raises(unickpt.UnickptError, match="has .* as"):
        unickpt.convert(tmp_path / "run", tmp_path / "hf", to="hf", base=saved(tmp_path / "wide", "llama", head_dim=8))
    folder = unickpt.convert(tmp_path / "run", tmp_path / "hf", to="hf", base=tmp_path / "base").destination
    np.testing.assert_allclose(hub.logits(hub.load(folder)), run.logits[..., : hub.VOCABULARY], atol=2e-5)


@pytest.mark.parametrize(
    ("kind", "layout", "sharding"),
    [("llama", TP, "dp_reshardable"), ("glm4_moe", EP, "dp_reshardable"), ("qwen3_moe", "", "fully_reshardable")],
)
def test_verls_actor_is_one_checkpoint_with_its_optimizer(kind, layout, sharding, core, tmp_path):
    base = saved(tmp_path / "base", kind, vocab_size=128)
    there = unickpt.convert(base, tmp_path / "there", to="megatron-core", dtype="bf16")
    flags = f"{launch_flags(there)} --vocab-size 128 {RATES} --bf16"
    actor = tmp_path / "run/global_step_2/actor"
    run = core(f"{flags} {layout}", 2, steps=2, verl={"folder": str(actor), "sharding": sharding}, stand_ins=True)
    assert_has_state(actor, run.state)
    with pytest.raises(unickpt.UnsupportedCheckpointError, match="--base"):
        unickpt.convert(actor, tmp_path / "hf", to="hf")

    # By default verl has the model only as transformers' files.
    unickpt.convert(actor, tmp_path / "hf", to="hf", base=base, dtype="bf16")
    shutil.rmtree(actor / "model/dist_ckpt")
    shutil.copytree(tmp_path / "hf", actor / "model/huggingface")
    assert_has_state(tmp_path / "run", run.state)
    assert unickpt.diff(tmp_path / "hf", unickpt.convert(actor, tmp_path / "again", to="hf", dtype="bf16")).same
    assert json.loads((tmp_path / "again/config.json").read_text())["model_type"] == kind
    moved = unickpt.convert(actor, tmp_path / "moved", to="megatron-core")
    assert unickpt.diff(tmp_path / "hf", unickpt.convert(moved, tmp_path / "third", to="hf", dtype="bf16")).same
    resumed = core(flags.partition(" --load")[0] + f" --vocab-size 128 {RATES} --bf16", load=str(actor), stand_ins=True)
    assert_same_state(resumed.state, run.state)

    shutil.rmtree(actor / "optimizer")
    with pytest.raises(unickpt.DamagedCheckpointError, match="optimizer: is missing"):
        unickpt.open(actor)
