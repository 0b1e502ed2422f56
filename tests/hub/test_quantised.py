"""Quantised folders are decoded as they are read. The oracle is transformers' own decoding, bit for bit."""

import json

import pytest
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import load_file, save_file
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import unickpt
from tests.hub import tiny
from tests.support import hub
from tools.ranks import launch, torch

FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}


def rewrite(folder, change, **quantiser):
    tensors = load_file(folder / "model.safetensors")
    save_file(
        {k: v for item in tensors.items() for k, v in change(*item).items()},
        folder / "model.safetensors",
        {"format": "pt"},
    )
    hub.edit_config(folder, quantization_config=quantiser)
    return folder


def save_fp8(folder, model_type, block):
    def quantise(name, weight):
        if not name.endswith("proj.weight"):
            return {name: weight}
        scales = torch.rand([-(-size // each) for size, each in zip(weight.shape, block, strict=True)]) / 100
        return {name: (torch.randn(weight.shape) * 30).to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}

    tiny.build(*tiny.configure(model_type), seed=1).save_pretrained(folder)
    return rewrite(folder, quantise, weight_block_size=block, **FP8)


def save_mxfp4(folder):
    def quantise(name, weight):
        if not name.endswith("_proj"):
            return {name: weight}
        shape = weight.shape[0], weight.shape[2], weight.shape[1] // 32
        blocks, scales = torch.randint(256, (*shape, 16)), torch.randint(115, 130, shape)
        return {f"{name}_blocks": blocks.to(torch.uint8), f"{name}_scales": scales.to(torch.uint8)}

    kind, config = tiny.configure("gpt_oss")
    config.hidden_size = config.intermediate_size = 64  # so that one matrix is square
    tiny.build(kind, config, seed=1).save_pretrained(folder)
    return rewrite(folder, quantise, quant_method="mxfp4")


def decode_by_transformers(folder, dtype):
    is_fp8 = json.loads((folder / "config.json").read_text())["quantization_config"]["quant_method"] == "fp8"
    kind = transformers.FineGrainedFP8Config if is_fp8 else transformers.Mxfp4Config
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, quantization_config=kind(dequantize=True)
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("model_type", ["qwen3", "qwen3_moe", "deepseek_v3", "gpt_oss"])
def test_a_load_and_an_export_give_what_transformers_decodes(model_type, dtype, tmp_path):
    folder = save_mxfp4(tmp_path / "hub") if model_type == "gpt_oss" else save_fp8(tmp_path / "hub", model_type, [8, 4])
    expected = decode_by_transformers(folder, dtype).state_dict()
    unickpt.convert(folder, tmp_path / "out", to="hf", dtype=str(dtype)[6:])
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out", dtype=dtype)
    assert not hasattr(model.config, "quantization_config")
    torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0)

    def work():
        for each in model.parameters():
            each.data = torch.zeros_like(each, dtype=dtype)
        unickpt.load(fully_shard(model, mesh=init_device_mesh("cpu", (3,))), folder)
        return all(each.full_tensor().equal(expected[name].to(dtype)) for name, each in model.named_parameters())

    assert launch(3, work) == [True] * 3


def test_the_last_blocks_may_be_short_and_a_translation_decodes_before_it_fuses(tmp_path):
    stored = load_file((folder := save_fp8(tmp_path / "hub", "qwen3", [5, 7])) / "model.safetensors")
    unickpt.convert(folder, tmp_path / "core", to="megatron-core", dtype="fp32")
    found = load_file(unickpt.convert(tmp_path / "core", tmp_path / "out", to="hf").destination + "/model.safetensors")
    for name in (name for name in stored if name.endswith("proj.weight")):
        rows, columns = stored[name].shape
        scales = stored[f"{name}_scale_inv"].repeat_interleave(5, 0).repeat_interleave(7, 1)[:rows, :columns]
        assert found[name].equal(stored[name].float() * scales)
    hub.edit_config(folder, quantization_config=FP8)
    with pytest.raises(unickpt.UnsupportedCheckpointError, match="weight_block_size"):
        unickpt.convert(folder, tmp_path / "guess", to="hf")


def test_codes_of_another_scheme_never_pass_for_weights(tmp_path):
    folder = save_fp8(tmp_path, "qwen3", [8, 4])
    rewrite(folder, lambda name, tensor: {name.removesuffix("_inv"): tensor}, quant_method="compressed-tensors")
    with pytest.raises(unickpt.UnsupportedCheckpointError, match="quantised codes"):
        unickpt.load(tiny.build(*tiny.configure("qwen3"), seed=2), folder, load_module_strict=False)


def build_network():
    return torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.Tanh(), torch.nn.Linear(256, 64))


@pytest.mark.parametrize("saved_as", ["dcp", "rank files"])
def test_a_low_bit_optimizer_does_not_stand_before_the_weights(saved_as, tmp_path):
    from torchao.optim import AdamW8bit

    def work():
        torch.manual_seed(0)
        model = fully_shard(build_network(), mesh=init_device_mesh("cpu", (2,)))
        optimizer = AdamW8bit(model.parameters(), lr=0.01)
        model(torch.ones(64)).square().mean().backward()
        with torch.compiler.set_stance("force_eager"):
            optimizer.step()
        (folder := tmp_path / "run").mkdir(exist_ok=True)
        if saved_as == "dcp":
            dcp.save(dict(zip(("model", "optim"), get_state_dict(model, optimizer), strict=True)), checkpoint_id=folder)
        for kind, part in {"model": model, "optim": optimizer}.items() if saved_as != "dcp" else ():
            torch.save(part.state_dict(), folder / f"{kind}_world_size_2_rank_{torch.distributed.get_rank()}.pt")
        return model(torch.ones(64)).tolist()

    expected, model = launch(2, work)[0], build_network()
    assert (report := unickpt.verify(tmp_path / "run")).ok and "Only the weights" in str(report.warnings)
    unickpt.convert(tmp_path / "run", tmp_path / "out", to="safetensors")
    model.load_state_dict(load_file(tmp_path / "out/model.safetensors"))
    assert model(torch.ones(64)).tolist() == pytest.approx(expected, abs=1e-6)
    unickpt.load(model := build_network(), tmp_path / "run")
    assert model(torch.ones(64)).tolist() == pytest.approx(expected, abs=1e-6)
    with pytest.raises(unickpt.UnsupportedCheckpointError, match="--weights-only"):
        unickpt.convert(tmp_path / "run", tmp_path / "whole", to="dcp")
