"""A plain torch job, with no process group, resumes what DeepSpeed saved."""

from types import SimpleNamespace

import numpy as np
import pytest

import unickpt
from tests.support import jobs, models
from tests.support.jobs import Job
from tools import gpt
from tools.ranks import launch, torch
from unickpt.live.adapters import registry as trainers
from unickpt.live.adapters.base import Adapter, RankCoordinates
from unickpt.live.model.tensors import survey
from unickpt.live.optim.partitions import OptimizerAdapter


class PlainTorch(Adapter):
    @classmethod
    def of(cls, job, request):
        live = survey(job.model)
        optimizer = OptimizerAdapter(job.optimizer, live)
        return cls(unickpt.Layout(zero_stage=None), RankCoordinates(), live, optimizer, job.scheduler)


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_a_new_adapter_resumes_a_deepspeed_run(stage, original, monkeypatch):
    saved = Job(stage=stage, features=("frozen", "extra"))
    run = original(saved)
    monkeypatch.setattr(trainers, "ADAPTERS", [*trainers.ADAPTERS, lambda job: PlainTorch])

    def work():
        model = models.build(saved, seed=2)
        optimizer = torch.optim.AdamW(jobs.parameter_groups(model, saved))
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + 0.2 * step))
        _, client = unickpt.load(SimpleNamespace(model=model, optimizer=optimizer, scheduler=scheduler), run.folder)
        for _ in range(jobs.FURTHER_STEPS):
            tokens, targets = gpt.batch(gpt.Sizes(vocabulary=models.VOCABULARY), scheduler.last_epoch, 4)
            optimizer.zero_grad()
            gpt.loss(model(tokens), targets).backward()
            optimizer.step()
            scheduler.step()
        return client, {name: parameter.detach().numpy() for name, parameter in model.named_parameters()}

    ((client, weights),) = launch(1, work, join=False)
    assert client == jobs.CLIENT_STATE
    for name, found in weights.items():
        np.testing.assert_allclose(found, run.after.working[name], atol=1e-5, err_msg=name)
