"""DeepSpeed 0.20.4 changed its universal loader and its converter."""

import pytest

import unickpt
from tests.support import jobs
from tests.support.jobs import Job, assert_goes_on, resumed_by_stock
from tools.ranks import RankError


@pytest.mark.parametrize(
    "target", [Job(dp=3, stage=3, zero={"sub_group_size": 200}), Job(features=("reversed groups",))], ids=str
)
def test_groups_keep_their_settings_and_steps(target, original, tmp_path):
    run = original(Job(dp=3))
    assert "group" not in " ".join(unickpt.convert(run.folder, tmp_path / "universal").notes)
    assert_goes_on(resumed_by_stock(target, tmp_path), run)


def test_a_folder_for_earlier_releases_is_refused_until_converted_again(original, tmp_path):
    run = original(Job(dp=3))
    unickpt.convert(run.folder, tmp_path / "earlier/universal", for_deepspeed="0.20.3")
    with pytest.raises(RankError, match="contains both"):
        resumed_by_stock(Job(), tmp_path / "earlier")
    unickpt.convert(tmp_path / "earlier", tmp_path / "later/universal", for_deepspeed="0.20.4")
    assert_goes_on(resumed_by_stock(Job(), tmp_path / "later"), run)


@pytest.mark.parametrize(("optimizer", "is_refused"), [("rmsprop", True), ("adamax", True), ("sgd", False)])
def test_the_summary_names_the_optimizers_that_it_refuses(optimizer, is_refused, original, tmp_path):
    run = original(Job(dp=1, optimizer=optimizer))
    notes = unickpt.convert(run.folder, tmp_path / "universal", to="universal").notes
    assert any("It refuses an optimizer" in note for note in notes) == is_refused
    if is_refused:
        with pytest.raises(unickpt.UnsupportedCheckpointError, match="It refuses an optimizer"):
            unickpt.convert(run.folder, tmp_path / "unasked/universal")
        with pytest.raises(RankError, match="Adam moments"):
            resumed_by_stock(run.job, tmp_path)
    else:
        assert_goes_on(resumed_by_stock(run.job, tmp_path), run)


@pytest.mark.earlier_loader
def test_stages_1_and_2_of_any_release_load_what_is_written_for_it(original, tmp_path):
    run = original(Job(dp=3))
    result = unickpt.convert(run.folder, tmp_path / "universal", for_deepspeed="0.20.4")
    assert unickpt.verify(result.destination).ok and unickpt.diff(run.folder, tmp_path).differences == []
    assert_goes_on(resumed_by_stock(Job(stage=2), tmp_path), run)


def test_each_stage_gets_its_own_groups_and_schedule_from_ds_to_universal(original, tmp_path):
    run = original(Job("gpt", pp=2, dp=1))
    jobs.ds_to_universal(run.folder / "global_step3", tmp_path / "theirs", "--inject_missing_state")

    def load(engine):
        unickpt.load(engine, tmp_path)
        return engine.lr_scheduler.base_lrs

    resumed = jobs.resumed(run.job.but(pp=1, features=("reversed groups",)), load)
    assert resumed.results == [[0.003, 0.01]]
    assert_goes_on(resumed, run)
