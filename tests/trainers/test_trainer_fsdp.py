"""Folders that the real Trainer saves under FSDP2, and those of verl, give their model and optimizer."""

import numpy as np
import peft
import pytest
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import Trainer, TrainingArguments

import unickpt
from tests.support import models
from tests.support.fsdp import allow_fsdp_on_cpu
from tools.ranks import launch, torch


def with_lora():
    return peft.get_peft_model(
        models.llama(), peft.LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=["lm_head"])
    )


@pytest.mark.parametrize(("kind", "build"), [("SHARDED", with_lora), ("FULL", with_lora), ("FULL", models.mixtral)])
def test_every_trained_parameter_has_its_moments(kind, build, tmp_path):
    def work():
        allow_fsdp_on_cpu()
        settings = {"fsdp": True, "fsdp_config": {"version": 2, "state_dict_type": f"{kind}_STATE_DICT"}}
        arguments = TrainingArguments(
            tmp_path, use_cpu=True, ddp_backend="gloo", max_steps=2, save_steps=2, optim="adamw_torch", **settings
        )
        torch.manual_seed(1)
        rows = [{"input_ids": row, "labels": row} for row in torch.randint(31, (32, 6))]
        trainer = Trainer(build(), arguments, train_dataset=rows)
        trainer.train()
        state = trainer.optimizer.state
        return {
            name: state[p]["exp_avg"].full_tensor().numpy()
            for name, p in trainer.model.named_parameters()
            if p in state
        }

    build()
    expected = launch(2, work, join=False)[0]
    checkpoint = unickpt.open(unickpt.convert(tmp_path / "checkpoint-2", tmp_path / "universal/step2"))
    assert set(checkpoint) == expected.keys()
    assert (checkpoint.global_steps, checkpoint.lr_scheduler["last_epoch"]) == (2, 2)
    for name, values in expected.items():
        np.testing.assert_array_equal(checkpoint.read(name, "exp_avg"), values)
    assert unickpt.diff(tmp_path / "checkpoint-2", checkpoint.path).same


def test_a_verl_model_that_is_smaller_than_the_random_state(tmp_path):
    def work():
        model = fully_shard(torch.nn.Linear(3, 4), mesh=init_device_mesh("cpu", (2,)))
        for kind, state in {
            "model": model.state_dict(),
            "extra_state": {"rng": {"cpu": torch.get_rng_state()}},
        }.items():
            torch.save(state, tmp_path / f"{kind}_world_size_2_rank_{torch.distributed.get_rank()}.pt")

    launch(2, work)
    assert unickpt.open(tmp_path).names == ["weight", "bias"]
