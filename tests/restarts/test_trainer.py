"""The real Trainer, restarted with the same command, is the same run."""

import json
import os
import shutil
from functools import partial

import datasets
import pytest
from transformers import trainer_utils

from tests.support.files import flip_data_bit
from tests.support.kills import expecting_a_kill
from tests.support.same_run import ROWS, run
from tools.ranks import RankError


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A run of two ranks, and a folder with its saves up to step 4."""
    runs = {}

    def train(back_end="ddp", plugin=()):
        if (back_end, plugin) not in runs:
            folder = tmp_path_factory.mktemp("trained")
            runs[back_end, plugin] = run(2, folder, back_end, plugin=plugin), folder
            for step in (6, 8, 9):
                shutil.rmtree(folder / f"checkpoint-{step}")
        return runs[back_end, plugin]

    return train


@pytest.mark.parametrize("plugin", [(), None], ids=["saved with the plugin", "saved without"])
@pytest.mark.parametrize(("back_end", "world"), [("ddp", 1), ("ddp", 3), ("zero2", 3), ("sharded", 1)])
def test_the_global_batch_is_kept_on_another_world_size(back_end, world, plugin, trained, copy, caplog):
    original, folder = trained(back_end, plugin)
    resumed = run(world, copy(folder), back_end, True, log=caplog)
    resumed.assert_continues(original, 4)
    assert "keeps the global batch of 12" in resumed.log


def test_it_is_kept_through_a_second_restart(trained, copy):
    original, folder = trained()
    with expecting_a_kill():
        run(3, folder := copy(folder), resume=True, dies_in="checkpoint-8/optimizer")
    run(1, folder, resume=True).assert_continues(original, 6)


def test_a_batch_that_does_not_divide_is_refused_with_one_that_does(trained, copy):
    original, folder = trained()
    with pytest.raises(RankError, match="per_device_train_batch_size=1 with gradient_accumulation_steps=3 keeps it"):
        run(4, folder := copy(folder), resume=True)
    assert not (folder / "checkpoint-6").exists()
    run(4, folder, resume=True, per_device_train_batch_size=1).assert_continues(original, 4)


def test_a_batch_that_the_user_has_changed_is_theirs(trained, copy, caplog):
    resumed = run(1, copy(trained()[1]), resume=True, gradient_accumulation_steps=2, log=caplog)
    assert {len(rows) for rows in resumed.samples.values()} == {4} and "changes the global batch" in resumed.log


STREAM = datasets.Dataset.from_list(ROWS * 2).to_iterable_dataset(num_shards=4)


@pytest.mark.parametrize(
    "options",
    [
        {"train_sampling_strategy": "group_by_length"},
        {"data": STREAM, "accelerator_config": {"dispatch_batches": False}},
    ],
    ids=["by length", "sharded stream"],
)
def test_an_order_that_depends_on_the_ranks_is_refused(options, tmp_path):
    original = run(2, tmp_path, **options)
    resume = partial(run, output=tmp_path / "new", resume=str(tmp_path / "checkpoint-4"), **options)
    resume(2).assert_continues(original, 4)
    with pytest.raises(RankError, match="repeat some samples.*ignore_data_skip"):
        resume(1)
    assert min(resume(1, ignore_data_skip=True).samples) == 4


def test_a_stream_that_one_rank_deals_out_continues(tmp_path):
    data = datasets.Dataset.from_list([row | {"input_ids": row["input_ids"][:4]} for row in ROWS * 2])
    original = run(2, tmp_path, data=(stream := data.to_iterable_dataset(num_shards=4)))
    run(3, tmp_path / "new", resume=str(tmp_path / "checkpoint-4"), data=stream).assert_continues(original, 4)


def test_new_ranks_get_random_states_of_their_own_and_the_same_on_a_rerun(trained, copy):
    first, again = (run(6, copy(trained()[1], name), resume=True, max_steps=5).draws for name in ("first", "again"))
    assert first == again and len(set(first[1:])) == 5  # the Trainer seeds its first two alike
    assert first[:2] == run(2, copy(trained()[1]), resume=True, max_steps=5).draws


@pytest.mark.parametrize(
    ("back_end", "dies_in", "plugin"),
    [("ddp", "optimizer", ()), ("ddp", "scheduler", None), ("zero2", "scheduler", None), ("zero2", "rng_state_1", ())],
)
def test_a_torn_save_is_skipped(back_end, dies_in, plugin, trained, tmp_path, caplog):
    with expecting_a_kill():
        run(2, tmp_path, back_end, plugin=plugin, dies_in=f"checkpoint-6/{dies_in}", save_total_limit=1)
    resumed = run(3, tmp_path, back_end, True, log=caplog, save_total_limit=1)
    resumed.assert_continues(trained(back_end)[0], 4)
    assert "checkpoint-6, which is unfinished" in resumed.log and os.listdir(tmp_path) == ["checkpoint-9"]


def test_what_get_last_checkpoint_returns_means_the_newest_whole_save(trained, copy):
    original, folder = trained()
    ((folder := copy(folder)) / "checkpoint-4/trainer_state.json").unlink()
    with pytest.raises(RankError, match="checkpoint-4"):
        run(1, folder, resume=str(folder / "checkpoint-4"))
    run(1, folder, resume=lambda: trainer_utils.get_last_checkpoint(folder)).assert_continues(original, 2)


def test_one_command_serves_the_first_launch_and_a_kill_in_the_first_save(trained, tmp_path):
    with expecting_a_kill():
        run(2, tmp_path / "run", resume=True, dies_in="optimizer")
    run(2, tmp_path / "run", resume=True, seed=1).assert_continues(trained()[0], 0)


def test_a_run_that_has_ended_takes_no_further_step(tmp_path):
    original = run(2, tmp_path, lr_scheduler_type="constant")
    run(1, tmp_path, resume=True, lr_scheduler_type="constant").assert_continues(original, 9)


def test_a_damaged_save_is_passed_over_only_with_fallback(trained, copy):
    original, folder = trained()
    flip_data_bit((folder := copy(folder)) / "checkpoint-4/optimizer.pt")
    with pytest.raises(RankError, match="DamagedCheckpointError.*checkpoint-4/optimizer.pt"):
        run(1, folder, resume=True)
    run(1, folder, resume=True, plugin={"fallback": 1}).assert_continues(original, 2)


def test_a_file_that_fails_on_one_rank_ends_all(trained, copy):
    ((folder := copy(trained()[1])) / "checkpoint-4/rng_state_1.pth").write_bytes(b"lost")
    with pytest.raises(RankError, match="unickpt.errors"):
        run(2, folder, resume=True)


@pytest.mark.parametrize("harm", [os.unlink, lambda path: os.truncate(path, 30)], ids=["lost", "cut"])
@pytest.mark.parametrize("name", ["trainer_state.json", "scheduler.pt"])
@pytest.mark.parametrize("back_end", ["ddp", "zero2", "sharded"])
def test_a_save_is_complete_only_if_the_trainer_can_resume_from_it(back_end, name, harm, trained, copy, cli):
    harm((folder := copy(trained(back_end, None)[1])) / "checkpoint-4" / name)
    rows = json.loads(cli("inspect", folder, "--all", "--json")[1])["checkpoints"]
    assert {(row["name"][:12], row["complete"]) for row in rows} == {("checkpoint-2", True), ("checkpoint-4", False)}
    assert cli("verify", folder / "checkpoint-2")[0] == 0
    status, *printed = cli("verify", folder / "checkpoint-4")
    assert status == 1 and name in "".join(printed)
