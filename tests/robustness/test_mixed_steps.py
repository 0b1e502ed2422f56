"""Folders with files from two steps of one run, under one tag."""

import shutil

import pytest
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict

import unickpt
from tests.support import jobs
from tests.support.jobs import Job
from tools.ranks import launch, torch

JOBS = [
    Job(stage=2, dtype="bf16"),
    Job(stage=3),
    Job(stage=3, optimizer="sgd"),
    Job(stage=3, optimizer="apex"),
    Job("gpt", pp=2, dp=1, features=("frozen",)),
    Job("gpt", tp=2, dp=1, dtype="bf16opt"),
    Job("gpt", dp=2),
    Job("moe", ep=2, stage=2),
]


def two_saves(job, folder, tag="last", constant_rate=False, between=lambda engine: None):
    def work():
        engine = jobs.start(job, seed=1)
        if constant_rate:
            engine.lr_scheduler = None
        for name, steps in (("early", 3), ("late", 5)):
            jobs.train(engine, job, steps)
            engine.save_checkpoint(str(folder / name), tag=tag)
            between(engine)

    launch(job.world, work)
    return (next(path for path in (folder / name).iterdir() if path.is_dir()) for name in ("early", "late"))


def passing_mixtures(one, other, scratch, **options):
    """Each file by itself, then all of one kind, in either direction."""
    names = sorted(path.name for path in one.iterdir())
    kinds = [[name for name in names if word in name] for word in ("optim_states", "model_states", "layer_")]
    passing = []
    for base, donor in ((one, other), (other, one)):
        for mixed in [[name] for name in names] + [kind for kind in kinds if kind]:
            if any((base / name).read_bytes() != (donor / name).read_bytes() for name in mixed):
                folder = shutil.copytree(base, scratch / base.name)
                for name in mixed:
                    shutil.copy(donor / name, folder)
                passing += [mixed] if unickpt.verify(folder, **options).ok else []
                shutil.rmtree(folder)
    return passing


@pytest.mark.parametrize("job", JOBS, ids=str)
def test_no_mixture_passes(job, tmp_path):
    early, late = two_saves(job, tmp_path)
    report = unickpt.verify(late, rules=job.rules)
    assert (report.problems, [warning for warning in report.warnings if "different saves" in warning]) == ([], [])
    assert passing_mixtures(early, late, tmp_path, rules=job.rules) == []


def test_without_zero_the_ep_ranks_optimizers_are_held_against_the_counters(tmp_path):
    early, late = two_saves(Job("moe", ep=2, stage=0), tmp_path)
    assert all("layer_" in name for mixed in passing_mixtures(early, late, tmp_path) for name in mixed)


def test_the_counters_alone_show_a_torn_save(tmp_path):
    early, late = two_saves(Job(stage=3), tmp_path, constant_rate=True)
    assert passing_mixtures(early, late, tmp_path) == []


@pytest.mark.parametrize(
    ("job", "tag", "constant_rate", "warns"),
    [(Job(stage=2), "last", True, False), (Job(stage=3), "last", False, False), (Job(stage=3), None, True, True)],
    ids=str,
)
def test_an_optimizer_that_was_started_afresh_is_no_mixture(job, tag, constant_rate, warns, tmp_path):
    _, late = two_saves(job, tmp_path, tag, constant_rate, lambda engine: engine.optimizer.optimizer.state.clear())
    report = unickpt.verify(late)
    assert report.ok and any("reset its optimizer in mid-run" in warning for warning in report.warnings) == warns


def test_a_dcp_file_of_another_step(tmp_path):
    def work():
        model = torch.nn.Sequential(*(torch.nn.Linear(6, 6) for _ in range(5)))
        optimizer = torch.optim.AdamW(model.parameters())
        for name, steps in (("early", 3), ("late", 5)):
            for _ in range(steps):
                model(torch.ones(6)).sum().backward()
                optimizer.step()
            state = dict(zip(("model", "optim"), get_state_dict(model, optimizer), strict=True))
            dcp.save(state, checkpoint_id=tmp_path / name / "step")

    launch(2, work)
    assert unickpt.verify(tmp_path / "late/step").ok
    shutil.copy(tmp_path / "early/step/__1_0.distcp", tmp_path / "late/step")
    with pytest.raises(unickpt.DamagedCheckpointError, match="optimizer step [38].*different saves"):
        unickpt.open(tmp_path / "late/step")


@pytest.mark.parametrize(("counter", "outcome"), [(3, "fine"), (2, "problem"), (8, "warning")])
def test_a_trainers_step_is_held_against_its_optimizer(counter, outcome, tmp_path):
    model = torch.nn.Linear(3, 3)
    optimizer = torch.optim.AdamW(model.named_parameters())
    for _ in range(3):
        model(torch.ones(3)).sum().backward()
        optimizer.step()
    for name, state in {"model": model.state_dict(), "optim": optimizer.state_dict()}.items():
        torch.save(state, tmp_path / f"{name}.pt")
    torch.save({"global_step": counter}, tmp_path / "train.pt")
    report = unickpt.verify(tmp_path)
    assert (bool(report.problems), bool(report.warnings)) == (outcome == "problem", outcome == "warning")
