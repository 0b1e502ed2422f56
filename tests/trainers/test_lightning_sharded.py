"""Lightning and Fabric keep all but the model and the optimizers in meta.pt, beside their DCP."""

import lightning
import pytest
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import fully_shard

import unickpt
from tests.support.lightning_jobs import Model
from tools.ranks import launch, torch


class Sharded(Model):
    def configure_model(self):
        if self._trainer and isinstance(self.trainer.strategy, ModelParallelStrategy):
            fully_shard(self.layers, mesh=self.device_mesh["data_parallel"])


def fit(world, steps, save=None, resume=None):
    def work():
        torch.manual_seed(2 if resume else 1)
        strategy = ModelParallelStrategy(data_parallel_size=world, tensor_parallel_size=1) if world > 1 else "auto"
        quiet = {"logger": False, "enable_checkpointing": False, "plugins": [TorchElasticEnvironment()]}
        trainer = lightning.Trainer(accelerator="cpu", devices=world, strategy=strategy, max_steps=steps, **quiet)
        trainer.fit(model := Sharded(width=6), torch.utils.data.DataLoader(torch.zeros(40)), ckpt_path=resume)
        if save:
            trainer.save_checkpoint(save)
        return model.losses

    return launch(world, work, join=False)[0]


def test_a_sharded_save_goes_on_with_its_step_schedule_and_hyperparameters(tmp_path):
    expected = list(fit(2, 6).values())[3:]
    fit(2, 3, save=tmp_path / "sharded.ckpt")
    result = unickpt.convert(tmp_path / "sharded.ckpt", tmp_path / "one.ckpt", to="lightning")
    assert not result.warnings and Sharded.load_from_checkpoint(tmp_path / "one.ckpt").hparams.width == 6
    assert fit(1, 6, resume=tmp_path / "one.ckpt") == pytest.approx(dict(enumerate(expected, 3)), abs=1e-5)

    optimizer = torch.optim.AdamW((model := Model(width=6)).parameters(), lr=1)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
    _, client = unickpt.load(model, tmp_path / "sharded.ckpt", optimizer=optimizer, lr_scheduler=scheduler)
    assert (client["global_step"], client["hyper_parameters"], scheduler.last_epoch) == (3, {"width": 6}, 3)
    assert optimizer.param_groups[0]["lr"] == 0.025


def test_fabrics_client_state_and_schedule_come_back(tmp_path):
    def build(seed):
        torch.manual_seed(seed)
        return torch.nn.Sequential(torch.nn.Linear(4, 4))

    def with_optimizer(model):
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
        return optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)

    def train(model, optimizer, scheduler):
        for _ in range(3):
            (loss := model(torch.eye(4)).square().mean()).backward()
            for action in (optimizer.step, scheduler.step, optimizer.zero_grad):
                action()
        return loss.item()

    def work():
        strategy = lightning.fabric.strategies.ModelParallelStrategy(
            lambda model, mesh: fully_shard(model, mesh=mesh["data_parallel"]), 2, 1
        )
        plugins = [TorchElasticEnvironment()]
        (fabric := lightning.Fabric(accelerator="cpu", devices=2, strategy=strategy, plugins=plugins)).launch()
        optimizer, scheduler = with_optimizer(model := fabric.setup_module(build(1)))
        train(model._forward_module, optimizer, scheduler)
        state = {"model": model, "optimizer": fabric.setup_optimizers(optimizer), "scheduler": scheduler, "step": 3}
        fabric.save(tmp_path / "save", state)
        return train(model._forward_module, optimizer, scheduler)

    expected = launch(2, work, join=False)[0]
    optimizer, scheduler = with_optimizer(model := build(2))
    assert unickpt.load(model, tmp_path / "save", optimizer=optimizer, lr_scheduler=scheduler)[1]["step"] == 3
    assert train(model, optimizer, scheduler) == pytest.approx(expected, abs=1e-6)
