"""Jobs with modules, optimizers and schedulers of their own."""

from collections import defaultdict

import numpy as np
import pytest

import unickpt
from tests.support.files import tag_of
from tools.ranks import deepspeed, launch, torch

nn = torch.nn


def layers():
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 6))


def run(
    folder, load=None, *, dp=1, stage=1, model=layers, optimizer=torch.optim.AdamW, scheduler=None, order=1, **save
):
    """Each rank's last loss and its weights, three steps after the save or the load. Or the refusal."""

    def train(engine):
        for _ in range(3):
            x = torch.randn(4, 6, generator=torch.Generator().manual_seed(engine.global_steps))
            engine.backward(loss := (engine(x) - x).square().mean())
            engine.step()
        return loss.item()

    def work():
        torch.manual_seed(2 if load else 1)
        module = model()
        groups = [{"params": [p for p in module.parameters() if p.dim() == n], "lr": 0.01 * n} for n in (1, 2)[::order]]
        config = {"train_micro_batch_size_per_gpu": 4, "zero_allow_untested_optimizer": True, "gradient_clipping": 0.0}
        config["zero_optimization"] = {"stage": stage, "reduce_bucket_size": 1000}
        engine = deepspeed.initialize(model=module, optimizer=optimizer(groups), lr_scheduler=scheduler, config=config)[
            0
        ]
        try:
            load(engine, str(folder)) if load else (train(engine), engine.save_checkpoint(str(folder), **save))
        except unickpt.UnickptError as error:
            return error
        loss = train(engine)
        with deepspeed.zero.GatheredParameters(list(module.parameters())):
            return np.concatenate([[loss], *(p.detach().numpy().ravel() for p in module.parameters())])

    return launch(dp, work)


def assert_close(found, expected):
    np.testing.assert_allclose(found[0], expected[0], atol=2e-6)


class RankAware(nn.Linear):
    """As with BatchNorm's statistics, the ranks come to differ."""

    calls = 0

    def __init__(self):
        super().__init__(6, 6)
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x):
        self.total += 0.1 * torch.distributed.get_rank()
        self.calls += torch.distributed.get_rank()
        return super().forward(x) * (1 + self.total.item()) + 0.01 * self.calls

    def get_extra_state(self):
        return self.calls

    def set_extra_state(self, state):
        self.calls = state


def test_each_zero3_rank_gets_its_own_buffers_and_extra_state(tmp_path):
    job = {"dp": 2, "stage": 3, "model": RankAware}
    expected = run(tmp_path, **job)
    np.testing.assert_array_equal(run(tmp_path, unickpt.load, **job), expected)
    assert any("DP rank 0's" in warning for warning in unickpt.convert(tmp_path, to="universal").warnings)


class Wrapping(torch.optim.Optimizer):
    """As timm's Lookahead does, it leaves the state to the optimizer inside."""

    def __init__(self, groups):
        self.inner, self.state = torch.optim.AdamW(groups), defaultdict(dict)
        self.param_groups, self.defaults = self.inner.param_groups, self.inner.defaults

    def step(self):
        self.inner.step()

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state_dict):
        self.inner.load_state_dict(state_dict)
        self.param_groups = self.inner.param_groups


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_a_wrapper_gets_its_state_on_another_layout(stage, tmp_path):
    expected = run(tmp_path, dp=2, optimizer=Wrapping)
    assert_close(run(tmp_path, unickpt.load, stage=stage, optimizer=Wrapping), expected)


class AveragingInGroup(torch.optim.AdamW):
    def step(self):
        super().step()
        for group in self.param_groups:
            group["average"] = [parameter.detach().clone() for parameter in group["params"]]


@pytest.mark.parametrize("stage", [0, 1])
def test_state_for_each_element_in_a_group_is_not_cut(stage, tmp_path):
    expected = run(tmp_path, stage=stage, optimizer=AveragingInGroup)
    assert_close(run(tmp_path, unickpt.load, stage=stage, optimizer=AveragingInGroup), expected)
    error = run(tmp_path, unickpt.load, dp=2, optimizer=AveragingInGroup)[0]
    assert isinstance(error, unickpt.UnsupportedCheckpointError) and "average" in str(error)


@pytest.mark.parametrize(("old", "new"), [(torch.optim.AdamW, torch.optim.Adam), (torch.optim.Adam, torch.optim.AdamW)])
def test_weight_decay_keeps_the_kind_that_deepspeeds_load_gives_it(old, new, tmp_path):
    run(tmp_path, optimizer=lambda groups: old(groups, weight_decay=0.5))
    expected = run(tmp_path, deepspeed.DeepSpeedEngine.load_checkpoint, optimizer=new)
    assert_close(run(tmp_path, unickpt.load, optimizer=new), expected)


class Peaks:
    def __init__(self, optimizer):
        self.optimizer, self.count, self.peaks = optimizer, 0, [group["lr"] for group in optimizer.param_groups]

    def step(self):
        self.count += 1
        for group, peak in zip(self.optimizer.param_groups, self.peaks, strict=True):
            group["lr"] = peak / self.count

    def state_dict(self):
        return {"count": self.count, "peaks": self.peaks}

    def load_state_dict(self, state):
        vars(self).update(state)


def test_a_schedulers_own_lists_follow_the_groups(tmp_path):
    expected = run(tmp_path, scheduler=Peaks)
    assert_close(run(tmp_path, unickpt.load, scheduler=Peaks, order=-1), expected)


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_the_client_may_save_its_own_count_of_steps(stage, tmp_path):
    run(tmp_path, stage=stage, client_state={"global_steps": 1})
    assert len(unickpt.open(tag_of(tmp_path), weights_only=True)) == 4
    found = run(tmp_path, unickpt.load, stage=stage)
    if stage:  # the model file looks just like one of another step
        assert "global_steps of its own" in str(found[0])
    else:
        assert_close(found, run(tmp_path, deepspeed.DeepSpeedEngine.load_checkpoint, stage=stage))
