"""A class, a scheme, an order of rows and a tie need evidence. A flag takes effect, or is refused."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
import transformers
from safetensors.torch import load_file, save_file

import unickpt
from tests.support import hub
from tests.support.megatron_files import edit_args
from tests.support.paths import CONFIGS, core_sample, sample
from tools.ranks import torch
from unickpt.models import class_probe, hub_files

GPT = sample("megatron-gpt-bf16-tp2pp2dp2")


def run_of(model, folder):
    """A save with no config.json, as plain FSDP or ZeRO leaves it."""
    folder.mkdir(parents=True)
    torch.save(model.state_dict(), folder / "model.pt")
    return folder


def only_config(model, folder):
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)
    return folder


def test_transformers_proves_a_class_that_no_family_has(tmp_path, monkeypatch):
    model = hub.build("olmo2")
    run, base = run_of(model, tmp_path / "run"), only_config(model, tmp_path / "base")
    hub.assert_computes(unickpt.convert(run, tmp_path / "hf", to="hf", base=base).destination, hub.logits(model), 0)

    monkeypatch.setattr(class_probe, "find_spec", lambda name: None)
    with pytest.raises(unickpt.UnsupportedCheckpointError, match=r"unickpt\[transformers\].*--base"):
        unickpt.convert(run, tmp_path / "unproven", to="hf", base=base)
    unickpt.convert(run, tmp_path / "by-weights", to="hf", base=hub.saved(tmp_path / "whole", "olmo2"))
    hub.assert_computes(tmp_path / "by-weights", hub.logits(model), 0)


def test_a_reward_model_is_not_exported_as_the_language_model_that_it_began_as(tmp_path):
    base = hub.saved(tmp_path / "base", "olmo2")
    run = run_of(transformers.AutoModelForSequenceClassification.from_pretrained(base, num_labels=1), tmp_path / "run")
    with pytest.raises(unickpt.ModelMismatchError, match="lacks lm_head.weight; it also has score.weight"):
        unickpt.convert(run, tmp_path / "hf", to="hf", base=base)
    assert not (tmp_path / "hf").exists()


def test_megatrons_names_are_never_exported_as_a_transformers_model(tmp_path):
    source = unickpt.convert(core_sample("0.21-dpreshardable-gpt-pp2-dp2"), tmp_path / "weights", to="safetensors")
    path = tmp_path / "weights/model.safetensors"
    save_file({name.replace("linear_qkv", "linear_kv_up_proj"): t for name, t in load_file(path).items()}, path)
    (tmp_path / "weights/model.safetensors.index.json").unlink()
    with pytest.raises(unickpt.UnsupportedCheckpointError, match="no table.*linear_kv_up_proj"):
        unickpt.convert(source, tmp_path / "hf", to="hf", base=hub.saved(tmp_path / "base", "glm4_moe"))


@pytest.mark.parametrize("to", ["hf", "safetensors"])
def test_a_head_that_differs_only_in_its_last_element_is_not_tied(to, tmp_path):
    model = hub.build("llama", tie_word_embeddings=True)
    model.save_pretrained(source := tmp_path / "run")
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().clone())
    model.lm_head.weight.data[-1, -1] += 1
    save_file(model.state_dict(), source / "model.safetensors")
    hub.assert_computes(unickpt.convert(source, tmp_path / "out", to=to).destination, hub.logits(model), 0)


def test_the_base_wins_over_a_configuration_that_was_found_nearby(tmp_path):
    base, model = hub.saved(tmp_path / "base", "llama"), hub.build("llama")
    hub.build("llama", rms_norm_eps=0.1).config.save_pretrained(tmp_path / "project")
    run_of(model, tmp_path / "project/run")
    unickpt.convert(tmp_path / "project", tmp_path / "hf", to="hf", base=base)
    hub.assert_computes(tmp_path / "hf", hub.logits(model), 0)


def test_the_order_of_qkv_rows_is_given_or_the_runs_own(tmp_path):
    source = hub.saved(tmp_path / "source", "gpt2")
    with pytest.raises(unickpt.UsageError, match="--qkv"):
        unickpt.reshape(source, tmp_path / "there/step", names="megatron-pipeline")
    away = unickpt.convert(hub.GPT_PIPELINE.checkpoint, tmp_path / "away", to="dcp", names="hf")
    back, name = (
        unickpt.reshape(away, tmp_path / "back/step", names="megatron-pipeline", zero_stage=1),
        "2.self_attention",
    )
    found, saved = (unickpt.open(each) for each in (back, hub.GPT_PIPELINE.checkpoint))
    assert (found.read(f"{name}.query_key_value.weight") == saved.read(f"{name}.query_key_value.weight")).all()


def test_qkv_is_refused_where_the_sources_order_is_not_known(tmp_path):
    bare = unickpt.convert(GPT, tmp_path / "run.pt", to="torch", with_optimizer=True)
    with pytest.raises(unickpt.UsageError, match="--qkv cannot reorder"):
        unickpt.convert(bare, tmp_path / "out", to="dcp", names="megatron", qkv="blocks")


@pytest.mark.parametrize(
    ("flags", "refused"),
    [
        (["--to", "hf", "--qkv", "blocks"], "--qkv"),
        (["--to", "dcp", "--base", "BASE"], "--base"),
        (["--to", "dcp", "--names", "megatron", "--base", "BASE"], "--base"),
        (["--to", "hf", "--family", CONFIGS / "gpt-neox-family.toml"], "--family"),
        (["--to", "hf", "--global-batch-size", "4"], "--global-batch-size"),
        (["--to", "megatron-core", "--global-batch-size", "1000"], "--global-batch-size"),
        (["--to", "megatron-core", "--ep", "2"], "--ep"),
        (["--to", "dcp", "--padded-vocab-size", "512"], "--padded-vocab-size"),
        (["--to", "dcp", "--names", "megatron", "--padded-vocab-size", "512"], "--padded-vocab-size"),
    ],
    ids=str,
)
def test_a_flag_that_would_have_no_effect_is_refused(flags, refused, cli, tmp_path):
    flags = [hub.LLAMA.base(tmp_path / "base") if flag == "BASE" else flag for flag in flags]
    status, _, error = cli("convert", hub.LLAMA.checkpoint, tmp_path / "out", *flags)
    assert status == 2 and refused in error and not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"layer_types": ["full_attention", "sliding_attention"], "sliding_window": 4}, "layer_types"),
        ({"is_causal": False}, "is_causal"),
        ({"num_hidden_layers": 10**8}, "config.json: num_hidden_layers .* limit"),
        ({"rms_norm_eps": "1e-5; echo hello"}, "config.json.*not a number"),
        ({"sliding_window": "$(reboot)"}, "config.json.*not a count"),
    ],
    ids=str,
)
def test_a_configuration_that_no_flags_express_is_refused(changes, cause, tmp_path):
    hub.edit_config(source := hub.saved(tmp_path / "source", "mistral"), **changes)
    with pytest.raises(unickpt.UnickptError, match=cause):
        unickpt.convert(source, tmp_path / "core", to="megatron-core")


def test_text_in_megatrons_arguments_never_becomes_a_command(copy, tmp_path):
    edit_args(folder := copy(hub.LLAMA.checkpoint), layernorm_epsilon="1e-5; echo hello")
    with pytest.raises(unickpt.UnsupportedCheckpointError, match="layernorm_epsilon.*not a number"):
        unickpt.convert(folder, tmp_path / "core", to="megatron-core")
    result = unickpt.convert(hub.LLAMA.checkpoint, odd := tmp_path / "a b; echo 'c'", to="megatron-core")
    assert str(odd) in shlex.split(result.advice[-1].partition("launch with")[2])


@pytest.mark.parametrize("to", ["hf", "safetensors"])
def test_an_export_gets_only_the_files_of_the_model(to, tmp_path):
    source = hub.saved(tmp_path / "run", "llama")
    strangers = ["wandb_config.json", "train_tokens.npy", "api_tokens.txt", "secrets.py", "tokenizer_debug.log"]
    own = {
        "tokenizer_config.json": json.dumps({"auto_map": {"AutoTokenizer": ["tokenization_own.Own", None]}}),
        "tokenization_own.py": "from .own_helpers import split\nVOCAB_FILES_NAMES = {'vocab_file': 'own.tiktoken'}",
        "own_helpers.py": "",
        "own.tiktoken": "",
    }
    for name, text in (dict.fromkeys(strangers, "{}") | own).items():
        (source / name).write_text(text)
    unickpt.convert(source, tmp_path / "out", to=to)
    found = {path.name for path in (tmp_path / "out").iterdir() if not path.name.startswith(".")}
    assert found == {*own, "config.json", "generation_config.json", "model.safetensors", "model.safetensors.index.json"}


def test_the_list_has_the_files_of_every_tokenizer_of_transformers():
    sources = (path.read_text() for path in Path(transformers.__file__).parent.glob("models/*/tokenization_*.py"))
    tables = [table for text in sources for table in re.findall(r"^VOCAB_FILES_NAMES = (\{.*?\})", text, re.M | re.S)]
    names = {name for table in tables for name in re.findall(r':\s*"([^"]+)"', table)}
    assert len(names) > 15 and names <= hub_files.LISTED


def test_a_configuration_above_another_run_is_not_its_own(tmp_path):
    hub.build("llama").config.save_pretrained(tmp_path / "project")
    shutil.copytree(hub.LLAMA.checkpoint / "global_step4", tmp_path / "project/step")
    unickpt.convert(tmp_path / "project/step", tmp_path / "out", to="safetensors")
    assert not (tmp_path / "out/config.json").exists()


def test_layers_that_were_saved_beside_the_backbone_are_not_dropped(tmp_path):
    source = hub.saved(tmp_path / "run", "llama")
    (source / "modules.json").write_text("[]")
    (source / "2_Dense").mkdir()
    save_file({"linear.weight": torch.ones(2, 2)}, source / "2_Dense/model.safetensors")
    with pytest.raises(unickpt.UnsupportedCheckpointError, match="2_Dense.*--no-strict"):
        unickpt.convert(source, tmp_path / "out", to="hf")


def test_a_null_in_the_base_does_not_replace_the_runs_setting(tmp_path):
    config = json.loads(
        Path(unickpt.convert(hub.LLAMA.checkpoint, tmp_path / "base", to="hf"), "config.json").read_text()
    )
    (tmp_path / "base/config.json").write_text(json.dumps(config | {"rope_theta": None}))
    hub.LLAMA.assert_is(
        unickpt.convert(hub.LLAMA.checkpoint, tmp_path / "out", to="hf", base=tmp_path / "base").destination
    )


def test_the_names_of_transformers_include_a_tied_head_in_any_format(tmp_path):
    base = hub.saved(tmp_path / "base", "qwen2", tie_word_embeddings=True)
    plain = unickpt.convert(base, tmp_path / "plain", to="dcp")
    named = unickpt.convert(plain, tmp_path / "named", to="dcp", names="hf", base=base)
    assert unickpt.open(named).aliases == {"lm_head.weight": "model.embed_tokens.weight"}
