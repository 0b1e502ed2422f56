"""The save folder of Composer's own Trainer is a run like any other."""

import importlib
import json
import sys
import zlib
from pathlib import Path
from types import ModuleType
from unittest.mock import MagicMock

import numpy as np
import pytest
import transformers  # noqa: F401  It must not see the stand-in for torchvision.

import unickpt
from tools.ranks import launch, torch
from unickpt.containers import torch_load

INSTALLED = Path(sys.prefix) / "composer"
pytestmark = pytest.mark.skipif(not INSTALLED.exists(), reason="`make test` installs Composer")
UNUSED = "mcli torchvision torchvision.datasets torchvision.utils torchvision.ops torchvision.transforms"
UNUSED += " torchvision.transforms.functional torchvision.models torchvision.models.resnet"
INPUTS = torch.randn(48, 4, generator=torch.Generator().manual_seed(0))
LABELS = INPUTS[:, :3].argmax(1)


def build(seed):
    torch.manual_seed(seed)
    model = torch.nn.Linear(4, 3)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    return model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.5)


def fit(folder, with_average=False):
    """It saves after 4, 8 and 12 batches."""

    def work():
        import torchmetrics  # noqa: F401

        sys.path.append(str(INSTALLED))
        sys.modules.update({name: MagicMock(__spec__=MagicMock()) for name in UNUSED.split()})
        import composer

        algorithms = None
        if with_average:  # the other algorithms need more of torchvision
            sys.modules["composer.algorithms"] = package = ModuleType("composer.algorithms")
            package.__getattr__ = lambda name: type(name, (), {}) if name[0].isupper() else getattr(object, name)
            package.__path__ = [str(INSTALLED / "composer/algorithms")]
            algorithms = importlib.import_module("composer.algorithms.ema").EMA("2ba", update_interval="1ba")
        model, optimizer, scheduler = build(1)
        composer.Trainer(
            model=composer.models.ComposerClassifier(model, num_classes=3),
            optimizers=optimizer,
            algorithms=algorithms,
            schedulers=scheduler,
            step_schedulers_every_batch=True,
            train_dataloader=torch.utils.data.DataLoader(list(zip(INPUTS, LABELS, strict=True)), batch_size=4),
            max_duration="12ba",
            save_folder=str(folder),
            save_interval="4ba",
            progress_bar=False,
        ).fit()

    launch(1, work, join=False)
    return folder


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return fit(tmp_path_factory.mktemp("composer"))


def test_a_run_with_an_average_has_its_trained_weights_as_the_model(run, tmp_path):
    saved = fit(tmp_path / "run", with_average=True) / "ep0-ba8-rank0.pt"
    np.testing.assert_equal(*(unickpt.open(each).read("module.weight") for each in (saved, run / saved.name)))
    average = unickpt.open(unickpt.convert(saved, tmp_path / "ema", to="safetensors", ema=True))
    in_the_models_place = torch_load.load(str(saved)).root["state"]["model"]["module.weight"].record.crc
    assert zlib.crc32(average.read("module.weight").tobytes()) == in_the_models_place


def test_its_saves_are_listed_and_its_link_is_followed(run, cli):
    checkpoint = unickpt.open(run)
    assert (checkpoint.global_steps, checkpoint.global_samples) == (12, 48)
    status, out, _ = cli("inspect", "--all", run, "--json")
    rows = json.loads(out)["checkpoints"]
    assert status == 0 and sorted(row["step"] for row in rows) == [4, 8, 12]


def test_a_copy_without_the_link_is_not_guessed_at(run, copy):
    ((folder := copy(run)) / "latest-rank0.pt").unlink()
    with pytest.raises(unickpt.AmbiguousCheckpointError, match="ep0-ba4-rank0.pt, ep0-ba8-rank0.pt"):
        unickpt.open(folder)


def test_a_job_resumes_from_the_newest_whole_save(run, copy):
    folder, expected = copy(run), unickpt.open(run).read("module.weight")
    (folder / "latest-rank0.pt").unlink()
    (folder / "latest-rank0.pt").symlink_to("ep0-ba8-rank0.pt")
    (newest := next(folder.glob("*-ba12-*"))).write_bytes(newest.read_bytes()[:5000])

    model, optimizer, scheduler = build(2)
    _, client = unickpt.load(model, folder, optimizer=optimizer, lr_scheduler=scheduler)
    assert client["global_steps"] == 8
    for inputs, labels in zip(INPUTS[32:].split(4), LABELS[32:].split(4), strict=True):
        torch.nn.functional.cross_entropy(model(inputs), labels).backward()
        for action in (optimizer.step, scheduler.step, optimizer.zero_grad):
            action()
    np.testing.assert_allclose(model.weight.detach(), expected, atol=1e-6)
