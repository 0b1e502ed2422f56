"""`unickpt.install`, and which checkpoint it takes."""

import inspect
import shutil

import pytest

import unickpt
from tests.support import jobs
from tests.support.jobs import Job
from tests.support.loading import loaded, refused
from tools.ranks import deepspeed

JOB = Job(dp=1)


@pytest.fixture
def installed():
    unickpt.install()
    yield
    unickpt.uninstall()


@pytest.mark.parametrize("method", ["load_checkpoint", "save_checkpoint"])
def test_install_can_be_called_twice_and_undone(method):
    engines = (deepspeed.DeepSpeedEngine, deepspeed.PipelineEngine)
    stock = getattr(deepspeed.DeepSpeedEngine, method)
    unickpt.install()
    unickpt.install(verify=False)
    for engine in engines:
        assert getattr(engine, method).__wrapped__ is stock
        assert inspect.signature(getattr(engine, method)) == inspect.signature(stock)  # the Trainer reads it
    unickpt.uninstall()
    assert all(getattr(engine, method) is stock for engine in engines)
    unickpt.uninstall()


@pytest.mark.old_deepspeed
@pytest.mark.parametrize("universal", [False, True])
def test_the_folder_decides_and_not_load_universal(universal, original, installed, tmp_path):
    run = original(Job(dp=3))
    unickpt.convert(run.folder, tmp_path / "universal", to="universal")
    jobs.assert_goes_on(jobs.resumed_by_stock(Job(stage=3), run.folder if universal else tmp_path, universal), run)


def test_a_first_launch_finds_nothing(tmp_path):
    (tmp_path / "tensorboard").mkdir()
    for folder in (tmp_path, tmp_path / "not yet"):
        outcome = loaded(Job(), folder)
        assert outcome.result == (None, None) and outcome.is_untouched and "no checkpoint yet" in outcome.log


def test_a_tag_that_is_asked_for_must_exist(original):
    assert "global_step3" in refused(Job(), original(JOB).folder, unickpt.CheckpointNotFoundError, tag="best")


@pytest.fixture
def two_steps(original, copy):
    """Step 3, its conversion, and step 4."""
    folder = copy(original(JOB).folder)
    unickpt.convert(folder)

    def work():
        engine = jobs.start(JOB, seed=1)
        jobs.train(engine, JOB, 4)
        engine.save_checkpoint(str(folder))

    jobs.launch(1, work)
    return folder


def tag_taken(folder):
    return loaded(JOB, folder).result[0].split("/")[-2]


def test_the_later_of_both_pointers_is_taken(two_steps):
    assert tag_taken(two_steps) == "global_step4"
    unickpt.convert(two_steps)
    assert tag_taken(two_steps) == "global_step4"
    (two_steps / "latest").write_text("global_step3")
    assert tag_taken(two_steps) == "global_step4_universal"


def test_a_pointer_to_a_deleted_earlier_step_is_no_obstacle(two_steps):
    shutil.rmtree(two_steps / "global_step3_universal")
    assert tag_taken(two_steps) == "global_step4"
    unickpt.convert(two_steps)
    shutil.rmtree(two_steps / "global_step4")
    assert tag_taken(two_steps) == "global_step4_universal"


def test_a_damaged_later_step_is_never_passed_over(two_steps):
    next((two_steps / "global_step4").glob("*optim_states.pt")).unlink()
    assert "optim_states.pt" in refused(JOB, two_steps, unickpt.DamagedCheckpointError)
    shutil.rmtree(two_steps / "global_step4")
    assert "global_step4" in refused(JOB, two_steps, unickpt.DamagedCheckpointError)


def test_a_conversion_is_taken_where_only_it_had_the_rules(original, copy):
    source = Job("gpt", tp=2, pp=2, dp=1)
    run = original(source)
    folder = copy(run.folder)
    unickpt.convert(folder, rules=source.rules)
    jobs.assert_goes_on(jobs.resumed_by_plugin(source.but(tp=4, pp=1), folder), run)
