"""The real Trainer, accelerate and Lightning resume straight from a real S3 server."""

import os
import shutil
import tempfile

import pytest
from transformers import Trainer

from tests.support import trl_jobs
from tests.support.back_ends import accelerated, train
from tests.support.lightning_jobs import fit
from tools.ranks import RankError, torch


class Noisy(Trainer):
    """Its losses depend on the random state, which the Trainer reads by itself."""

    def compute_loss(self, *args, **kwargs):
        return super().compute_loss(*args, **kwargs) * (1 + torch.rand(()))


@pytest.mark.parametrize(
    ("old", "new", "world"), [("zero2", "zero3", 3), ("zero2", "ddp", 1), ("ddp", "ddp", 2), ("sharded", "sharded", 3)]
)
def test_the_trainer_goes_on_as_the_uninterrupted_run(old, new, world, bucket, tmp_path, monkeypatch):
    kind = Noisy if world == 2 else Trainer
    expected = train(old, 2, tmp_path / "old", trainer_class=kind)[0]
    url = bucket.upload(tmp_path / "old/checkpoint-3")
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    bucket.proxy.fail = bucket.proxy.cut = 0.05
    assert train(new, world, tmp_path / "new", resume=url, trainer_class=kind)[0] == pytest.approx(expected, abs=1e-5)
    assert not [name for name in os.listdir(tmp_path / "temporary") if name.startswith("unickpt")]


def test_what_the_trainer_cannot_take_from_a_url_is_named(bucket, tmp_path):
    class Own(Trainer):
        def _load_from_checkpoint(self, *args):
            pass

    train("ddp", 1, tmp_path / "old")
    run = bucket.upload(tmp_path / "old")
    for url, kind, cause in [
        (f"{run}/checkpoint-4", Trainer, "checkpoint-4: does not exist"),
        (f"{run}/checkpoint-3", Own, "Own, which has a _load_from_checkpoint of its own"),
    ]:
        with pytest.raises(RankError, match=cause):
            train("ddp", 1, tmp_path / "new", resume=url, trainer_class=kind)


@pytest.mark.parametrize(("old", "new"), [("zero", "zero"), ("fsdp", "ddp")])
def test_accelerate_goes_on_as_the_uninterrupted_run(old, new, bucket, tmp_path):
    expected = accelerated(old, 2, tmp_path / "old", resumes=False)
    url = bucket.upload(tmp_path / "old")
    assert accelerated(new, 3, url, resumes=True) == pytest.approx(expected[3:], abs=1e-5)


def test_accelerate_takes_an_engines_options_as_from_a_disk(bucket, tmp_path):
    accelerated("zero", 2, tmp_path / "old", resumes=False)
    url = bucket.upload(tmp_path / "old")
    whole, *parts = (
        accelerated("zero", 1, folder, True, load_module_only=only)
        for folder, only in [(url, False), (url, True), (shutil.copytree(tmp_path / "old", tmp_path / "new"), True)]
    )
    assert parts[0] == parts[1] != pytest.approx(whole, abs=1e-5)


def test_accelerate_finds_the_last_save_of_a_project(bucket, tmp_path):
    expected = accelerated("ddp", 1, tmp_path / "old", resumes=False, is_project=True)
    url = bucket.upload(tmp_path / "old")
    assert accelerated("ddp", 1, url, resumes=True, is_project=True) == pytest.approx(expected[3:], abs=1e-5)


@pytest.mark.parametrize(
    ("back_end", "lost", "cause"),
    [
        ("zero", "scheduler.bin", "s3://.*holds no learning rate scheduler"),
        ("ddp", "model.safetensors", "s3://.*not its weights"),
        ("ddp", "custom_checkpoint_0.pkl", "custom checkpoints in folder .*copy-of-s3_checkpoints_"),
    ],
)
def test_accelerate_refuses_half_an_upload(back_end, lost, cause, bucket, tmp_path):
    accelerated(back_end, 1, tmp_path / "old", resumes=False)
    (tmp_path / "old" / lost).unlink()
    with pytest.raises(RankError, match=cause):
        accelerated(back_end, 1, bucket.upload(tmp_path / "old"), resumes=True)


def test_the_trainer_under_zero_refuses_an_upload_without_its_scheduler(bucket, tmp_path):
    train("zero2", 1, tmp_path / "old")
    (tmp_path / "old/checkpoint-3/scheduler.pt").unlink()
    with pytest.raises(RankError, match="holds no learning rate scheduler"):
        train("zero2", 1, tmp_path / "new", resume=bucket.upload(tmp_path / "old/checkpoint-3"))


def test_what_only_the_trainer_reads_is_sent_to_a_disk(bucket, tmp_path):
    train("ddp", 1, tmp_path / "old", "named lora")
    with pytest.raises(RankError, match="folder of its own.*\n.*copy on a disk"):
        train("ddp", 1, tmp_path / "new", "named lora", bucket.upload(tmp_path / "old/checkpoint-3"))


@pytest.mark.parametrize("back_end", ["ddp", "zero", "fsdp"])
def test_accelerate_saves_to_a_url(back_end, bucket, tmp_path):
    expected = accelerated(back_end, 2, bucket / "saved", resumes=False)
    assert accelerated(back_end, 3, bucket / "saved", resumes=True) == pytest.approx(expected[3:], abs=1e-5)
    assert not os.listdir(tmp_path)


def test_the_trainer_refuses_a_url_as_its_folder_before_it_makes_one(bucket, tmp_path):
    with pytest.raises(RankError, match="would take this URL for a local folder.*--mirror"):
        train("ddp", 1, bucket / "run")
    assert not os.listdir(tmp_path)


def test_lightning_goes_on_as_the_uninterrupted_run(bucket, tmp_path):
    original = fit(2, 2, tmp_path / "original")
    resumed = fit(3, 3, tmp_path / "resumed", bucket.upload(tmp_path / "original/epoch=0.ckpt"))
    assert resumed == pytest.approx({step: original[step] for step in (3, 4, 5)}, abs=1e-5)


def test_grpo_goes_on_as_the_uninterrupted_run(bucket, tmp_path):
    expected = trl_jobs.train("grpo", 1, tmp_path / "old")[0]
    url = bucket.upload(tmp_path / "old/checkpoint-2")
    assert trl_jobs.train("grpo", 1, tmp_path / "new", resume=url)[0] == pytest.approx(expected, abs=1e-6)
