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
