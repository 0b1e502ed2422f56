"""Every model type of the installed transformers, in and out. UNICKPT_MODEL_TYPES=all runs more than a seeded part."""

import json
import os
from random import Random

import pytest
import torch
import transformers
from safetensors.torch import load_file

import unickpt
from tests.hub import tiny

ALL = sorted(transformers.CONFIG_MAPPING.keys())
# One for each kind of operation in transformers' rules.
CHOSEN = "gemma3 granitemoe qwen3_5_moe qwen3_vl_moe ernie4_5_vl_moe kimi_k25 nomic_bert t5 vit whisper".split()
WANTED = os.environ.get("UNICKPT_MODEL_TYPES", "")
TYPES = ALL if WANTED == "all" else WANTED.split() or sorted({*Random(0).sample(ALL, 30), *set(CHOSEN) & set(ALL)})


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


def make_optimizer(model):
    """With the Trainer's two groups."""
    trained = [each for each in model.parameters() if each.requires_grad]
    groups = [{"params": [each for each in trained if (each.dim() > 1) == is_matrix]} for is_matrix in (True, False)]
    return torch.optim.AdamW([groups[0], groups[1] | {"weight_decay": 0}], lr=0.01)


def take_step(optimizer, seed):
    torch.manual_seed(seed)
    for parameter in (each for group in optimizer.param_groups for each in group["params"]):
        parameter.grad = torch.randn_like(parameter)
    optimizer.step()


def load_own_folder(kind, config, model, folder):
    unickpt.load(fresh := tiny.build(kind, config, seed=2), folder / "hub")
    assert_same(fresh.state_dict(), model.state_dict())


def export(kind, config, model, folder):
    (folder / "run").mkdir()
    torch.save(model.state_dict(), folder / "run/model.pt")
    (folder / "run/config.json").write_bytes((folder / "hub/config.json").read_bytes())
    unickpt.convert(folder / "run", folder / "out", to="hf")
    assert_same(*(load_file(folder / side / "model.safetensors") for side in ("out", "hub")))
    ours, theirs = (kind.from_pretrained(folder / side, dtype=torch.float32) for side in ("out", "hub"))
    assert_same(ours.state_dict(), theirs.state_dict())
    for parameter in (*ours.parameters(), *theirs.parameters()):
        parameter.data = parameter.data.clone()  # kernels add in another order where a mapped file is not aligned
    assert_same(tiny.compute_outputs(ours), tiny.compute_outputs(theirs))


def resume(kind, config, model, folder):
    take_step(optimizer := make_optimizer(model), seed=1)
    model.save_pretrained(saved := folder / "checkpoint-1")
    torch.save(optimizer.state_dict(), saved / "optimizer.pt")
    (saved / "trainer_state.json").write_text(json.dumps({"global_step": 1}))
    unickpt.load(fresh := tiny.build(kind, config, seed=2), saved, optimizer=(own := make_optimizer(fresh)))
    for each in (optimizer, own):
        take_step(each, seed=2)
    assert_same(fresh.state_dict(), model.state_dict())


def save_and_reload(kind, config, folder):
    """Skips the test unless transformers can do that itself."""
    try:
        (model := tiny.build(kind, config, seed=1)).save_pretrained(folder / "hub")
        assert_same(kind.from_pretrained(folder / "hub", dtype=torch.float32).state_dict(), model.state_dict())
    except Exception as error:
        pytest.skip(f"transformers does not get its own save back ({type(error).__name__})")
    return model


@pytest.mark.parametrize("model_type", TYPES)
def test_a_model_loads_resumes_and_exports_as_transformers_has_it(model_type, tmp_path, record_property, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    record_property("model type", model_type)
    record_property("outcome", "have no model class of their own")
    if not tiny.find_class(model_type):
        pytest.skip("it is only a part of another's configuration")
    record_property("outcome", "do not build tiny")
    kind, config = tiny.configure(model_type) or pytest.skip("it does not build tiny")
    record_property("outcome", "do not survive transformers' own save and load")
    model = save_and_reload(kind, config, tmp_path)
    record_property("outcome", "wrong")
    for step in (load_own_folder, export, resume):
        try:
            step(kind, config, model, tmp_path)
        except unickpt.UnickptError:
            record_property("outcome", f"refused in {step.__name__}")
            raise
    record_property("outcome", "right, by weights" + " and outputs" * (tiny.compute_outputs(model) is not None))
