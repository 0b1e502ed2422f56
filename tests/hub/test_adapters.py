"""The LoRA runs that people train, merged. The oracle is PEFT's live model."""

import json

import bitsandbytes
import peft
import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, BitsAndBytesConfig

import unickpt
from tests.hub import tiny


def save_base(folder, model_type, **changes):
    kind, config = tiny.configure(model_type)
    for key, value in changes.items():
        setattr(config, key, value)
    tiny.build(kind, config, seed=1).save_pretrained(folder)
    return kind, folder


def adapt(model, **settings):
    torch.manual_seed(2)
    model = peft.get_peft_model(model, peft.LoraConfig(**{"r": 3, "lora_alpha": 7} | settings)).eval()
    for parameter in (each for each in model.parameters() if each.requires_grad):
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model


def save_run(model, folder, saved_as):
    """`frozen` stands for ZeRO's exclude_frozen_parameters, which leaves a quantiser's scales in."""
    if saved_as == "adapter":
        model.save_pretrained(folder)
        return folder
    model.peft_config["default"].save_pretrained(folder)
    frozen = {name for name, each in model.named_parameters() if not each.requires_grad and saved_as == "no frozen"}
    torch.save({name: each for name, each in model.state_dict().items() if name not in frozen}, folder / "model.pt")
    return folder


def assert_merges(model, run, base, kind=AutoModelForCausalLM, tolerance=1e-5):
    result = unickpt.convert(run, run.with_name("merged"), to="hf", base=base)
    merged, report = kind.from_pretrained(result.destination, output_loading_info=True)
    expected = tiny.compute_outputs(model)
    assert not report["missing_keys"] and expected is not None
    torch.testing.assert_close(tiny.compute_outputs(merged), expected, atol=tolerance, rtol=0)
    with model.disable_adapter():
        assert (tiny.compute_outputs(model) - expected).abs().max() > 5 * tolerance
    return result


BOTH_STACKS = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


@pytest.mark.parametrize("saved_as", ["adapter", "whole"])
@pytest.mark.parametrize(
    ("model_type", "changes", "settings"),
    [
        ("qwen3_moe", {}, {"target_modules": "all-linear"}),
        ("mixtral", {"intermediate_size": 16}, BOTH_STACKS | {"rank_pattern": {"down_proj": 2}}),
        ("gpt_oss", {"intermediate_size": 32}, BOTH_STACKS),
        ("qwen2_moe", {}, {"target_modules": [], "target_parameters": ["1.mlp.experts.down_proj", "mlp.gate.weight"]}),
        ("llama", {}, {"target_modules": ["q_proj", "down_proj"], "use_dora": True}),
        ("gpt2", {}, {"target_modules": ["c_attn", "c_proj"], "use_dora": True}),
        ("vit", {}, {"target_modules": ["q_proj", "v_proj"], "modules_to_save": ["classifier"]}),
        ("t5", {}, {"target_modules": ["q", "wi"], "task_type": "SEQ_2_SEQ_LM"}),
        ("t5", {}, {"target_modules": ["q"], "modules_to_save": ["shared"]}),
        ("gemma3", {}, {"target_modules": ["q_proj"]}),
    ],
    ids=str,
)
def test_a_merge_gives_the_live_outputs_under_the_bases_names(model_type, changes, settings, saved_as, tmp_path):
    kind, base = save_base(tmp_path / "base", model_type, **changes)
    model = adapt(kind.from_pretrained(base), **settings)
    assert_merges(model, save_run(model, tmp_path / "run", saved_as), base, kind)
    ours, theirs = (load_file(folder / "model.safetensors").keys() for folder in (tmp_path / "merged", base))
    assert ours > theirs if settings.get("modules_to_save") == ["shared"] else ours == theirs


def test_a_square_stack_that_nothing_orients_is_refused(tmp_path):
    kind, base = save_base(tmp_path / "base", "gpt_oss", intermediate_size=32)
    model = adapt(kind.from_pretrained(base), target_modules=[], target_parameters=["experts.down_proj"])
    with pytest.raises(unickpt.UnsupportedCheckpointError, match="more than one way.*--to peft"):
        unickpt.convert(save_run(model, tmp_path / "run", "adapter"), tmp_path / "merged", to="hf", base=base)


@pytest.mark.parametrize("saved_as", ["adapter", "whole"])
def test_a_multimodal_base_that_was_tuned_as_a_text_model_keeps_its_tower(saved_as, tmp_path):
    kind, base = save_base(tmp_path / "base", "qwen3_5")
    model = adapt(AutoModelForCausalLM.from_pretrained(base), target_modules=["up_proj"], task_type="CAUSAL_LM")
    assert "were not trained" in str(
        assert_merges(model, save_run(model, tmp_path / "run", saved_as), base, kind).notes
    )
    ours, theirs = (load_file(folder / "model.safetensors") for folder in (tmp_path / "merged", base))
    assert ours.keys() == theirs.keys() and all(ours[name].equal(theirs[name]) for name in ours if "visual" in name)


@pytest.mark.parametrize(
    ("model_type", "labels", "settings"),
    [
        ("llama", 1, {"task_type": "SEQ_CLS"}),
        ("bert", 3, {"target_modules": ["query"], "modules_to_save": ["classifier", "pooler"]}),
        ("llama", 3, {"target_modules": ["q_proj", "score"]}),
        ("distilbert", 5, {"task_type": "SEQ_CLS", "target_modules": ["q_lin"]}),
    ],
    ids=str,
)
def test_a_new_head_makes_the_export_another_class(model_type, labels, settings, tmp_path):
    _, base = save_base(tmp_path / "base", model_type)
    model = adapt(AutoModelForSequenceClassification.from_pretrained(base, num_labels=labels), **settings)
    run = save_run(model, tmp_path / "run", "adapter" if "task_type" in settings else "whole")
    assert_merges(model, run, base, AutoModelForSequenceClassification)


def test_a_reward_model_gets_the_pad_token_of_its_runs_tokenizer(tmp_path):
    _, base = save_base(tmp_path / "base", "llama")
    model = AutoModelForSequenceClassification.from_pretrained(base, num_labels=1, pad_token_id=12)
    run = save_run(model := adapt(model, task_type="SEQ_CLS"), tmp_path / "run", "adapter")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{at}": at for at in range(20)}, "w0"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w12").save_pretrained(run)
    assert_merges(model, run, base, AutoModelForSequenceClassification)


def test_a_backbone_that_was_tuned_without_its_head_merges_into_the_whole_base(tmp_path):
    _, base = save_base(tmp_path / "base", "llama")
    model = adapt(transformers.AutoModel.from_pretrained(base))
    assert_merges(model, save_run(model, tmp_path / "run", "adapter"), base, transformers.AutoModel)
    assert "lm_head.weight" in load_file(tmp_path / "merged/model.safetensors")


@pytest.mark.parametrize("model_type", ["t5", "bart", "bert"])
def test_tokens_that_a_run_added_to_any_class(model_type, tmp_path):
    kind, base = save_base(tmp_path / "base", model_type)
    (model := kind.from_pretrained(base)).resize_token_embeddings(133, mean_resizing=False)
    model = adapt(model, target_modules=["q", "q_proj", "query"])
    assert_merges(model, save_run(model, tmp_path / "run", "whole"), base, kind)


def test_a_value_head_stays_beside_the_merged_model(tmp_path):
    kind, base = save_base(tmp_path / "base", "llama")
    wrapper = torch.nn.ModuleDict({"pretrained_model": (model := adapt(kind.from_pretrained(base)))})
    wrapper["v_head"] = torch.nn.ModuleDict({"summary": torch.nn.Linear(32, 1)})
    torch.save(wrapper.state_dict(), save_run(model, tmp_path / "run", "whole") / "model.pt")
    assert_merges(model, tmp_path / "run", base)
    assert load_file(tmp_path / "merged/model.safetensors")["v_head.summary.weight"].equal(
        wrapper.v_head.summary.weight
    )


@pytest.mark.parametrize("source", ["whole", "no frozen", "adapter"])
@pytest.mark.parametrize(
    "settings",
    [
        {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
        {"load_in_4bit": True, "bnb_4bit_quant_type": "fp4", "bnb_4bit_quant_storage": torch.bfloat16},
        {"load_in_8bit": True},
    ],
    ids=["nf4", "fp4", "int8"],
)
def test_qlora_merges_into_the_base_as_it_was_quantised(settings, source, tmp_path, monkeypatch):
    """An 8-bit layer also rounds its inputs, which no weight can stand for. So its weights are compared too."""
    monkeypatch.setattr(bitsandbytes.nn.modules, "has_avx512bf16", lambda: False)  # that kernel needs wider layers
    kind, base = save_base(tmp_path / "base", "llama")
    model = kind.from_pretrained(base, quantization_config=BitsAndBytesConfig(**settings), device_map={"": "cpu"})
    if source == "adapter":
        model.save_pretrained(base := tmp_path / "quantised")
    layer = model.model.layers[0].mlp.up_proj
    expected = peft.utils.integrations.dequantize_module_weight(layer)
    model = adapt(model, target_modules=["q_proj", "down_proj"], lora_alpha=30)
    assert_merges(
        model, save_run(model, tmp_path / "run", source), base, tolerance=0.02 if len(settings) == 1 else 1e-5
    )
    found = load_file(tmp_path / "merged/model.safetensors")["model.layers.0.mlp.up_proj.weight"]
    torch.testing.assert_close(found, expected.float(), rtol=1e-6, atol=0)


def test_verl_records_its_adapter_in_a_file_of_its_own(tmp_path):
    kind, base = save_base(tmp_path / "base", "qwen2")
    model = adapt(kind.from_pretrained(base), target_modules=["q_proj", "down_proj"])
    model.config.save_pretrained((run := tmp_path / "actor") / "huggingface")
    torch.save(model.state_dict(), run / "model_world_size_1_rank_0.pt")
    (run / "lora_train_meta.json").write_text(json.dumps({"r": 3, "lora_alpha": 7, "task_type": "CAUSAL_LM"}))
    assert not assert_merges(model, run, None).warnings
    unickpt.convert(run, tmp_path / "adapter", to="peft")
    loaded = peft.PeftModel.from_pretrained(
        transformers.AutoModelForCausalLM.from_pretrained(base), tmp_path / "adapter"
    )
    assert tiny.compute_outputs(loaded).equal(tiny.compute_outputs(model))
