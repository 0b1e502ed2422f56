"""The real `transformers` Trainer resumes on another world size, through the launcher."""

import json
import os
import runpy
import sys
from pathlib import Path

import pytest

import unickpt.run
from tests.support import models
from tools.ranks import launch

SCRIPT = Path(__file__).parent / "scripts" / "train_with_trainer.py"


def train(world, output, *arguments, with_plugin=True):
    def work():
        os.environ.update(ACCELERATE_USE_CPU="false", HF_HUB_OFFLINE="1")
        sys.argv = [str(word) for word in (SCRIPT, output, *arguments)]
        unickpt.run.main(sys.argv) if with_plugin else runpy.run_path(sys.argv[0], run_name="__main__")

    launch(world, work, join=False)
    return json.loads((output / "losses.json").read_text())


@pytest.mark.parametrize(("method", "stages"), [("full", (2, 3)), ("full", (3, 1)), ("lora", (2, 2)), ("lora", (3, 3))])
def test_the_trainer_resumes_on_another_world_size(method, stages, tmp_path):
    from peft import get_peft_model  # noqa: F401 (imported once, not on every rank)
    from transformers import Trainer  # noqa: F401

    models.llama().save_pretrained(tmp_path / "base")
    original = train(2, tmp_path / "original", stages[0], method)
    resumed = train(3, tmp_path / "resumed", stages[1], method, tmp_path / "original" / "checkpoint-3")
    assert resumed == pytest.approx(original, abs=2e-4) and len(resumed) == 6
    assert not (tmp_path / "resumed" / "checkpoint-3").exists()
    ends = [unickpt.open(tmp_path / run / "checkpoint-6") for run in ("original", "resumed")]
    assert [end.layout.dp for end in ends] == [2, 3]
    for name in ends[0].param_groups[0]["params"]:
        assert ends[1].read(name, "exp_avg") == pytest.approx(ends[0].read(name, "exp_avg"), abs=1e-4)


@pytest.mark.parametrize(("method", "stage"), [("full", 3), ("lora", 3), ("qlora", 2)])
def test_a_reshaped_folder_resumes_as_it_stands(method, stage, tmp_path):
    models.llama().save_pretrained(tmp_path / "base")
    original = train(2, tmp_path / "original", 2, method)
    source, folder = tmp_path / "original" / "checkpoint-3", tmp_path / "reshaped" / "checkpoint-3"
    for force in (False, True):
        unickpt.reshape(source, folder, dp=3, zero_stage=stage, keep_layout=True, force=force)
    assert {path.name for path in folder.iterdir()} == {path.name for path in source.iterdir()} | {".unickpt-files"}
    assert train(3, tmp_path / "resumed", stage, method, folder, with_plugin=False) == pytest.approx(original, abs=2e-4)
