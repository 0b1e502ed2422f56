"""Judges by DeepSpeed's own load on real ranks, and a further step."""

from pathlib import Path
from types import SimpleNamespace

from deepspeed.runtime.lr_schedules import WarmupLR

from tests.support import jobs, snapshot
from tests.sweep.truth import assert_logits, assert_resumed, assert_weights
from tools.ranks import deepspeed, launch, torch

STOCK_LOAD = deepspeed.DeepSpeedEngine.load_checkpoint  # before any test installs the plugin
SCHEDULERS = {
    "LambdaLR": lambda optimizer: torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step)),
    "StepLR": lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 100),
    "WarmupLR": WarmupLR,
    None: None,
}


def _take(engine, job):
    """`snapshot.take` wants a scheduler of torch's."""
    scheduler = engine.lr_scheduler
    position = getattr(scheduler, "last_epoch", getattr(scheduler, "last_batch_iteration", None))
    engine.lr_scheduler = SimpleNamespace(last_epoch=position)
    taken, engine.lr_scheduler = snapshot.take(engine, job), scheduler
    taken.state["samples"] = engine.global_samples
    return taken


def judge(chain, result):
    sample, step, truth, job = chain.sample, chain.last, chain.truth, chain.last.job
    architecture = chain.architecture
    is_universal = step.to == "universal"

    def groups_of(model):
        """With torch's default settings, so that a lost one shows. An elastic checkpoint saves none."""
        groups = architecture.groups(model)
        if "no settings" in sample.traits:
            for group, names in zip(groups, architecture.names, strict=True):
                group |= {key: truth.options[names[0]][key] for key in ("lr", "weight_decay")}
        return groups

    def work():
        model = architecture.build(job)
        engine = deepspeed.initialize(
            model=model,
            model_parameters=list(model.parameters()),
            optimizer=lambda _: jobs.OPTIMIZERS[job.optimizer](groups_of(model)),
            lr_scheduler=SCHEDULERS[sample.scheduler] if step.has_optimizer else None,
            config=job.ds_config() | {"checkpoint": {"load_universal": is_universal}},
        )[0]
        how = {"load_optimizer_states": False} if is_universal else {"load_module_only": True}
        assert STOCK_LOAD(engine, str(Path(result.destination).parent), **{} if step.has_optimizer else how)[0]
        before = _take(engine, job)
        architecture.step(engine, job)
        return before, _take(engine, job), None

    run = jobs.collect(job, None, launch(job.world, work, timeout=60))
    if chain.is_merged:
        return assert_logits(architecture.logits(run.before.working), truth)
    assert_weights(run.before.working, truth, job.dtype)
    if step.has_optimizer:
        assert_resumed(run.before, run.after, truth)
        state = run.before.state
        found = state["counters"][0], state["samples"], state["scheduler"], (state["loss scale"] or [None])[0]
        for name, value in zip(("steps", "samples", "schedule", "loss_scale"), found, strict=True):
            assert getattr(truth, name) in (None, value), f"{name} is {value}, and was {getattr(truth, name)}"
        assert {name: state[name] for name in truth.calls} == truth.calls
