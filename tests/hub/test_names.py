"""What the class ignores, the base's own layout, diffusers, and life without transformers."""

import os

import diffusers
import pytest
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import load_file, save_file

import unickpt
from tests.hub import tiny
from tests.support import back_ends, hub
from tools.ranks import deepspeed, launch, torch
from unickpt.models import class_probe


def build(model_type, seed=1):
    return tiny.build(*tiny.configure(model_type), seed)


def edit_weights(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors", {"format": "pt"})


def export(model, folder, base):
    (folder / "run").mkdir()
    torch.save(model.state_dict(), folder / "run/model.pt")
    return unickpt.convert(folder / "run", folder / "out", to="hf", base=base)


def test_only_what_the_class_declares_is_left_out_and_an_export_carries_it(tmp_path):
    build("qwen3_next").save_pretrained(base := tmp_path / "base")
    edit_weights(base, lambda tensors: tensors | {"mtp.fc.weight": torch.ones(4, 8)})
    unickpt.load(model := build("qwen3_next", 2), base)
    assert "(mtp.fc.weight) are carried. They were not trained" in str(export(model, tmp_path, base).notes)
    torch.testing.assert_close(*(load_file(each / "model.safetensors") for each in (tmp_path / "out", base)))
    unickpt.convert(base, tmp_path / "again", to="hf")
    assert "mtp.fc.weight" in load_file(tmp_path / "again/model.safetensors")
    edit_weights(base, lambda tensors: tensors | {"model.stranger.weight": torch.ones(4)})
    with pytest.raises(unickpt.ModelMismatchError, match="model.stranger.weight"):
        unickpt.load(model, base)


def test_the_layers_that_a_run_has_dropped_are_not_carried(tmp_path):
    base, run = hub.saved(tmp_path / "base", "olmo", num_hidden_layers=3), hub.saved(tmp_path / "run", "olmo")
    unickpt.convert(run, tmp_path / "out", to="hf", base=base)
    assert load_file(tmp_path / "out/model.safetensors").keys() == load_file(run / "model.safetensors").keys()


@pytest.mark.parametrize("model_type", ["qwen2_moe", "bert"])
def test_an_export_has_the_layout_of_its_base(model_type, tmp_path):
    build(model_type).save_pretrained(base := tmp_path / "base", save_original_format=False)
    edit_weights(base, lambda old: {name.replace("LayerNorm.weight", "LayerNorm.gamma"): old[name] for name in old})
    export(model := build(model_type, 2), tmp_path, base)
    assert load_file(tmp_path / "out/model.safetensors").keys() == load_file(base / "model.safetensors").keys()
    torch.testing.assert_close(type(model).from_pretrained(tmp_path / "out").state_dict(), model.state_dict())


def test_an_optimizer_of_experts_that_were_apart_goes_into_their_stacks(tmp_path):
    """As transformers 4 had them."""
    (model := build("qwen2_moe")).save_pretrained(tmp_path / "hub")
    old = load_file(tmp_path / "hub/model.safetensors")
    states = {
        name: {"step": torch.tensor(2.0), "exp_avg": each * 2, "exp_avg_sq": each**2} for name, each in old.items()
    }
    groups = [torch.optim.AdamW(model.parameters()).state_dict()["param_groups"][0] | {"params": list(old)}]
    dcp.save({"model": old, "optim": {"state": states, "param_groups": groups}}, checkpoint_id=tmp_path / "run")
    optimizer = torch.optim.AdamW((fresh := build("qwen2_moe", 2)).parameters())
    unickpt.load(fresh, tmp_path / "run", optimizer=optimizer)
    for own, expected in zip(fresh.parameters(), model.parameters(), strict=True):
        assert own.equal(expected) and optimizer.state[own]["exp_avg"].equal(expected * 2)


def test_without_transformers_the_refusal_names_the_extra_and_a_family_still_exports(tmp_path, monkeypatch):
    monkeypatch.setattr(class_probe, "find_spec", lambda name: None)
    for kind in ("mixtral", "olmoe"):
        (folder := tmp_path / kind).mkdir()
        base = hub.saved(folder / "base", kind)
        if kind == "mixtral":
            hub.assert_computes(export(model := hub.build(kind), folder, base).destination, hub.logits(model))
            continue
        with pytest.raises(unickpt.UnsupportedCheckpointError, match=r"unickpt\[transformers\]"):
            export(hub.build(kind), folder, base)


def test_a_sentence_transformer_keeps_its_pooling(tmp_path):
    build("bert").bert.save_pretrained(run := tmp_path / "run")
    (run / "1_Pooling").mkdir()
    own = {"modules.json": "[]", "1_Pooling/config.json": '{"pooling_mode_cls_token": true}'}
    for name, text in own.items():
        (run / name).write_text(text)
    transformers.AutoModel.from_pretrained(run).save_pretrained(run)
    for force in (False, True):
        unickpt.convert(run, tmp_path / "out", to="hf", force=force)
    assert {name: (tmp_path / "out" / name).read_text() for name in own} == own


def train(model_type, back_end, world, output, resume=None):
    """Its weights at the end, which are those of its first save: the highest loss counts as the best."""

    def work():
        unickpt.install()
        settings = {
            "max_steps": 4,
            "save_steps": 2,
            "eval_steps": 2,
            "eval_strategy": "steps",
            "greater_is_better": True,
        }
        settings |= {
            "use_cpu": True,
            "ddp_backend": "gloo",
            "optim": "adamw_torch",
            "report_to": [],
            "disable_tqdm": True,
        }
        settings |= {"ddp_find_unused_parameters": True, "learning_rate": 1e-3, "adam_epsilon": 1e-4}
        settings |= back_ends.settings(back_end) | {"per_device_train_batch_size": 1, "load_best_model_at_end": True}
        kind, config = tiny.configure(model_type)
        config.dropout_rate = config.decoder_start_token_id = 0
        torch.manual_seed(0)
        image = [{"pixel_values": torch.randn(3, 32, 32), "labels": 1}] * 8
        data = image if model_type == "vit" else [dict.fromkeys(("input_ids", "labels"), torch.arange(5, 13))] * 8
        model, arguments = (
            tiny.build(kind, config, 1 + bool(resume)),
            transformers.TrainingArguments(output, **settings),
        )
        trainer = transformers.Trainer(model, arguments, train_dataset=data, eval_dataset=data[:2])
        trainer.train(resume_from_checkpoint=resume and str(resume))
        with deepspeed.zero.GatheredParameters(list(model.parameters())), torch.no_grad():
            return {name: getattr(each, "full_tensor", each.clone)().numpy() for name, each in model.named_parameters()}

    build(model_type)
    return {name: torch.tensor(each) for name, each in launch(world, work, join=False)[0].items()}


@pytest.mark.parametrize(
    ("model_type", "old", "new"),
    [
        ("qwen3_5_moe", "ddp", "zero2"),
        ("gemma3", "ddp", "sharded"),
        ("gemma3", "sharded", "ddp"),
        ("gemma3", "ddp", "zero3"),
        ("vit", "ddp", "zero2"),
        ("t5", "zero2", "ddp"),
    ],
)
def test_the_trainer_resumes_and_ends_with_its_best_model(model_type, old, new, tmp_path):
    def export_step(run, step):
        result = unickpt.convert(tmp_path / f"{run}/checkpoint-{step}", tmp_path / f"{run}{step}", to="hf", base=base)
        return dict(tiny.find_class(model_type).from_pretrained(result.destination).named_parameters())

    build(model_type).save_pretrained(base := tmp_path / "base")
    best = train(model_type, old, 2, tmp_path / "old")
    torch.testing.assert_close(best, export_step("old", 2), rtol=0, atol=0)
    torch.testing.assert_close(
        train(model_type, new, 2 if new == "zero3" else 1, tmp_path / "new", tmp_path / "old/checkpoint-2"),
        best,
        rtol=0,
        atol=0,
    )
    torch.testing.assert_close(export_step("new", 4), export_step("old", 4), rtol=0, atol=1e-5)


@pytest.mark.parametrize("shard_size", ["5GB", "20KB"])
def test_a_diffusers_model_exports_to_a_folder_that_it_loads(shard_size, tmp_path):
    def build_unet(channels=8):
        blocks = {"down_block_types": ("DownBlock2D", "AttnDownBlock2D"), "up_block_types": ("UpBlock2D",) * 2}
        return diffusers.UNet2DModel(8, 1, 1, block_out_channels=(8, channels), norm_num_groups=2, **blocks)

    build_unet().save_pretrained(base := tmp_path / "unet")
    dcp.save({"model": (model := build_unet()).state_dict()}, checkpoint_id=tmp_path / "run")
    for force in (False, True):
        unickpt.convert(tmp_path / "run", tmp_path / "out", to="hf", base=base, max_shard_size=shard_size, force=force)
    torch.testing.assert_close(diffusers.UNet2DModel.from_pretrained(tmp_path / "out").state_dict(), model.state_dict())
    build_unet(16).save_pretrained(base)
    with pytest.raises(unickpt.ModelMismatchError, match="is not the model in"):
        unickpt.convert(tmp_path / "run", tmp_path / "other", to="hf", base=base)
    assert "other" not in os.listdir(tmp_path)
