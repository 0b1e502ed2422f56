"""A folder with several engines, as accelerate saves them."""

import pytest

import unickpt
from tests.support import jobs
from tests.support.files import digests, flip_data_bit
from tests.support.jobs import Job

ENGINES = {"pytorch_model": Job(stage=3), "pytorch_model_1": Job(stage=0), "pytorch_model_2": Job(features=("frozen",))}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("engines")
    jobs.uninterrupted(Job(), folder, tag="global_step3")
    return folder, {tag: jobs.uninterrupted(job, folder, tag=tag) for tag, job in ENGINES.items()}


def test_keep_layout_keeps_all_and_names_what_is_no_engine(runs, tmp_path):
    folder, originals = runs
    for _ in range(2):
        result = unickpt.reshape(folder, tmp_path / "new", dp=1, keep_layout=True, force=True)
    assert "left out: global_step3" in result.notes[-1]
    assert digests(tmp_path / "new/pytorch_model_1") == digests(folder / "pytorch_model_1")
    for tag, original in originals.items():
        load = lambda engine, tag=tag: engine.load_checkpoint(str(tmp_path / "new"), tag)[0]  # noqa: E731
        jobs.assert_goes_on(jobs.resumed(original.job.but(dp=1), load), original)


def test_verify_checks_all_unless_one_is_named(runs, copy):
    folder = copy(runs[0])
    flip_data_bit(folder / "pytorch_model/zero_pp_rank_1_mp_rank_00_optim_states.pt")
    assert "pytorch_model/zero_pp_rank_1" in unickpt.verify(folder).problems[0]
    assert unickpt.verify(folder, "pytorch_model_2").ok and unickpt.verify(folder / "pytorch_model_2").ok


def test_a_command_that_takes_one_says_which(runs):
    (warning,) = unickpt.open(runs[0]).warnings
    assert "This is pytorch_model_2" in warning and "pytorch_model, pytorch_model_1" in warning
    assert unickpt.open(runs[0], "pytorch_model").warnings == []
