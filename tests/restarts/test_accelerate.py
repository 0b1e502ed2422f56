"""A script with accelerate, restarted on another number of processes, keeps its rates and its place in the data."""

import os
from contextlib import suppress
from functools import partial

import pytest
from accelerate import Accelerator, DataLoaderConfiguration, DeepSpeedPlugin
from accelerate.utils import DummyOptim, DummyScheduler, ProjectConfiguration
from transformers import get_scheduler

import unickpt
from tests.support.kills import die_writing, expecting_a_kill
from tools.ranks import RankError, launch, torch

SCHEDULES = {
    "scaled": lambda optimizer, world: get_scheduler("cosine", optimizer, 2 * world, 10 * world),
    "fixed": lambda optimizer, world: get_scheduler("linear", optimizer, 4, 20),
    "torch's": lambda optimizer, world: torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10 * world),
    "another": lambda optimizer, world: get_scheduler("linear", optimizer, 1, 100),
    "dummy": lambda optimizer, world: DummyScheduler(optimizer, total_num_steps=20, warmup_num_steps=2),
}


def make_accelerator(schedule):
    if schedule != "dummy":
        return Accelerator(cpu=True)
    os.environ.update(ACCELERATE_USE_DEEPSPEED="true")
    steps = {"total_num_steps": "auto", "warmup_num_steps": "auto", "warmup_max_lr": "auto", "warmup_min_lr": 0}
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 1, "reduce_bucket_size": 1000}}
    config["optimizer"] = {"type": "AdamW", "params": {"lr": "auto", "torch_adam": True}}
    return Accelerator(
        deepspeed_plugin=DeepSpeedPlugin(config | {"scheduler": {"type": "WarmupDecayLR", "params": steps}})
    )


def list_rates(world, folder, schedule, start=0, has_plugin=True):
    """It saves every step."""

    def work():
        if has_plugin:
            unickpt.install()
        accelerator, model = make_accelerator(schedule), torch.nn.Linear(4, 4)
        optimizer = (DummyOptim if schedule == "dummy" else torch.optim.AdamW)(model.parameters(), lr=0.03)
        model, optimizer, scheduler = accelerator.prepare(model, optimizer, SCHEDULES[schedule](optimizer, world))
        if start:
            accelerator.load_state(folder / str(start))
        rates = []
        for step in range(start, 9):
            rates.append(optimizer.param_groups[0]["lr"])
            accelerator.backward(model(torch.ones(1, 4)).square().mean())
            optimizer.step(), scheduler.step(), optimizer.zero_grad()
            accelerator.save_state(folder / str(step + 1))
        return rates

    return launch(world, work, join=schedule == "dummy")[0]


@pytest.mark.parametrize(
    ("schedule", "has_plugin"),
    [*((name, True) for name in ("scaled", "fixed", "torch's", "dummy")), ("scaled", False), ("fixed", False)],
)
def test_the_rates_stay_the_same_through_two_restarts(schedule, has_plugin, tmp_path):
    expected = list_rates(2, tmp_path, schedule, has_plugin=has_plugin)
    assert len(set(expected[3:])) == 6
    assert list_rates(3, tmp_path, schedule, start=3) == pytest.approx(expected[3:], abs=1e-12)
    assert list_rates(1, tmp_path, schedule, start=5) == pytest.approx(expected[5:], abs=1e-12)


def test_a_schedule_that_fits_at_neither_pace_is_refused(tmp_path):
    list_rates(2, tmp_path, "scaled")
    with pytest.raises(RankError, match="do not show whether the script scales its schedule"):
        list_rates(1, tmp_path, "another", start=3)


def list_samples(world, folder, start=0, size=2, seedable=True, **loading):
    """Two epochs of four steps, of twelve samples each. It saves after each step."""

    def work():
        unickpt.install()
        torch.manual_seed(0)
        config = DataLoaderConfiguration(use_stateful_dataloader=True, use_seedable_sampler=seedable)
        accumulation = max(12 // (world * size), 1)
        accelerator = Accelerator(cpu=True, gradient_accumulation_steps=accumulation, dataloader_config=config)
        model, loader = torch.nn.Linear(1, 1), torch.utils.data.DataLoader(torch.arange(48.0)[:, None], size, **loading)
        model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), loader)
        if start:
            accelerator.load_state(folder / str(start))
        steps, samples = [], []
        for epoch in range(start // 4, 2):
            loader.set_epoch(epoch)
            for batch in loader:
                with accelerator.accumulate(model):
                    accelerator.backward(model(batch).square().mean())
                    optimizer.step(), optimizer.zero_grad()
                samples += accelerator.gather(batch).flatten().tolist()
                if accelerator.sync_gradients:
                    steps.append(sorted(samples))
                    samples.clear()
                    accelerator.save_state(folder / str(start + len(steps)))
        return steps

    return launch(world, work, join=False)[0]


@pytest.mark.parametrize("loading", [{}, {"shuffle": True}, {"shuffle": True, "num_workers": 2}], ids=str)
def test_a_stateful_loader_continues_at_the_next_unseen_sample(loading, tmp_path):
    expected = list_samples(2, tmp_path, **loading)
    assert list_samples(2, tmp_path, 1, **loading) == expected[1:]
    assert list_samples(3, tmp_path, 2, **loading) == expected[2:]
    assert list_samples(1, tmp_path, 5, **loading) == expected[5:]


@pytest.mark.parametrize(
    ("options", "size", "cause"),
    [({"shuffle": True, "seedable": False}, 2, "order of its"), ({}, 5, "no whole number")],
)
def test_a_stateful_loader_that_cannot_is_refused(options, size, cause, tmp_path):
    list_samples(2, tmp_path, **options)
    with pytest.raises(RankError, match=f"cannot continue at the next unseen sample on 1: .*{cause}"):
        list_samples(1, tmp_path, 2, size, **options)


def count_up(world, folder, until, dies_in=None, is_project=True):
    """The step that it resumed from, and a random number of each rank's."""

    def work():
        unickpt.install()
        torch.manual_seed(0)
        project = ProjectConfiguration(str(folder), automatic_checkpoint_naming=is_project, total_limit=1)
        accelerator, model = Accelerator(cpu=True, project_config=project), torch.nn.Linear(1, 1)
        model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
        with suppress(*[] if is_project else [ValueError]):  # as without the plugin, on a first launch
            accelerator.load_state(None if is_project else folder)
        start, draw = max((int(each["step"]) for each in optimizer.state.values()), default=0), torch.rand(()).item()
        if dies_in:
            die_writing(dies_in)
        for step in range(start, until):
            accelerator.backward(model(torch.ones(1)).sum())
            optimizer.step()
            if is_project or accelerator.is_main_process:
                accelerator.save_state(None if is_project else folder / f"step_{step + 1}")
        accelerator.wait_for_everyone()
        return start, draw

    starts, draws = zip(*launch(world, work, join=False), strict=True)
    return set(starts), draws


def test_a_project_keeps_its_last_whole_save_and_counts_on_from_it(tmp_path):
    with expecting_a_kill():
        count_up(2, tmp_path, 9, dies_in="checkpoint_3/optimizer")
    assert count_up(1, tmp_path, 5)[0] == {3} and os.listdir(tmp_path / "checkpoints") == ["checkpoint_4"]
    first, again = (count_up(3, tmp_path, 5) for _ in range(2))
    assert first == again and first[0] == {5} and len(set(first[1])) == 3


def test_a_script_may_save_on_its_first_rank_alone(tmp_path):
    resume = partial(count_up, folder=tmp_path, is_project=False)
    assert resume(2, until=2)[0] == {0} and resume(3, until=2)[0] == {2}
