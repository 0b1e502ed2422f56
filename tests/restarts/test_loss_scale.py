"""A GradScaler and DeepSpeed's loss scale become each other."""

import pytest

import unickpt
from tests.support.same_run import run
from tools.ranks import deepspeed, launch, torch

WINDOW, STEPS, SAVED_AT = 4, 11, 6


def build():
    model = torch.nn.Linear(4, 4)
    return model, torch.optim.AdamW(model.parameters(), lr=1e-3)


def scales_of_deepspeed(folder, resumes, power):
    def work():
        model, optimizer = build()
        config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 2, "reduce_bucket_size": 100}}
        config["fp16"] = {"enabled": True, "initial_scale_power": power, "loss_scale_window": WINDOW}
        engine, scales = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0], []
        if resumes:
            unickpt.load(engine, folder)
        for step in range(SAVED_AT * resumes, STEPS):
            scales.append(engine.optimizer.loss_scale)
            engine.backward(engine(torch.ones(4).half()).float().square().mean())
            engine.step()
            if step + 1 == SAVED_AT:
                engine.save_checkpoint(folder)
        return scales

    return launch(2, work)[0]


def scales_of_torch(folder, resumes, power):
    (model, optimizer), scales = build(), []
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**power, growth_interval=WINDOW)
    if resumes:
        unickpt.load(model, folder, optimizer=optimizer, scaler=scaler)
    for step in range(SAVED_AT * resumes, STEPS):
        scales.append(scaler.get_scale())
        scaler.scale(model(torch.ones(4)).square().mean()).backward()
        scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
        if step + 1 == SAVED_AT:
            parts = {"model": model, "optimizer": optimizer, "scaler": scaler}
            torch.save({key: part.state_dict() for key, part in parts.items()}, folder / "state.pt")
    return scales


@pytest.mark.parametrize("old", [scales_of_deepspeed, scales_of_torch])
@pytest.mark.parametrize("new", [scales_of_deepspeed, scales_of_torch])
def test_the_scale_and_the_count_towards_its_growth_carry_over(old, new, tmp_path):
    """DeepSpeed doubles its scale one step later than torch does."""
    old(tmp_path, False, 3)
    assert new(tmp_path, True, 9) == ([16, 16, 16, 32, 32] if new is scales_of_deepspeed else [16, 16, 32, 32, 32])


def test_a_trainer_under_zero_takes_the_scaler_that_ddp_saved(tmp_path):
    run(2, tmp_path, max_steps=2)
    torch.save(torch.amp.GradScaler("cpu", init_scale=32.0).state_dict(), tmp_path / "checkpoint-2/scaler.pt")
    config = {"train_micro_batch_size_per_gpu": "auto", "fp16": {"enabled": True}}
    config["zero_optimization"] = {"stage": 2, "reduce_bucket_size": 10**5}
    run(1, tmp_path, "zero2", True, max_steps=4, fp16=True, deepspeed=config)
    saved = unickpt.open(tmp_path / "checkpoint-4")
    assert (saved.loss_scaler["cur_scale"], saved.optimizer_step) == (32, 4)
