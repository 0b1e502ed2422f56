"""Engines that are set up in other ways than the matrix's."""

import sys

import numpy as np
import pytest

import unickpt
from tests.support import jobs, models
from tests.support.jobs import Job
from tools import gpt
from tools.ranks import deepspeed, torch

schedules = torch.optim.lr_scheduler
SCHEDULERS = {
    "one cycle": lambda optimizer: schedules.OneCycleLR(optimizer, [0.02, 0.01], total_steps=9),
    "sequential": lambda optimizer: schedules.SequentialLR(
        optimizer, [schedules.LinearLR(optimizer, total_iters=2), schedules.MultiStepLR(optimizer, [2, 3])], [2]
    ),
    "cyclic": lambda optimizer: schedules.CyclicLR(optimizer, 1e-3, [0.02, 0.01], step_size_up=2),
}
CONFIGURED = {
    "optimizer": {"type": "AdamW", "params": {"lr": 0.01, "torch_adam": True}},
    "scheduler": {"type": "WarmupCosineLR", "params": {"total_num_steps": 9, "warmup_num_steps": 2}},
}


def losses(engine, steps):
    found = []
    for _ in range(steps):
        tokens, targets = gpt.batch(gpt.Sizes(vocabulary=models.VOCABULARY), engine.global_steps, 4)
        found.append(loss := gpt.loss(engine(tokens), targets))
        engine.backward(loss)
        engine.step()
    return [loss.item() for loss in found]


def assert_resumes(start, source, target, folder):
    """`start` makes an engine from a job and a seed."""

    def save():
        engine = start(source, 1)
        losses(engine, 3)
        engine.save_checkpoint(str(folder))
        return losses(engine, 4)

    def resume():
        engine = start(target, 2)
        unickpt.load(engine, folder)
        return losses(engine, 4)

    expected = jobs.launch(source.world, save)[0]
    assert jobs.launch(target.world, resume)[0] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_torchs_schedulers_go_on(scheduler, tmp_path):
    def start(job, seed):
        model = models.build(job, seed)
        optimizer = torch.optim.AdamW(jobs.parameter_groups(model, job))
        scheduler_of = SCHEDULERS[scheduler]
        return deepspeed.initialize(
            model=model, optimizer=optimizer, lr_scheduler=scheduler_of, config=job.ds_config()
        )[0]

    assert_resumes(start, Job(), Job(dp=1, stage=3, features=("reversed groups",)), tmp_path)


@pytest.mark.old_deepspeed
@pytest.mark.parametrize("stages", [(3, 3), (0, 3), (3, 0)], ids=str)
def test_zero_init_with_an_optimizer_and_a_scheduler_from_the_configuration(stages, tmp_path):
    def start(job, seed):
        config = job.ds_config() | CONFIGURED
        with deepspeed.zero.Init(config_dict_or_path=config, enabled=job.stage == 3):
            model = models.build(job, seed)
        return deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)[0]

    source = Job(dp=1 + (stages[0] == 3), stage=stages[0], features=("frozen", "no 0-dim"))
    assert_resumes(start, source, source.but(dp=1 + 2 * (stages[1] == 3), stage=stages[1]), tmp_path)


def test_a_0_dim_parameter_does_not_turn_scalar_state_into_moments(original):
    run = original(Job(dp=1, stage=0, optimizer="nadam"))
    resumed = jobs.resumed_by_plugin(run.job, run.folder)
    np.testing.assert_array_equal(resumed.after.working["scale"], run.after.working["scale"])


@pytest.mark.old_deepspeed
@pytest.mark.parametrize(("stage", "dtype"), [(0, "bf16"), (0, "fp16"), (3, "bf16")])
def test_an_engine_without_an_optimizer_loads_the_weights(stage, dtype, original):
    run = original(Job(dp=3, stage=2, dtype=dtype, features=("frozen", "extra")))
    job = run.job.but(dp=2, stage=stage)

    def weights():
        engine = deepspeed.initialize(model=models.build(job, seed=2), config=job.ds_config())[0]
        unickpt.load(engine, run.folder)
        with deepspeed.zero.GatheredParameters(list(engine.parameters())):
            return {name: value.detach().float().numpy().copy() for name, value in engine.module.named_parameters()}

    for name, values in jobs.launch(2, weights)[1].items():
        np.testing.assert_array_equal(values, run.before.working[name], err_msg=name)


def test_a_parameter_that_the_optimizer_leaves_out_counts_as_frozen(tmp_path):
    def start(job, seed):
        model = models.build(job, seed)
        model.middle = models.build(job, seed=0).middle  # as if pretrained
        optimizer = torch.optim.AdamW([value for name, value in model.named_parameters() if "middle" not in name])
        return deepspeed.initialize(model=model, optimizer=optimizer, config=job.ds_config())[0]

    assert_resumes(start, Job(stage=3), Job(dp=1, stage=3), tmp_path)


def test_a_stage_may_lack_a_group(monkeypatch, tmp_path):
    groups = jobs.parameter_groups

    def with_a_group_of_the_first_stage(model, job):
        own = [parameter for name, parameter in model.named_parameters() if name.endswith("positions")]
        rest = [group | {"params": [p for p in group["params"] if p not in set(own)]} for group in groups(model, job)]
        return [group for group in [{"params": own, "lr": 0.02}, *rest] if group["params"]]

    monkeypatch.setattr(jobs, "parameter_groups", with_a_group_of_the_first_stage)
    source = Job("gpt", pp=2, dp=1, dtype="bf16opt")  # ZeRO-1 itself hangs if the stages' groups differ
    run = jobs.uninterrupted(source, tmp_path)
    for pp in (1, 3):
        jobs.assert_goes_on(jobs.resumed_by_plugin(source.but(pp=pp), tmp_path), run)


@pytest.mark.parametrize("stage", [2, 3])
def test_a_folder_from_ds_to_universal_loads(stage, original, tmp_path):
    run = original(Job(dp=3, stage=stage, features=("frozen", "no 0-dim")))

    def convert():
        from deepspeed.checkpoint import ds_to_universal

        sys.argv[1:] = [f"--input_folder={run.folder}/global_step3", f"--output_folder={tmp_path}/universal"]
        sys.argv += ["--num_extract_workers=1", "--num_merge_workers=1", "--inject_missing_state"]
        ds_to_universal.main(ds_to_universal.parse_arguments())

    jobs.launch(1, convert, join=False)
    jobs.assert_goes_on(jobs.resumed_by_plugin(run.job.but(dp=2, stage=5 - stage), tmp_path), run)
