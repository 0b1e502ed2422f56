"""Lightning's DeepSpeed strategy resumes on another world size."""

import lightning
import pytest

import unickpt
from tests.support.lightning_jobs import Model, fit
from tools.ranks import launch, torch


def test_lightning_resumes_on_another_world_size(tmp_path):
    original = fit(2, 2, tmp_path / "original")
    resumed = fit(3, 3, tmp_path / "resumed", tmp_path / "original" / "epoch=0.ckpt")
    assert resumed == pytest.approx({step: original[step] for step in (3, 4, 5)}, abs=1e-5)
    unickpt.reshape(tmp_path / "original" / "epoch=0.ckpt", tmp_path / "new.ckpt", dp=3, zero_stage=3, keep_layout=True)
    assert fit(3, 3, tmp_path / "reshaped", tmp_path / "new.ckpt", with_plugin=False) == resumed


def test_one_file_loads_as_a_module_and_resumes_without_deepspeed(tmp_path):
    original = fit(2, 3, tmp_path / "original")
    single = unickpt.convert(
        tmp_path / "original" / "epoch=0.ckpt", tmp_path / "single.ckpt", to="lightning"
    ).destination

    def work():
        model = Model.load_from_checkpoint(single)
        x = torch.randn(4, 5, generator=torch.Generator().manual_seed(3))
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=2, enable_checkpointing=False, logger=False)
        trainer.fit(fresh := Model(width=7), torch.utils.data.DataLoader(torch.zeros(3)), ckpt_path=single)
        return (model.layers(x) - x.flip(1)).square().mean().item(), fresh.losses

    loss, resumed = launch(1, work, join=False)[0]
    assert loss == pytest.approx(original[3], abs=1e-6)
    assert resumed == pytest.approx({step: original[step] for step in (3, 4, 5)}, abs=1e-5)
    assert unickpt.diff(tmp_path / "original" / "epoch=0.ckpt", single).differences == []


def test_a_run_that_lightning_did_not_save_continues_from_its_step(tmp_path):
    def fit_from(path=None):
        torch.manual_seed(2 if path else 1)
        trainer = lightning.Trainer(accelerator="cpu", max_steps=6, enable_checkpointing=False, logger=False)
        trainer.fit(model := Model(width=7), torch.utils.data.DataLoader(torch.zeros(9)), ckpt_path=path)
        return model.losses

    def work():
        torch.manual_seed(1)
        model = Model(width=7)
        optimizer = torch.optim.AdamW(model.named_parameters(), lr=0.05)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
        for step in range(3):
            x = torch.randn(4, 5, generator=torch.Generator().manual_seed(step))
            optimizer.zero_grad()
            (model.layers(x) - x.flip(1)).square().mean().backward()
            optimizer.step(), scheduler.step()
        parts = {"model": model, "optimizer": optimizer, "lr_scheduler": scheduler}
        torch.save({key: part.state_dict() for key, part in parts.items()}, tmp_path / "plain.pt")
        return fit_from(), fit_from(unickpt.convert(tmp_path / "plain.pt", to="lightning").destination)

    original, resumed = launch(1, work, join=False)[0]
    assert resumed == pytest.approx({step: original[step] for step in (3, 4, 5)}, abs=1e-6)


def test_a_checkpoint_that_only_one_node_has_leaves_no_rank_waiting(tmp_path):
    original = fit(2, 2, tmp_path / "node0")
    resumed = fit(2, 2, tmp_path / "resumed", tmp_path / "node{}/epoch=0.ckpt")
    assert resumed == pytest.approx({step: original[step] for step in (3, 4, 5)}, abs=1e-5)
