"""A job that is given its run's folder resumes from the newest whole save."""

import json
import os
import shutil
from contextlib import nullcontext

import pytest
import torch.distributed.checkpoint as dcp

import unickpt
from tests.support import fsdp, jobs
from tests.support.files import digests, flip_data_bit
from tests.support.jobs import Job
from tests.support.kills import die_writing, expecting_a_kill
from tools.ranks import RankError, launch, torch

JOB = Job(stage=2)


def save_steps(folder, steps, job=JOB, dies_in=None, has_plugin=True, **options):
    def work():
        engine = jobs.start(job, seed=1)
        if has_plugin:
            unickpt.install()
            engine.load_checkpoint(str(folder))
        for step in steps:
            jobs.train(engine, job, step - engine.global_steps)
            if dies_in and step == steps[-1]:
                die_writing(dies_in)
            engine.save_checkpoint(str(folder), **options)

    launch(job.world, work)


def kill_in_last(folder, steps, job=JOB, dies_in="rank_1_mp_rank_00_optim", **options):
    with expecting_a_kill():
        save_steps(folder, steps, job, dies_in, **options)


def list_complete(cli, run):
    rows = json.loads(cli("inspect", run, "--all", "--json")[1])["checkpoints"]
    return [row["name"] for row in rows if row["complete"]]


@pytest.mark.parametrize("has_plugin", [True, False])
@pytest.mark.parametrize("save_latest", [True, False])
def test_a_torn_save_is_skipped_and_named(has_plugin, save_latest, original, tmp_path, caplog):
    kill_in_last(tmp_path, [1, 3, 10], has_plugin=has_plugin, save_latest=save_latest)
    run = jobs.resumed(JOB.but(dp=3), lambda engine: (unickpt.load(engine, tmp_path), caplog.text)[1])
    jobs.assert_goes_on(run, original(JOB))
    assert f"Skipped {tmp_path}/global_step10, which is unfinished" in run.results[0]


@pytest.mark.parametrize("has_plugin", [True, False])
def test_a_job_that_was_killed_in_its_first_save_starts_from_the_beginning(has_plugin, tmp_path):
    kill_in_last(tmp_path, [2], has_plugin=has_plugin)
    assert jobs.resumed_by_plugin(JOB, tmp_path).results == [(None, None)] * 2


def test_a_run_that_has_lost_its_whole_saves_does_not_start_from_the_beginning(tmp_path):
    kill_in_last(tmp_path, [1, 2])
    shutil.rmtree(tmp_path / "global_step1")
    (tmp_path / "latest").unlink()
    with pytest.raises(RankError, match="its run had saved before"):
        jobs.resumed_by_plugin(JOB, tmp_path)


@pytest.mark.parametrize("has_plugin", [True, False])
def test_the_shards_of_a_dead_larger_job_do_not_spoil_the_save_of_a_smaller_one(has_plugin, original, tmp_path):
    save_steps(tmp_path, [3], JOB.but(dp=4), has_plugin=False, save_latest=False, tag="killed")
    (tmp_path / "global_step3").mkdir()
    for path in (tmp_path / "killed").glob("*rank_[23]_mp*"):
        path.rename(tmp_path / "global_step3" / path.name)
    shutil.rmtree(tmp_path / "killed")
    save_steps(tmp_path, [3], has_plugin=has_plugin)
    jobs.assert_goes_on(jobs.resumed_by_plugin(JOB.but(dp=1), tmp_path), original(JOB))


@pytest.mark.parametrize("tag", [None, "last"])
def test_a_kill_while_one_tag_is_overwritten_leaves_the_save_before(tag, original, tmp_path):
    kill_in_last(tmp_path, [1, 3, 4], tag="last")
    kill_in_last(tmp_path, [5], dies_in="model_states", tag="last")
    jobs.assert_goes_on(jobs.resumed_by_plugin(JOB.but(dp=3), tmp_path, tag=tag), original(JOB))
    save_steps(tmp_path, [6], JOB.but(dp=1), tag="last")
    assert unickpt.open(tmp_path).global_steps == 6 and len(os.listdir(tmp_path / "last")) == 2


def test_a_save_that_the_job_names_is_never_replaced_by_another(tmp_path):
    kill_in_last(tmp_path, [1, 2])
    with pytest.raises(RankError, match="DamagedCheckpointError.*global_step2"):
        jobs.resumed_by_plugin(JOB, tmp_path, tag="global_step2", fallback=3)


@pytest.mark.parametrize(("pointer", "step"), [("moved back", 1), ("not yet moved", 3), ("emptied", 3)])
def test_the_pointer_holds_unless_a_kill_has_left_it_behind(pointer, step, tmp_path):
    save_steps(tmp_path, [1, 3])
    (tmp_path / "latest").write_text("" if pointer == "emptied" else "global_step1")
    if pointer == "not yet moved":
        for path in (tmp_path / "latest", *(tmp_path / "global_step1").iterdir()):
            os.utime(path, (86400, 86400))
    assert jobs.resumed(JOB, lambda engine: unickpt.load(engine, tmp_path) and engine.global_steps).results[0] == step


@pytest.mark.parametrize(
    ("name", "step", "taken"), [("best", 1, 2), ("last", 3, 3), ("teacher", 1, 2), ("teacher", 3, 0)]
)
def test_a_later_save_without_a_number_is_never_passed_over(name, step, taken, tmp_path):
    save_steps(tmp_path, [1, 2, 3], save_latest=False)
    (tmp_path / f"global_step{step}").rename(tmp_path / name)
    shutil.rmtree(tmp_path / "global_step3", ignore_errors=True)
    with nullcontext() if taken else pytest.raises(RankError, match="AmbiguousCheckpointError.*teacher"):
        run = jobs.resumed(JOB, lambda engine: unickpt.load(engine, tmp_path) and engine.global_steps)
        assert run.results[0] == taken


HARMS = {"a wrong bit": flip_data_bit, "a lost shard": os.unlink, "a cut shard": lambda path: os.truncate(path, 99)}


@pytest.mark.parametrize("harm", HARMS)
def test_a_finished_save_that_is_damaged_is_an_error_unless_the_job_may_fall_back(harm, original, tmp_path, caplog):
    save_steps(tmp_path, [1, 3, 4, 5])
    for step in (4, 5):
        HARMS[harm](next(tmp_path.glob(f"global_step{step}/*rank_1_mp*")))
    before = digests(tmp_path)
    with pytest.raises(RankError, match="DamagedCheckpointError.*global_step5"):
        jobs.resumed_by_plugin(JOB, tmp_path)
    with pytest.raises(RankError, match="nothing sound in 1 save before it"):
        jobs.resumed_by_plugin(JOB, tmp_path, fallback=1)
    run = jobs.resumed(JOB.but(dp=3), lambda engine: (unickpt.load(engine, tmp_path, fallback=2), caplog.text)[1])
    jobs.assert_goes_on(run, original(JOB))
    assert "global_step4, which is damaged" in run.results[0] and digests(tmp_path) == before


def test_a_fallback_that_fails_leaves_the_job_as_it_was(tmp_path):
    save_steps(tmp_path, [1, 2])
    for path in tmp_path.glob("*/*rank_1_mp*"):
        flip_data_bit(path)

    def load(engine):
        unickpt.install(fallback=5)
        with pytest.raises(unickpt.DamagedCheckpointError, match="Nothing was loaded"):
            engine.load_checkpoint(str(tmp_path))

    jobs.assert_restored(jobs.resumed(JOB, load), jobs.resumed(JOB, lambda engine: None))


def test_a_save_whose_job_died_after_its_last_file_is_not_called_complete(tmp_path, cli):
    save_steps(tmp_path, [1, 2])
    assert list_complete(cli, tmp_path) == ["global_step1", "global_step2"]
    (tmp_path / "global_step2/.unickpt-saving").touch()
    assert list_complete(cli, tmp_path) == ["global_step1"]
    assert cli("verify", tmp_path / "global_step2")[0] == 1


@pytest.mark.parametrize("name", ["step-{}", "{}", "checkpoint_{}", "iter_{:07}", "epoch=0-step={}"])
def test_a_torch_job_takes_its_newest_whole_dcp(name, tmp_path):
    def save(run):
        for step in (2, 9, 10):
            dcp.save(run.state() if step == 9 else fsdp.Run(step).state(), checkpoint_id=tmp_path / name.format(step))

    def work():
        run = fsdp.Run(seed=2)
        unickpt.load(run.model, tmp_path, optimizer=run.optimizer, lr_scheduler=run.scheduler)
        return run.go_on()

    expected = fsdp.uninterrupted(2, tmp_path, save)
    (tmp_path / name.format(10) / ".metadata").unlink()
    jobs.assert_goes_on(jobs.collect(fsdp.JOB, None, launch(3, work)), expected)


def test_a_torch_job_takes_its_newest_whole_file(tmp_path):
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.AdamW(model.parameters())
    for step in (9, 10, 11):
        model(torch.ones(2)).sum().backward()
        optimizer.step()
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "note": step}
        torch.save(state, tmp_path / f"ckpt_{step}.pt")
    shutil.copy(tmp_path / "ckpt_11.pt", tmp_path / "last.pt")
    os.truncate(tmp_path / "ckpt_11.pt", 700)
    assert unickpt.load(model, tmp_path, optimizer=optimizer)[1] == {"note": 11}
    os.truncate(tmp_path / "last.pt", 700)
    assert unickpt.load(model, tmp_path, optimizer=optimizer) == (str(tmp_path / "ckpt_10.pt"), {"note": 10})
    assert optimizer.state[model.weight]["step"] == 2


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"fallback": -1}, "from 0 up"),
        ({"fallback": True}, "from 0 up"),
        ({"keep": 2}, "there is none"),
        ({"mirror": "s3://runs/a", "keep": 0}, "from 1 up"),
        ({"mirror": "gs://runs/a"}, "only to S3"),
        ({"mirror": "/mnt/runs"}, "only to S3"),
        ({"mirror": "s3:runs"}, "mistyped URL"),
    ],
    ids=str,
)
def test_a_wrong_option_shows_before_the_job_starts(options, cause):
    with pytest.raises(unickpt.UsageError, match=cause):
        unickpt.install(**options)
