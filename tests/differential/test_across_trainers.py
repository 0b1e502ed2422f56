"""Every kind of source in every kind of job, against the uninterrupted run. Each cell draws its own job.

UNICKPT_DRAW=1 draws others.
"""

import os
import random
from dataclasses import replace
from itertools import product

import pytest

import unickpt
from tests.differential import cases
from tests.support import torch_jobs
from tests.support.optimizers import ELEMENT_WISE
from tools.ranks import launch

SOURCES = (
    "zero1",
    "zero3",
    "zero0",
    "plain file",
    "ddp file",
    "fsdp3 dcp",
    "hsdp ranks",
    "fsdp+tp dcp",
    "fsdp universal",
)
TARGETS = ("plain", "ddp", "fsdp", "hsdp", "fsdp+tp", "zero2")
FEATURES = ("tied", "frozen", "frozen in a group", "checkpointed", "compiled")
DRAW = os.environ.get("UNICKPT_DRAW", "0")


def draw(source, target):
    pick = random.Random(f"{source} {target} {DRAW}")
    # torch's own get_state_dict fails for others, or changes them.
    optimizers = ["adamw", "amsgrad", "rmsprop", "nadam"] if " " in source and "file" not in source else [*ELEMENT_WISE]
    return replace(
        torch_jobs.PLAIN,
        features=tuple(
            feature for feature in FEATURES if pick.random() < 0.3 and (source, feature) != ("zero3", "compiled")
        ),
        optimizer=pick.choice(optimizers),
        groups=pick.randint(1, 3),
        scheduler=pick.choice(list(cases.SCHEDULERS)),
    )


def save(case, source, folder):
    if source.startswith("zero"):
        return torch_jobs.by_deepspeed(replace(case, stage=int(source[-1])), folder)
    kind, how = source.split()
    if how != "universal":
        return torch_jobs.uninterrupted(case, kind, folder, how)
    expected = torch_jobs.uninterrupted(case, kind, folder.with_name("dcp"), "dcp")
    unickpt.convert(folder.with_name("dcp"), folder / "step3", to="universal")
    return expected


@pytest.mark.parametrize(
    ("source", "target"), [pair for pair in product(SOURCES, TARGETS) if not (pair[0][:4] == pair[1][:4] == "zero")]
)
def test_resume_in_another_trainer(source, target, tmp_path):
    print(case := draw(source, target))
    expected = save(case, source, folder := tmp_path / "saved")

    def in_deepspeed():
        engine = cases.start(case, seed=2)
        unickpt.load(engine, folder / "last.pt" if "file" in source else folder)
        return cases.train(engine, 0), cases.train(engine, 2)

    found = launch(2, in_deepspeed)[0] if target == "zero2" else torch_jobs.resumed(case, target, folder)
    torch_jobs.assert_goes_on(found, expected)
