"""`--to hf` and `--to peft` of runs that were transformers models already. The oracle is the live model."""

import json
import os
from collections import OrderedDict

import peft
import pytest
from safetensors.torch import load_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForSequenceClassification, Trainer, TrainingArguments

import unickpt
from tests.support import hub, jobs
from tests.support.fsdp import allow_fsdp_on_cpu
from tests.support.jobs import Job
from tools.ranks import launch, torch

ROWS = [{"input_ids": row, "labels": row} for row in hub.TOKENS.repeat(8, 1)]


def train(folder, how, build):
    """Two steps of a real Trainer on two ranks. Returns the checkpoint, and the logits at the save."""

    def work():
        os.environ["ACCELERATE_USE_CPU"] = "false"
        if how.startswith("zero"):
            zero = {"stage": int(how[-1]), "reduce_bucket_size": 1e5, "allgather_bucket_size": 1e5}
            settings = {"deepspeed": {"train_micro_batch_size_per_gpu": "auto", "zero_optimization": zero}}
        else:
            allow_fsdp_on_cpu()
            settings = {"fsdp": True, "fsdp_config": {"version": 2, "state_dict_type": f"{how}_STATE_DICT"}}
        model = build()
        settings |= {"use_cpu": True, "ddp_backend": "gloo", "optim": "adamw_torch", "learning_rate": 0.02}
        trainer = Trainer(model, TrainingArguments(folder, max_steps=2, save_steps=2, **settings), train_dataset=ROWS)
        trainer.train()
        return hub.logits(trainer.model).numpy()

    build()
    return folder / "checkpoint-2", torch.from_numpy(launch(2, work, join=False)[0])


def with_lora(base, **settings):
    torch.manual_seed(1)
    model = peft.get_peft_model(hub.load(base), peft.LoraConfig(**{"r": 3, "lora_alpha": 7} | settings))
    return hub.randomised(model)


def assert_adapter_computes(base, folder, expected):
    found = hub.logits(peft.PeftModel.from_pretrained(hub.load(base), folder))
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("kind", ["mixtral", "qwen3_moe", "qwen2_moe", "deepseek_v3", "gpt_neox", "gpt2", "qwen2"])
def test_the_names_are_those_that_save_pretrained_writes(kind, tmp_path):
    model = hub.build(kind)
    model.save_pretrained(tmp_path / "theirs")
    torch.save(model.state_dict(), tmp_path / "model.pt")
    unickpt.convert(tmp_path / "model.pt", tmp_path / "ours", to="hf", base=tmp_path / "theirs")
    ours, theirs = (load_file(tmp_path / side / "model.safetensors") for side in ("ours", "theirs"))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    assert unickpt.diff(tmp_path / "model.pt", tmp_path / "theirs", weights_only=True).differences == []


@pytest.mark.parametrize(("kind", "how"), [("mixtral", "zero3"), ("qwen2_moe", "SHARDED"), ("gpt2", "FULL")])
def test_a_trainers_run(kind, how, tmp_path):
    base = hub.saved(tmp_path / "base", kind)
    checkpoint, expected = train(tmp_path / "run", how, lambda: hub.build(kind))
    unickpt.convert(checkpoint, tmp_path / "hf", to="hf", base=base if how == "SHARDED" else None)
    hub.assert_computes(tmp_path / "hf", expected, 1e-5)
    assert load_file(tmp_path / "hf/model.safetensors").keys() == load_file(base / "model.safetensors").keys()


def test_verls_files(tmp_path):
    def work():
        model = fully_shard(hub.build("qwen3_moe"), mesh=init_device_mesh("cpu", (2,)))
        torch.save(model.state_dict(), tmp_path / f"actor/model_world_size_2_rank_{torch.distributed.get_rank()}.pt")

    (model := hub.build("qwen3_moe")).config.save_pretrained(tmp_path / "actor/huggingface")
    launch(2, work)
    unickpt.convert(tmp_path / "actor", tmp_path / "hf", to="hf")
    hub.assert_computes(tmp_path / "hf", hub.logits(model), 0)
    assert "model.layers.1.mlp.experts.2.up_proj.weight" in load_file(tmp_path / "hf/model.safetensors")


def test_autoeps_experts(original, tmp_path):
    run, base = original(Job("mixtral", dp=4, ep=2, stage=2)), tmp_path / "base"
    jobs.models.mixtral().save_pretrained(base)
    unickpt.convert(run.folder, tmp_path / "hf", to="hf", base=base)
    found = hub.load(tmp_path / "hf").model.layers[0].mlp.experts.gate_up_proj.detach()
    gate, up = (run.before.tensors[f"model.layers.0.mlp.experts.{name}", "fp32"] for name in ("w1", "w3"))
    assert found.equal(torch.cat([torch.from_numpy(gate), torch.from_numpy(up)], dim=1))


@pytest.mark.parametrize(
    ("kind", "changes", "cause"),
    [
        ("llama", {"intermediate_size": 40}, "gate_proj.weight as"),
        ("llama", {"num_hidden_layers": 3}, "lacks model.layers.2"),
        ("llama", {"vocab_size": 99}, "vocab_size is 99"),
        ("olmo", {"hidden_size": 16}, "hidden_size is 16"),
        ("olmo", {"num_key_value_heads": 2}, "rows of k_proj"),
        ("olmo", {"num_hidden_layers": 1}, "num_hidden_layers is 1"),
        ("minimax", {"num_local_experts": 4}, "num_local_experts is 4"),
    ],
)
def test_a_base_that_contradicts_the_tensors_is_refused(kind, changes, cause, tmp_path):
    (tmp_path / "run").mkdir()
    torch.save(hub.build(kind).state_dict(), source := tmp_path / "run/model.pt")
    with pytest.raises(unickpt.UsageError, match="lacks a config.json.*--base"):
        unickpt.convert(source, tmp_path / "hf", to="hf")
    with pytest.raises(unickpt.ModelMismatchError, match=cause):
        unickpt.convert(source, tmp_path / "hf", to="hf", base=hub.saved(tmp_path / "base", kind, **changes))


def test_frozen_parameters_that_were_not_saved_come_from_the_base(tmp_path):
    base = hub.saved(tmp_path / "base", "llama", tie_word_embeddings=True)

    def work():
        model = hub.load(base)
        model.model.layers[0].self_attn.k_proj.requires_grad_(False)
        engine = hub.engine(model, stage=3)
        hub.train(engine)
        engine.save_checkpoint(tmp_path / "run", exclude_frozen_parameters=True)
        return hub.logits(engine).numpy()

    expected = torch.from_numpy(launch(2, work)[0])
    hub.assert_computes(unickpt.convert(tmp_path / "run", tmp_path / "hf", to="hf", base=base).destination, expected)
    (base / "model.safetensors").unlink()
    with pytest.raises(unickpt.UnickptError, match="layers.0.self_attn.k_proj"):
        unickpt.convert(tmp_path / "run", tmp_path / "other", to="hf", base=base)


@pytest.mark.parametrize("how", ["zero2", "zero3", "SHARDED", "FULL"])
def test_a_lora_run(how, tmp_path):
    base = hub.saved(tmp_path / "base", "llama", tie_word_embeddings=how.startswith("zero"))
    settings = {"target_modules": ["q_proj", "down_proj"], "modules_to_save": ["lm_head", "input_layernorm"]}
    checkpoint, expected = train(tmp_path / "run", how, lambda: with_lora(base, **settings))
    (checkpoint / "adapter_model.safetensors").unlink(missing_ok=True)
    if not (checkpoint / "adapter_config.json").exists():  # the Trainer writes none for sharded FSDP
        with pytest.raises(unickpt.UsageError, match="no adapter_config.json"):
            unickpt.convert(checkpoint, tmp_path / "adapter", to="peft")
        with_lora(base, **settings).peft_config["default"].save_pretrained(checkpoint)
    unickpt.convert(checkpoint, tmp_path / "adapter", to="peft")
    assert_adapter_computes(base, tmp_path / "adapter", expected)
    with_lora(base, **settings).save_pretrained(tmp_path / "theirs")
    keys = (load_file(tmp_path / side / "adapter_model.safetensors").keys() for side in ("adapter", "theirs"))
    assert next(keys) == next(keys)
    unickpt.convert(checkpoint, tmp_path / "hf", to="hf", base=base)
    hub.assert_computes(tmp_path / "hf", expected)
    with pytest.raises(unickpt.UsageError, match="frozen weights.*--base"):
        unickpt.convert(checkpoint, tmp_path / "other", to="hf")


TIED = {"tie_word_embeddings": True}
MERGES = [
    ("llama", {}, {"target_modules": "all-linear", "use_rslora": True}),
    ("llama", {}, {"target_modules": ["q_proj", "o_proj"], "rank_pattern": {"1.self_attn.o_proj": 5}}),
    ("llama", {}, {"target_modules": ["q_proj", "v_proj"], "alpha_pattern": {"^model.layers.0.*": 30, "v_proj": 1}}),
    ("llama", {"attention_bias": True, "mlp_bias": True}, {"target_modules": ["q_proj"], "bias": "all"}),
    ("llama", TIED, {"target_modules": ["embed_tokens", "k_proj"]}),
    ("llama", TIED, {"target_modules": ["lm_head"]}),
    ("llama", TIED, {"target_modules": ["k_proj"], "modules_to_save": ["embed_tokens"]}),
    ("llama", TIED, {"target_modules": ["k_proj"], "modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    ("qwen2", TIED, {"target_modules": ["q_proj"]}),
    ("gpt2", {}, {"target_modules": ["c_attn", "c_proj"], "bias": "lora_only"}),
    ("gpt2", {"tie_word_embeddings": False}, {"target_modules": ["c_proj", "lm_head"]}),
    ("gpt_neox", {}, {"target_modules": ["dense", "lm_head"]}),
    ("mixtral", {}, {"target_modules": ["q_proj"]}),
    ("openai-gpt", {"tie_word_embeddings": False}, {"target_modules": ["c_proj", "lm_head"]}),
]


@pytest.mark.parametrize("saved_as", ["state dict", "adapter"])
@pytest.mark.parametrize(("kind", "changes", "settings"), MERGES, ids=str)
def test_a_merged_adapter_gives_the_live_logits(kind, changes, settings, saved_as, tmp_path):
    model = with_lora(base := hub.saved(tmp_path / "base", kind, **changes), **settings)
    model.save_pretrained(source := tmp_path / "run")
    if saved_as == "state dict":
        (source / "adapter_model.safetensors").unlink()
        torch.save(model.state_dict(), source / "model.pt")
    unickpt.convert(source, tmp_path / "hf", to="hf", base=base)
    hub.assert_computes(tmp_path / "hf", hub.logits(model))
    unickpt.convert(source, tmp_path / "adapter", to="peft")
    assert_adapter_computes(base, tmp_path / "adapter", hub.logits(model))


def test_tokens_that_a_lora_run_added(tmp_path):
    model = hub.load(base := hub.saved(tmp_path / "base", "llama"))
    model.resize_token_embeddings(104)
    model = hub.randomised(peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"])))
    model.save_pretrained(tmp_path / "run")
    torch.save({n: p for n, p in model.named_parameters() if p.requires_grad}, tmp_path / "run/model.pt")
    unickpt.convert(tmp_path / "run", tmp_path / "hf", to="hf", base=base)
    hub.assert_computes(tmp_path / "hf", hub.logits(model))


@pytest.mark.parametrize(
    ("kind", "settings", "cause"),
    [
        ("llama", {"lora_bias": True}, "lora_bias"),
        ("llama", {"init_lora_weights": "pissa"}, "pissa"),
        ("llama", {"trainable_token_indices": [3]}, "trainable_token_indices"),
    ],
)
def test_what_cannot_be_merged_is_refused_by_name_and_still_exported(kind, settings, cause, tmp_path):
    model = with_lora(base := hub.saved(tmp_path / "base", kind), target_modules=["q_proj"], **settings)
    model.peft_config["default"].save_pretrained(tmp_path / "run")
    torch.save({n: p for n, p in model.named_parameters() if p.requires_grad}, tmp_path / "run/model.pt")
    with pytest.raises(unickpt.UnsupportedCheckpointError, match=cause):
        unickpt.convert(tmp_path / "run", tmp_path / "hf", to="hf", base=base)
    unickpt.convert(tmp_path / "run", tmp_path / "adapter", to="peft")
    assert_adapter_computes(base, tmp_path / "adapter", hub.logits(model))


def test_an_adapter_is_held_against_its_configuration_and_its_base(tmp_path):
    base = hub.saved(tmp_path / "base", "llama")
    with_lora(base, target_modules=["up_proj"]).save_pretrained(run := tmp_path / "run")
    with pytest.raises(unickpt.ModelMismatchError, match="not trained on this base"):
        unickpt.convert(
            run, tmp_path / "hf", to="hf", base=hub.saved(tmp_path / "other", "llama", intermediate_size=40)
        )
    with pytest.raises(unickpt.ModelMismatchError, match="every layer, but has nothing for model.layers.2"):
        unickpt.convert(run, tmp_path / "hf", to="hf", base=hub.saved(tmp_path / "deep", "llama", num_hidden_layers=3))
    with pytest.raises(unickpt.UnsupportedCheckpointError, match="Merge it first"):
        unickpt.reshape(run, tmp_path / "new/step", names="megatron", base=base)
    with pytest.raises(unickpt.UsageError, match="no LoRA tensors"):
        unickpt.convert(base, tmp_path / "adapter", to="peft")
    hub.edit_config(run, "adapter_config.json", r=4)
    with pytest.raises(unickpt.ModelMismatchError, match="the rank 4"):
        unickpt.convert(run, tmp_path / "adapter", to="peft")


def test_a_merge_is_in_fp32_and_spans_many_blocks(tmp_path):
    sizes = {"hidden_size": 512, "intermediate_size": 2100, "num_hidden_layers": 1}
    hub.build("llama", **sizes).bfloat16().save_pretrained(base := tmp_path / "base")
    model = with_lora(base, target_modules=["up_proj", "down_proj"])
    model.save_pretrained(tmp_path / "run")
    unickpt.convert(tmp_path / "run", tmp_path / "hf", to="hf", base=base)
    torch.testing.assert_close(load_file(tmp_path / "hf/model.safetensors"), model.merge_and_unload().state_dict())


def test_what_a_run_trained_and_did_not_save_is_never_taken_from_the_base(tmp_path):
    def build():
        model = with_lora(base, target_modules=["q_proj"])
        model.base_model.model.model.norm.requires_grad_(True)
        return model

    base = hub.saved(tmp_path / "base", "llama")
    checkpoint, _ = train(tmp_path / "run", "SHARDED", build)
    build().peft_config["default"].save_pretrained(checkpoint)
    for to in ("hf", "peft"):
        with pytest.raises(unickpt.UnsupportedCheckpointError, match="trained base_model.model.model.norm.weight"):
            unickpt.convert(checkpoint, tmp_path / to, to=to, base=base)


def test_an_adapter_keeps_the_resized_embeddings_that_were_saved_with_it(tmp_path):
    model = hub.load(base := hub.saved(tmp_path / "base", "llama"))
    model.resize_token_embeddings(104)
    model = hub.randomised(peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"])))
    model.peft_config["default"].save_pretrained(run := tmp_path / "run")
    torch.save(peft.get_peft_model_state_dict(model, save_embedding_layers=True), run / "model.pt")
    unickpt.convert(run, tmp_path / "adapter", to="peft")
    (resized := hub.load(base)).resize_token_embeddings(104)
    assert hub.logits(peft.PeftModel.from_pretrained(resized, tmp_path / "adapter")).equal(hub.logits(model))

    torch.save({n: p for n, p in model.named_parameters() if p.requires_grad}, run / "model.pt")
    (run / "tokenizer.json").write_text(json.dumps({"added_tokens": [{"id": 103}], "normalizer": None}))
    with pytest.raises(unickpt.ModelMismatchError, match="104 tokens.*101 rows.*--no-strict"):
        unickpt.convert(run, tmp_path / "hf", to="hf", base=base)


def test_a_second_adapter_is_named_and_never_lends_its_configuration(tmp_path):
    model = with_lora(hub.saved(tmp_path / "base", "llama"), target_modules=["q_proj"])
    model.add_adapter("dpo", peft.LoraConfig(r=3, lora_alpha=1, target_modules=["q_proj"]))
    model.set_adapter("dpo")
    model.save_pretrained(run := tmp_path / "run")
    torch.save({n: p for n, p in model.named_parameters() if p.requires_grad}, run / "model.pt")
    notes = " ".join(unickpt.convert(run, tmp_path / "adapter", to="peft").notes)
    assert "adapter default is left out" in notes and f"lora_alpha=1, by {run}/dpo/adapter_config.json" in notes

    trained = [(name, p) for name, p in model.named_parameters() if p.requires_grad]
    torch.save({"model": model.state_dict(), "optim": torch.optim.AdamW(trained).state_dict()}, run / "model.pt")
    (run / "dpo/adapter_config.json").unlink()
    with pytest.raises(unickpt.UsageError, match="no dpo/adapter_config.json"):
        unickpt.convert(run, tmp_path / "other", to="peft")


def test_a_base_whose_files_lack_the_prefix(tmp_path):
    hub.build("bloom").transformer.save_pretrained(base := tmp_path / "base")
    (model := with_lora(base, target_modules=["dense_4h_to_h"])).save_pretrained(tmp_path / "run")
    unickpt.convert(tmp_path / "run", tmp_path / "hf", to="hf", base=base)
    hub.assert_computes(tmp_path / "hf", hub.logits(model))
    hub.edit_config(tmp_path / "run", "adapter_config.json", task_type="SEQ_CLS")
    with pytest.raises(unickpt.UnsupportedCheckpointError, match="SEQ_CLS.*--to peft"):
        unickpt.convert(tmp_path / "run", tmp_path / "other", to="hf", base=base)


def test_a_mask_that_only_old_files_have_is_no_difference(tmp_path):
    model = hub.build("gpt2")
    model.save_pretrained(tmp_path / "new")
    torch.save(model.state_dict() | {"transformer.h.0.attn.bias": torch.ones(1, 1, 4, 4)}, tmp_path / "old.bin")
    assert unickpt.diff(tmp_path / "old.bin", tmp_path / "new", weights_only=True).differences == []


@pytest.mark.parametrize("has_base", [False, True])
def test_the_new_head_of_a_reward_model_goes_into_its_adapter(has_base, tmp_path):
    def reward_model(seed):
        torch.manual_seed(seed)
        return AutoModelForSequenceClassification.from_pretrained(base, num_labels=1, pad_token_id=0)

    base = hub.saved(tmp_path / "base", "llama")
    model = hub.randomised(peft.get_peft_model(reward_model(0), peft.LoraConfig(target_modules=["q_proj", "score"])))
    model.peft_config["default"].save_pretrained(run := tmp_path / "run")
    torch.save(model.state_dict(), run / "model.pt")
    unickpt.convert(run, tmp_path / "adapter", to="peft", base=base if has_base else None)
    assert hub.logits(peft.PeftModel.from_pretrained(reward_model(1), tmp_path / "adapter")).equal(hub.logits(model))


def test_without_a_base_an_adapter_keeps_statistics_and_embeddings(tmp_path):
    def build(seed):
        torch.manual_seed(0)
        layers = {"embed_tokens": torch.nn.Embedding(5, 4), "proj": torch.nn.Linear(4, 4)}
        model = torch.nn.Sequential(OrderedDict(layers | {"norm": torch.nn.BatchNorm1d(4)}))
        model.embed_tokens.weight.data[-1] = seed  # a new token
        return torch.nn.Sequential(torch.nn.Sequential(model))

    model, tokens = peft.get_peft_model(build(1), peft.LoraConfig(target_modules=["proj"])), torch.arange(5)
    model(tokens)
    model.peft_config["default"].save_pretrained(run := tmp_path / "run")
    torch.save(model.state_dict(), run / "model.pt")
    unickpt.convert(run, tmp_path / "adapter", to="peft")
    assert peft.PeftModel.from_pretrained(build(2), tmp_path / "adapter").eval()(tokens).equal(model.eval()(tokens))
