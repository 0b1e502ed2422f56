"""Real trainers' saves reach a real S3 server in the background, and a job with empty disks resumes from there."""

import errno
import os
import shutil
import subprocess
import sys
import time
from contextlib import nullcontext
from functools import partial

import pytest
import torch.distributed.checkpoint as dcp

import unickpt
from tests.support import fsdp, jobs, same_run
from tests.support.files import files_in, flip_data_bit
from tests.support.jobs import Job
from tools import s3_server
from tools.ranks import RankError, launch
from unickpt.storage.s3 import mirror

JOB = Job(stage=2)


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(mirror, "PAUSES", (0.01, 0.01))


def save_steps(url, folder, steps, job=JOB, after=None, tag=None, **options):
    """`{}` in the folder stands for the rank. `after` gets each step once it is saved."""

    def work():
        unickpt.install(mirror=url, **options)
        engine, own = jobs.start(job, seed=1), str(folder).format(os.environ["RANK"])
        engine.load_checkpoint(own)
        for step in steps:
            jobs.train(engine, job, step - engine.global_steps)
            engine.save_checkpoint(own, tag, client_state=jobs.CLIENT_STATE)
            if after:
                after(step)
        unickpt.uninstall()

    launch(job.world, work)


def resume(url, folder, job=JOB.but(dp=3), **options):  # noqa: B008
    def load(engine):
        unickpt.install(mirror=url, **options)
        return engine.load_checkpoint(str(folder).format(os.environ["RANK"]))[0]

    return jobs.resumed(job, load)


def wipe(folder):
    shutil.rmtree(folder)
    return folder


def list_saves(bucket):
    return sorted({name.partition("/")[0] for name in bucket.files("run") if "/" in name})


def await_file(path):
    deadline = time.monotonic() + 120
    while not path.exists():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def is_part(request):
    return request.method == "PUT" and "partNumber" in request.path


@pytest.mark.parametrize("folder", ["run", "node{}/run"])
def test_the_mirror_holds_the_very_files_and_a_job_with_empty_disks_resumes(folder, bucket, original, tmp_path):
    bucket.proxy.fail = bucket.proxy.cut = 0.04
    save_steps(bucket / "run", tmp_path / "old" / folder, [1, 3])
    on_disks = {name: data for run in tmp_path.glob("old/**/run") for name, data in files_in(run).items()}
    on_disks = {name: data for name, data in on_disks.items() if not name.endswith(".py")}  # beside the saves
    assert bucket.files("run") == on_disks and not bucket.uploads() and bucket.proxy.counts["refused"]
    jobs.assert_goes_on(resume(bucket / "run", wipe(tmp_path / "old") / folder), original(JOB))


def test_each_file_is_uploaded_once(bucket, tmp_path):
    save_steps(bucket / "run", tmp_path / "run", [1])
    parts = [request.path.partition("?")[0].rpartition("/")[2] for request in bucket.proxy.requests if is_part(request)]
    assert sorted(parts) == sorted(path.name for path in tmp_path.glob("run/*/*.pt"))


def test_training_and_pruning_go_on_while_the_save_is_invisible(bucket, original, tmp_path):
    def hold(request):
        if is_part(request):
            await_file(tmp_path / "pruned")

    def prune(step):
        if os.environ["RANK"] == "0":
            shutil.rmtree(tmp_path / "run" / f"global_step{step}")
            if step == 3:
                assert not [name for name in bucket.files("run") if not name.startswith(".unickpt-mirror/")]
                (tmp_path / "pruned").touch()

    bucket.proxy.intercept = hold
    save_steps(bucket / "run", tmp_path / "run", [1, 3], after=prune)
    jobs.assert_goes_on(resume(bucket / "run", tmp_path / "run"), original(JOB))
    assert not any(path.is_dir() for path in (tmp_path / "run").iterdir())


def test_the_newest_save_is_taken_wherever_it_is(bucket, original, tmp_path):
    url, run = bucket / "run", tmp_path / "run"
    save_steps(url, run, [1])
    stale = shutil.copytree(run, tmp_path / "stale")
    save_steps(url, run, [3])
    bucket.proxy.reset()
    assert resume(url, run).results[0].startswith(f"{run}/global_step3") and bucket.proxy.counts["down"] < 20_000
    jobs.assert_goes_on(resume(url, stale.rename(wipe(run))), original(JOB))


def test_a_save_that_lost_a_node_comes_from_the_mirror(bucket, original, tmp_path):
    save_steps(bucket / "run", tmp_path / "node{}/run", [1, 3])
    shutil.rmtree(tmp_path / "node1")
    jobs.assert_goes_on(resume(bucket / "run", tmp_path / "node{}/run"), original(JOB))


def test_with_fallback_a_damaged_save_costs_no_step_if_the_mirror_has_it(bucket, original, tmp_path):
    save_steps(bucket / "run", tmp_path / "run", [1, 3])
    flip_data_bit(next(tmp_path.glob("run/global_step3/*rank_1_mp*")))
    jobs.assert_goes_on(resume(bucket / "run", tmp_path / "run", fallback=1), original(JOB))


def test_a_failed_upload_raises_after_the_next_save_and_the_next_job_makes_up_for_it(bucket, original, tmp_path):
    def await_failure(step):
        while not any("failed-" in name for name in bucket.files("run")):
            time.sleep(0.05)

    bucket.proxy.intercept = lambda request: (500, "InternalError") if is_part(request) else None
    with pytest.raises(RankError, match="StorageError.*global_step1: was not uploaded"):
        save_steps(bucket / "run", tmp_path / "run", [1, 3], after=await_failure)
    assert list_saves(bucket) == [".unickpt-mirror"]
    bucket.proxy.intercept = lambda request: None
    save_steps(bucket / "run", tmp_path / "run", [])
    assert list_saves(bucket) == ["global_step3"] and not bucket.uploads()
    jobs.assert_goes_on(resume(bucket / "run", wipe(tmp_path / "run")), original(JOB))


@pytest.mark.parametrize("may_write", [True, False])
def test_a_job_waits_for_its_last_upload_and_fails_with_it(may_write, bucket, tmp_path):
    (tmp_path / "train.py").write_text(
        "import torch, torch.distributed.checkpoint as dcp\ndcp.save({'w': torch.ones(3)}, checkpoint_id='run/step-1')"
    )
    bucket.proxy.latency = 0.05
    bucket.proxy.intercept = lambda request: (403, "AccessDenied") if is_part(request) and not may_write else None
    command = [sys.executable, "-m", "unickpt.run", "--mirror", bucket / "run", "train.py"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, "access is denied" in done.stderr) == (not may_write, not may_write)
    assert bucket.files("run/step-1") == (files_in(tmp_path / "run/step-1") if may_write else {})


def test_a_mirror_that_cannot_be_read_does_not_pass_for_a_first_launch(bucket, tmp_path):
    save_steps(bucket / "run", tmp_path / "run", [1])
    for refusal in [(403, "AccessDenied"), (503, "SlowDown")]:
        bucket.proxy.intercept = lambda request, refusal=refusal: refusal
        with pytest.raises(RankError, match="unickpt.*s3://"):
            resume(bucket / "run", tmp_path / "new", JOB.but(dp=1))


def test_keep_removes_only_older_saves_of_its_own(bucket, tmp_path):
    bucket.put("run/global_step0/notes.txt", b"the user's")
    save_steps(bucket / "run", tmp_path / "run", [1, 2, 3])
    assert list_saves(bucket) == [f"global_step{step}" for step in range(4)]
    bucket.put("run/global_step1/eval.json", b"{}")
    save_steps(bucket / "run", tmp_path / "run", [10], keep=2)
    older = [name for name in bucket.files("run") if name.split("/")[0] not in ("global_step3", "global_step10")]
    assert older == ["global_step0/notes.txt", "global_step1/eval.json", "latest"]
    assert len(list(tmp_path.glob("run/global_step*"))) == 4


@pytest.mark.parametrize("refused", ["model_states.pt", ".unickpt-mirrored", ".unickpt-saving"])
def test_a_removal_that_is_cut_short_shows_no_save_and_is_finished_later(refused, bucket, tmp_path):
    def refuse(request):
        is_due = request.method == "DELETE" and "global_step1/" in request.path and request.path.endswith(refused)
        return (403, "AccessDenied") if is_due else None

    save_steps(bucket / "run", tmp_path / "run", [1])
    bucket.proxy.intercept = refuse
    with pytest.raises(RankError, match="access is denied"):
        save_steps(bucket / "run", tmp_path / "run", [2], keep=1)
    assert ".unickpt-saving" in bucket.files("run/global_step1")
    bucket.proxy.intercept = lambda request: None
    save_steps(bucket / "run", tmp_path / "run", [3], keep=1)
    assert list_saves(bucket) == ["global_step3"]


def test_keep_counts_only_whole_saves(bucket, tmp_path):
    save_steps(bucket / "run", tmp_path / "run", [1, 2, 3])
    bucket.delete("run/global_step3/mp_rank_00_model_states.pt")
    save_steps(bucket / "run", tmp_path / "run", [4], keep=2)
    assert list_saves(bucket) == ["global_step2", "global_step3", "global_step4"]


def test_one_tag_is_replaced_whole_on_another_world_size(bucket, original, tmp_path):
    save_steps(bucket / "run", tmp_path / "run", [1, 2], JOB.but(dp=3), tag="last")
    save_steps(bucket / "run", wipe(tmp_path / "run"), [3], tag="last")
    assert bucket.files("run/last") == files_in(tmp_path / "run/last")
    assert jobs.drift(resume(bucket / "run", wipe(tmp_path / "run")), original(JOB)) < 1e-3


def test_another_run_does_not_take_over_a_mirror(bucket, tmp_path):
    save_steps(bucket / "run", tmp_path / "run", [1])
    save_steps(None, tmp_path / "other", [2])
    before = bucket.files("run")
    with pytest.raises(RankError, match="this job did not resume from them"):
        save_steps(bucket / "run", tmp_path / "other", [3], keep=1)
    assert bucket.files("run") == before and unickpt.open(tmp_path / "other").global_steps == 3


def test_a_new_run_does_not_pass_for_a_restart_of_the_one_in_the_mirror(bucket, tmp_path):
    run = partial(same_run.run, 1, plugin={"mirror": bucket / "run"}, max_steps=2)
    run(tmp_path / "first")
    for resume in (None, True):
        with pytest.raises(RankError, match=f"holds the run that saved to {tmp_path}/first"):
            run(tmp_path / "second", resume=resume)
    assert list(run(tmp_path / "moved", resume=bucket / "run", max_steps=4).samples) == [2, 3]


@pytest.mark.parametrize(("tag", "refused"), [("last", "last"), (None, "global_step1")])
def test_a_job_that_began_anew_by_mistake_never_replaces_the_mirrors_run(tag, refused, bucket, tmp_path):
    def load(engine):
        unickpt.install(mirror=bucket / "run")
        return engine.load_checkpoint(str(tmp_path / "run"), refused) and engine.global_steps

    save_steps(bucket / "run", tmp_path / "run", [3], tag=tag)
    save_steps(None, wipe(tmp_path / "run"), [1], tag=tag)
    with nullcontext() if tag else pytest.raises(RankError, match="which has come further"):
        assert jobs.resumed(JOB, load).results == [3, 3]


def test_keys_that_cannot_write_show_before_the_first_step(bucket, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", s3_server.READER)
    with pytest.raises(RankError, match="access is denied"):
        save_steps(bucket / "run", tmp_path / "run", [])


def test_a_run_that_began_from_another_or_went_back_resumes_from_its_own_last_save(bucket, tmp_path):
    run = partial(same_run.run, 1, tmp_path / "run", plugin={"mirror": bucket / "run"})
    same_run.run(1, tmp_path / "old", max_steps=2)
    run(resume=str(tmp_path / "old"), max_steps=4)
    assert min(run(resume=str(tmp_path / "old"), max_steps=8).samples) == 4
    run(resume=str(tmp_path / "run/checkpoint-4"), max_steps=5)
    assert min(run(resume=True).samples) == 5


def test_a_disk_without_hard_links_is_mirrored_too(bucket, tmp_path, monkeypatch):
    def refuse(*args):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "link", refuse)
    save_steps(bucket / "run", tmp_path / "run", [1, 2], tag="last")
    assert bucket.files("run/last") == files_in(tmp_path / "run/last")


def test_a_url_as_the_save_folder_reaches_the_bucket(bucket, original, tmp_path):
    save_steps(None, bucket / "run", [1, 3])
    jobs.assert_goes_on(resume(None, bucket / "run"), original(JOB))
    assert not os.listdir(tmp_path)


def test_a_save_to_a_url_that_fails_says_where_it_is(bucket, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", s3_server.READER)
    with pytest.raises(RankError, match=f"(?s)access is denied.*The save is in {tmp_path}"):
        save_steps(None, bucket / "run", [1])
    assert unickpt.open(next(tmp_path.glob("*/global_step1"))).global_steps == 1


def test_an_asynchronous_dcp_save_is_mirrored(bucket, tmp_path):
    def save(run):
        unickpt.install(mirror=bucket / "run")
        dcp.async_save(run.state(), checkpoint_id=tmp_path / "run/step-3").result()
        unickpt.uninstall()

    def work():
        unickpt.install(mirror=bucket / "run")
        run = fsdp.Run(seed=2)
        unickpt.load(run.model, tmp_path / "run", optimizer=run.optimizer, lr_scheduler=run.scheduler)
        return run.go_on()

    expected = fsdp.uninterrupted(2, tmp_path, save)
    wipe(tmp_path / "run")
    jobs.assert_goes_on(jobs.collect(fsdp.JOB, None, launch(3, work)), expected)


@pytest.mark.parametrize("back_end", ["ddp", "zero2", "sharded"])
def test_the_trainer_resumes_from_the_mirror_though_its_script_finds_no_checkpoint(back_end, bucket, tmp_path):
    run = partial(same_run.run, back_end=back_end, plugin={"mirror": bucket / "run", "keep": 3}, save_total_limit=1)
    original = run(2, tmp_path / "run")
    assert list_saves(bucket) == ["checkpoint-6", "checkpoint-8", "checkpoint-9"]
    for name in [name for name in bucket.files("run") if not name.startswith("checkpoint-6")]:
        bucket.delete(f"run/{name}")
    shutil.rmtree(tmp_path / "run")
    run(3, tmp_path / "run", seed=2).assert_continues(original, 6)


@pytest.mark.parametrize("eval_steps", [2, 1])
def test_the_best_save_outlasts_keep_and_the_disk(eval_steps, bucket, tmp_path):
    """The loss falls, so its first value is the best. That of step 1 has no save."""
    best = {
        "load_best_model_at_end": True,
        "eval_strategy": "steps",
        "eval_steps": eval_steps,
        "greater_is_better": True,
    }
    run = partial(same_run.run, lr_scheduler_type="constant", **best)
    original = run(2, tmp_path / "plain", max_steps=8, plugin=None)
    run = partial(run, output=tmp_path / "run", plugin={"mirror": bucket / "run", "keep": 1})
    run(2, max_steps=4)
    for steps in (6, 8):
        wipe(tmp_path / "run")
        weights = run(1, resume=True, max_steps=steps).weights
    assert list_saves(bucket) == ["checkpoint-2", "checkpoint-8"][eval_steps == 1 :]
    assert weights.sub(original.weights).abs().max() < 1e-5
