"""The sweep can fail: each judge notices a fault that is planted in an output which it has just accepted."""

from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

import unickpt
from tests.megatron_core.test_reading import change
from tests.sweep import cases, refusals
from tools.ranks import torch


def swap_keys_and_values(folder):
    tensors = load_file(folder / "model.safetensors")
    keys, values = (f"model.layers.1.self_attn.{each}_proj.weight" for each in "kv")
    save_file(tensors | {keys: tensors[values], values: tensors[keys]}, folder / "model.safetensors")


def swap_two_moments(file):
    def swap(saved):
        states = saved["state"]
        states[3]["exp_avg"], states[2]["exp_avg"] = states[2]["exp_avg"], states[3]["exp_avg"]

    change(file.with_name("model_optimizer.pt"), swap)


def lose_deepspeeds_step(folder):
    for file in folder.glob("zero/*/step.pt"):
        torch.save(torch.load(file) * 0, file)


def lose_cores_step(folder):
    def lose(saved):
        for group in saved["optimizer"]["optimizer"]["param_groups"]:
            group["step"] = 0

    change(folder / "common.pt", lose)


@pytest.mark.parametrize(
    ("to", "plant", "words"),
    [
        ("hf", swap_keys_and_values, "not close"),
        ("torch", swap_two_moments, "exp_avg"),
        ("universal", lose_deepspeeds_step, "the optimizer's step"),
        ("megatron-core", lose_cores_step, "the optimizer's step"),
    ],
)
def test_a_planted_fault_shows(to, plant, words, samples, servers, tmp_path):
    chain = cases.direct("llama-gqa-pipe-tp2pp2-untied", to, samples)
    result = cases.run_step(chain.sample, chain.last, chain.sample.path, tmp_path)
    if not cases.judge(chain, [result], servers):
        pytest.skip("`make test` installs Megatron-Core")
    plant(Path(result.destination))
    with pytest.raises(AssertionError, match=words):
        cases.judge(chain, [result], servers)


def test_a_listed_refusal_without_its_grounds_is_not_accepted(samples):
    error = unickpt.UsageError("run: has no LoRA tensors.")
    assert refusals.reason_for(error, cases.direct("hf-llama", "peft", samples)) == "no adapter"
    assert refusals.reason_for(error, cases.direct("zero-llama-lora", "peft", samples)) is None
