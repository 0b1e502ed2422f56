"""Runs of real Lightning with its DeepSpeed strategy."""

import os

import lightning
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy

import unickpt
from tools.ranks import launch, torch


class OnCpu(DeepSpeedStrategy):
    """The strategy refuses any accelerator but CUDA, and needs nothing else of it."""

    setup_environment = DDPStrategy.setup_environment
    root_device = torch.device("cpu", 0)


class Model(lightning.LightningModule):
    def __init__(self, width):
        super().__init__()
        self.save_hyperparameters()
        self.layers = torch.nn.Sequential(torch.nn.Linear(5, width), torch.nn.Tanh(), torch.nn.Linear(width, 5))
        self.losses = {}

    def training_step(self, batch):
        """Every rank gets the same batch."""
        x = torch.randn(4, 5, generator=torch.Generator().manual_seed(self.global_step))
        loss = (self.layers(x) - x.flip(1)).square().mean()
        self.losses[self.global_step] = loss.item()
        return loss

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.05)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5), "interval": "step"}]


def fit(world, stage, folder, resume=None, with_plugin=True):
    def work():
        torch.manual_seed(2 if resume else 1)
        lightning.pytorch.strategies.deepspeed._validate_device_index_selection = lambda devices: None
        if with_plugin:
            unickpt.install()
        buckets = {"allgather_bucket_size": 10**5, "reduce_bucket_size": 10**5, "overlap_comm": False}
        environment = TorchElasticEnvironment()
        strategy = OnCpu(stage=stage, process_group_backend="gloo", cluster_environment=environment, **buckets)
        saver = lightning.pytorch.callbacks.ModelCheckpoint(folder, "{epoch}", save_top_k=-1)
        trainer = lightning.Trainer(
            accelerator="cpu", devices=world, strategy=strategy, max_epochs=2, callbacks=saver, logger=False
        )
        model, own = Model(width=7), resume and str(resume).format(os.environ["RANK"])
        trainer.fit(model, torch.utils.data.DataLoader(torch.zeros(3 * world)), ckpt_path=own)
        return model.losses

    return launch(world, work, join=False)[0]
