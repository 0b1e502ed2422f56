"""accelerate's `load_state` resumes on another world size."""

import os
from functools import partial

import pytest
from accelerate import Accelerator, DeepSpeedPlugin

import unickpt
from tools.ranks import launch, torch


def train(world, stage, folder, resumes, pace=1):
    def work():
        os.environ.update(ACCELERATE_USE_DEEPSPEED="true")
        unickpt.install()
        torch.manual_seed(1 + resumes)
        zero = {"stage": stage, "reduce_bucket_size": 10**5, "allgather_bucket_size": 10**5}
        plugin = DeepSpeedPlugin({"train_micro_batch_size_per_gpu": 4, "zero_optimization": zero})
        accelerator = Accelerator(deepspeed_plugin=plugin, step_scheduler_with_optimizer=False)
        model = torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.Tanh(), torch.nn.Linear(7, 5))
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
        model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)
        if resumes:
            accelerator.load_state(folder)
        losses = []
        for step in range(model.global_steps, 7):
            x = torch.randn(4, 5, generator=torch.Generator().manual_seed(step))
            losses.append(loss := (model(x) - x.flip(1)).square().mean())
            accelerator.backward(loss)
            for _ in range(pace):
                scheduler.step()
            if step == 2:
                accelerator.save_state(folder)
        return [loss.item() for loss in losses]

    return launch(world, work)[0]


def test_accelerate_resumes_on_another_world_size(tmp_path):
    original = train(2, 2, tmp_path, resumes=False)
    assert train(3, 3, tmp_path, resumes=True) == pytest.approx(original[3:], abs=1e-5)


@pytest.mark.parametrize(("pace", "dp", "changes"), [(2, 3, True), (2, 2, False), (1, 3, False)])
def test_a_reshape_is_refused_if_the_schedule_changes_its_pace(pace, dp, changes, tmp_path):
    train(2, 2, tmp_path / "old", resumes=False, pace=pace)
    (tmp_path / "old/random_states_1.pkl").write_bytes((tmp_path / "old/random_states_0.pkl").read_bytes())
    reshape = partial(unickpt.reshape, tmp_path / "old", tmp_path / "new", dp=dp, keep_layout=True)
    if changes:
        with pytest.raises(unickpt.UnsupportedCheckpointError, match="step it 2 times"):
            reshape()
    assert ("step it 2 times" in str(reshape(strict=not changes).notes)) == changes
