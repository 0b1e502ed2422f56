"""ZeRO-3 with its optimizer on NVMe, through DeepSpeed's real async_io. The oracle is the run that went on."""

import os
from functools import partial

import numpy as np
import pytest

import unickpt
from tests.support import hub
from tools import libaio
from tools.ranks import launch, torch

pytestmark = [
    pytest.mark.wide,  # DeepSpeed compiles async_io for minutes
    pytest.mark.skipif(not libaio.FOLDER.exists(), reason="`make test` installs libaio"),
]


def job(folder, seed, saves=None, loads=None, on_nvme=True):
    """Its matrices are large enough to be swapped, and its biases are not. Returns three losses."""
    os.environ.update(libaio.ENVIRONMENT)
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(900, 900), torch.nn.Tanh(), torch.nn.Linear(900, 900))
    offload = {"offload_optimizer": {"device": "nvme", "nvme_path": str(folder)}} if on_nvme else {}
    settings = {"zero_force_ds_cpu_optimizer": False}
    engine = hub.engine(model, stage=3 if on_nvme else 2, settings=settings, sub_group_size=10**5, **offload)

    def step():
        data = torch.randn(4, 900, generator=torch.Generator().manual_seed(engine.global_steps))
        engine.backward(loss := (engine(data) - data).square().mean())
        engine.step()
        return loss.item()

    for _ in range(3 if saves else seed - 2):  # so that a job may have state of its own before the load
        step()
    if saves:
        engine.save_checkpoint(saves)
    else:
        unickpt.load(engine, loads)
    return [step() for _ in range(3)]


def test_a_run_with_nvme_offload_goes_on_with_and_without_it_on_any_world_size(tmp_path):
    expected = launch(2, lambda: job(tmp_path / "first", 1, saves=tmp_path / "run"), timeout=900)[0]
    assert len(list((tmp_path / "run").rglob("*.swp"))) == 12 and unickpt.verify(tmp_path / "run").ok
    assert not unickpt.open(tmp_path / "run").warnings
    unickpt.reshape(
        tmp_path / "run", tmp_path / "plain/step", dp=1, zero_stage=1, ds_config={"zero_optimization": {"stage": 1}}
    )
    for number, (ranks, seed, source, on_nvme) in enumerate(
        [(2, 2, "run", True), (1, 3, "run", True), (3, 2, "run", False), (2, 3, "plain", True)]
    ):
        work = partial(job, tmp_path / str(number), seed, loads=tmp_path / source, on_nvme=on_nvme)
        np.testing.assert_allclose(launch(ranks, work)[0], expected, rtol=1e-5)
